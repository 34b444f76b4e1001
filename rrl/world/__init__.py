"""A world: a simulator that is learned from a log. docs/model_based.md gives the method."""
