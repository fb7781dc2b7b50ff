"""Frozen plans: a model and its graph as a fixed list of steps, with every buffer and thread settled."""
