"""Memories, the history encoder and the heads on top of it."""
