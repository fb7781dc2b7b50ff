"""Turns one run of a model into the recipe of a plan."""
