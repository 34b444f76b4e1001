"""Analyses of a data set that need no simulator."""
