# Event files in the run folder's tensorboard/, beside the local files.
name: tensorboard
