"""Tells whether a tensor belongs to a graph model, whose dense modules may run on our kernels.

It asks only where the tensor came from, so a model's first step gives the same bits as any later one.
"""

import weakref
from typing import Any, TypeVar

import torch
from torch import Tensor

_MAX_NODES = 24  # enough for a norm, an activation, dropout and a residual, with their parameters

_Function = TypeVar("_Function", bound=type[torch.autograd.Function])
_graph_functions: set[type] = set()

# A graph's own features, by `id`. A mark on the tensor itself would be pickled with it.
features: dict[int, weakref.ref[Tensor]] = {}


def mark_features(tensor: Tensor) -> None:
    if (key := id(tensor)) not in features:
        features[key] = weakref.ref(tensor, lambda _, marks=features: marks.pop(key, None))  # type: ignore[misc]


def on_graph(function: _Function) -> _Function:
    """Marks an autograd function that only a graph model calls."""
    _graph_functions.add(function)
    return function


def is_in_graph_model(tensor: Tensor) -> bool:
    """Whether it holds a graph's features, or a marked function is among the last few that led to it."""
    if id(tensor) in features:
        return True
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
