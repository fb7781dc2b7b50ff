"""Keeps lazy tensors that exist already from `torch.compile` and `torch.export`, which cannot trace one.

They also get dense modules that have no wrapper of ours.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from edgefuse.core.overrides import override
from edgefuse.core.trees import map_tensors
from edgefuse.frontend.lazy import batch_features
from edgefuse.frontend.lazy.barriers import to_plain
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.pyg import dense_modules


@functools.cache  # so that patching again gives the same function
def _wrapper(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            batch_features.make_plain()
            dense_modules.withdraw()
            args, kwargs = map_tensors(to_plain, (args, kwargs), Lazy)
        return stock(*args, **kwargs)

    return wrapper


def swaps() -> dict[Callable[..., Any], Callable[..., Any]]:
    """For the modules that have imported them by value. Call it before `install`."""
    return {stock: _wrapper(stock) for stock in (torch.compile, torch.export.export)}


def install(undo: ExitStack) -> None:
    for owner, name in ((torch, "compile"), (torch.export, "export")):
        override(undo, owner, name, _wrapper(getattr(owner, name)))
    undo.callback(batch_features.make_plain)
