"""Readers of graph files. None of them unpickles or executes anything."""
