"""One file for each command. `main` takes the command line's arguments, and some files add a Python function."""
