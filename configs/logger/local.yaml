# The files in the run folder, which are always written.
name: local
