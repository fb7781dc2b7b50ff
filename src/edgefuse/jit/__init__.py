"""Loops and vectors over llvmlite: build, compile, launch. Knows nothing of graphs."""
