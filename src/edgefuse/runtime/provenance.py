"""Tells from autograd's record whether a tensor belongs to a graph model, whose dense modules may run on our kernels.

It reads only the tensor's own history, so a call gives the same bits whatever the process has run before.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor

_MAX_NODES = 24  # enough for a norm, an activation, dropout and a residual, with their parameters

_Function = TypeVar("_Function", bound=type[torch.autograd.Function])
_graph_functions: set[type] = set()


def on_graph(function: _Function) -> _Function:
    """Marks an autograd function that only a graph model calls."""
    _graph_functions.add(function)
    return function


def follows_graph_op(tensor: Tensor) -> bool:
    """Whether a marked function is among the last few that led to it."""
    try:
        nodes: list[Any] = [tensor.grad_fn] if tensor.grad_fn is not None else []
    except RuntimeError:  # see `has_history`
        return False
    for node in nodes:  # which grows, so that the nearest come first
        if getattr(node, "_forward_cls", None) in _graph_functions:
            return True
        if len(nodes) < _MAX_NODES:
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return False
