"""Lets a Linear module skip the zeros of a bag of words, wherever the program calls it. `installation.py` installs it.

The wrapper is on `__call__`, where TorchScript does not look. Any other input gets torch's own product, bit for bit.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from edgefuse.core import decisions, overrides
from edgefuse.frontend.lazy import deferral
from edgefuse.pyg import bypass, preconditions, replacements
from edgefuse.runtime import matmul
from edgefuse.runtime.torch_state import saved_tensor_hooks

_WIDTH_ATTRIBUTES = {torch.nn.Linear: "in_features", torch_geometric.nn.Linear: "in_channels"}
_MIN_MULTIPLY_ADDS = 1 << 25  # beside which it costs little to look at a dense input
_caller = decisions.Caller("Linear", "Linear")
_hooks = ExitStack()
_active = False  # a wrapper of ours that someone has kept runs stock


def install(undo: ExitStack) -> None:
    global _active
    if deferral.uses_compiler():
        return
    _active = True
    for kind in _WIDTH_ATTRIBUTES:
        if "__call__" not in vars(kind):  # anyone else's is left to do what it does
            overrides.override(_hooks, kind, "__call__", _wrapper(kind))
    undo.callback(withdraw)


def withdraw() -> None:
    """Also before `torch.compile`, which would otherwise compile the wrapper for each Linear that it left eager."""
    global _active
    _active = False
    _hooks.close()


@functools.cache
def _wrapper(kind: Any) -> Callable[..., Any]:
    width = _WIDTH_ATTRIBUTES[kind]

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_wide = type(self) is kind and (self.__dict__.get(width) or 0) >= matmul.MIN_SPARSE_FEATURES
        if is_wide and _active and len(args) == 1 and not kwargs and _is_large_input(self, args[0]):
            out = _call_on_words(self, args[0])
            if out is not None:
                return out
        return super(kind, self).__call__(*args, **kwargs)

    replacements.calls_over_stock.add(__call__)
    return __call__


def _is_large_input(module: Any, x: Any) -> bool:
    if type(x) is not Tensor or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if x.grad_fn is not None or x.dim() != 2 or x.is_nested:
        return False
    weight = getattr(module, "weight", None)
    return type(weight) is torch.nn.Parameter and x.shape[0] * weight.numel() >= _MIN_MULTIPLY_ADDS


@torch.compiler.disable
def _call_on_words(module: Any, x: Tensor) -> Tensor | None:
    """None if torch should compute it. A checkpoint must save the same tensors twice, perhaps once unpatched."""
    if bypass.obstacle() or saved_tensor_hooks() is not None or not matmul.is_bag_of_words(x):
        return None
    if preconditions.has_global_hooks() or not preconditions.is_plain_linear(module):
        return None
    out = matmul.project_words(x, module.weight, module.bias)
    if out is not None:
        _caller.ran("our product, as its input is mostly zeros")
    return out
