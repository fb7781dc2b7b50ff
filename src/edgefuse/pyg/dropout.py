"""The hook for dropout.

It sits on `torch._VF`, through which `F.dropout` reaches its C++ code. So `F.dropout` itself stays the function that
modules have imported, and that tensor subclasses and compilers know.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from edgefuse.ops.dropout import dropout

_active = False  # a wrapper of ours that someone else has wrapped stays, and then runs stock


def _wrapper(name: str) -> Callable[..., Tensor]:
    stock = getattr(torch._C._VariableFunctions, name)

    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        is_training = len(args) == 3 and not kwargs and args[2] is True and args[1]
        if is_training and not torch.compiler.is_compiling() and _active:
            out = dropout(args[0], args[1], inplace=name == "dropout_")
            if out is not None:
                return out
        return stock(*args, **kwargs)

    torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")  # what TorchScript compiles it to
    return wrapper


_WRAPPERS = {name: _wrapper(name) for name in ("dropout", "dropout_")}


def install(undo: ExitStack) -> None:
    global _active
    for name, wrapper in _WRAPPERS.items():
        vars(torch._VF).setdefault(name, wrapper)  # unless someone else has hooked it
    _active = True
    undo.callback(_remove)


def _remove() -> None:
    global _active
    _active = False
    for name, wrapper in _WRAPPERS.items():
        if vars(torch._VF).get(name) is wrapper:
            delattr(torch._VF, name)
