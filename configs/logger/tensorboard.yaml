# Event files in the run folder's tensorboard/, in addition to the local files.
name: tensorboard
