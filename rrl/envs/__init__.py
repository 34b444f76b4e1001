"""Simulators, and scripted behaviour for the generated data sets."""
