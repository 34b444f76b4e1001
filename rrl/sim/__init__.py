"""Plays any controller in any model of a plant, from stretches of a log. docs/model_based.md gives the method."""
