"""An example plug-in. It adds `algo=awr`, `model=leaky`, `model.actor=flow` and a reader for `.sqlite` files."""
