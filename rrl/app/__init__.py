"""The commands and their configuration: the only package that knows Hydra."""
