"""Lazy tensors: ordinary torch code on gathered rows, which builds a graph of the IR instead of running."""
