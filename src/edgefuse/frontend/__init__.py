"""Lazy edge tensors: ordinary torch code on gathered rows, run as edge expressions."""
