"""Graphs, their layouts, and look-up by content."""
