"""Notes the features that the program reads from a PyG graph, so that `dense_modules.py` knows a model's encoders."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data.storage import BaseStorage

from edgefuse.core.overrides import override
from edgefuse.runtime import provenance

_KEYS = frozenset({"x", "edge_attr", "pos"})
_MIN_ELEMENTS = 1 << 12  # no product of fewer is ours, and a data set may hold millions of small graphs


def install(undo: ExitStack) -> None:
    override(undo, BaseStorage, "__getitem__", _wrapper(BaseStorage.__getitem__))
    undo.callback(provenance.features.clear)


@functools.cache
def _wrapper(stock: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Every read from a `Data` or a `HeteroData` ends here, whether it is spelled as an attribute or as a key."""

    def __getitem__(self: Any, key: str) -> Any:
        value = stock(self, key)
        if key in _KEYS and type(value) is Tensor and not torch.compiler.is_compiling():
            elements = value.numel()  # a tensor, under `torch.jit.trace`
            if type(elements) is int and elements >= _MIN_ELEMENTS:
                provenance.mark_features(value)
        return value

    return __getitem__
