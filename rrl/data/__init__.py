"""From a name or a path to episodes, and from episodes to batches."""
