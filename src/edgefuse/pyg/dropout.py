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


def _wrapper(name: str) -> Callable[..., Tensor]:
    stock = getattr(torch._C._VariableFunctions, name)

    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 3 and args[2] is True and args[1] and not (kwargs or torch.compiler.is_compiling()):
            out = dropout(args[0], args[1], inplace=name == "dropout_")
            if out is not None:
                return out
        return stock(*args, **kwargs)

    torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")  # what TorchScript compiles it to
    return wrapper


_WRAPPERS = {name: _wrapper(name) for name in ("dropout", "dropout_")}


def install(undo: ExitStack) -> None:
    for name, wrapper in _WRAPPERS.items():
        if name not in vars(torch._VF):  # or someone else has hooked it
            setattr(torch._VF, name, wrapper)
            undo.callback(vars(torch._VF).pop, name, None)
