"""Measures links and workers, checks their work, and decides what a fault is and what to do about it."""
