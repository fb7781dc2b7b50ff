"""Splits a graph into parts of equal weight with few edges between them, with METIS or without it."""
