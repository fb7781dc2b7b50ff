"""Finds and maps the tensors in arguments and results, which torch nests in tuples, lists and dictionaries."""

import copy
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if not isinstance(tree, list | tuple | dict):
        return []
    branches = tree.values() if isinstance(tree, dict) else tree
    return [tensor for branch in branches for tensor in tensors_in(branch)]


def map_tensors(change: Callable[[Any], Any], tree: Any, kind: type[Tensor] = Tensor) -> Any:
    """`tree` with `change` applied to each tensor of this kind. Containers that hold none are not copied."""
    if isinstance(tree, Tensor):
        return change(tree) if isinstance(tree, kind) else tree
    if not isinstance(tree, list | tuple | dict):
        return tree
    old = list(tree.values()) if isinstance(tree, dict) else tree
    new = [map_tensors(change, branch, kind) for branch in old]
    if all(map(operator.is_, old, new)):
        return tree
    if isinstance(tree, tuple):
        return getattr(tree, "_make", type(tree))(new)  # a named tuple has `_make`
    changed = copy.copy(tree)  # which keeps its class, and a defaultdict's factory
    for key, branch in zip(tree if isinstance(tree, dict) else range(len(tree)), new, strict=True):
        changed[key] = branch
    return changed
