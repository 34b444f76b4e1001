"""An example plug-in for rrl. It adds `algo=awr`, `model=leaky` and a reader for `.sqlite` files."""
