"""One module for each file format. Each returns a `Dataset`."""
