"""Routes `F.dropout` to our kernel while PyG is patched. `installation.py` installs it.

The wrapper sits on `torch._VF`, through which `F.dropout` reaches its C++ code. So `F.dropout` itself stays the
function that modules have imported, and that tensor subclasses and compilers know.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.ops.dropout import dropout
from edgefuse.runtime import provenance

_NAMES = ("dropout", "dropout_")
_active = False  # a wrapper of ours that someone else has wrapped stays, and then runs stock


@functools.cache  # so that patching again does not make torch.compile start over
def _wrapper(name: str) -> Callable[..., Tensor]:
    stock = getattr(internals.compiled_functions, name)

    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        is_training = len(args) == 3 and not kwargs and args[2] is True and args[1]
        if not (is_training and not torch.compiler.is_compiling() and _active):
            return stock(*args, **kwargs)
        out = dropout(args[0], args[1], inplace=name == "dropout_")
        out = stock(*args) if out is None else out
        if id(args[0]) in provenance.features:
            provenance.mark_features(out)
        return out

    internals.register_script_builtin(wrapper, f"aten::{name}")  # what TorchScript compiles it to
    return wrapper


def install(undo: ExitStack) -> None:
    global _active
    if internals.DROPOUT.obstacle:
        return
    for name in _NAMES:
        vars(internals.dropout_home).setdefault(name, _wrapper(name))  # unless someone else has hooked it
    _active = True
    undo.callback(_remove)


def _remove() -> None:
    global _active
    _active = False
    for name in _NAMES:
        if vars(internals.dropout_home).get(name) is _wrapper(name):
            delattr(internals.dropout_home, name)
