"""Differentiable ops: argument checks, autograd, and the choice of back end."""
