"""Builds, compiles and launches code: loops and vectors over llvmlite, and Triton's source. Knows nothing of graphs."""
