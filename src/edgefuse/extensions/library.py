"""Registers functions as torch ops, through which TorchScript and `torch.compile` can call NumPy and our kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.graph.content import unwrapped
from edgefuse.runtime.torch_state import active_transform

_library = torch.library.Library("edgefuse", "FRAGMENT")
implementations: dict[str, Callable[..., Any]] = {}


def operator(schema: str, fake: Callable[..., Any], is_random: bool = False) -> Callable[[Any], Any]:
    """Replaces a function by its op. `fake` takes the same arguments, and gives a result of the right shape."""

    def register(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + schema, tags=(torch.Tag.nondeterministic_seeded,) if is_random else ())
        # Where the op breaks a graph, torch.compile would otherwise go on to trace its implementation.
        implementations[name] = torch.compiler.disable(function)
        _library.impl(name, implementations[name], "CompositeExplicitAutograd")
        torch.library.register_fake(f"edgefuse::{name}", fake, lib=_library)
        return getattr(torch.ops.edgefuse, name)

    return register


def needs_no_dispatch(points: Tensor, batch: Tensor | None) -> bool:
    """Whether an op's implementation may be called directly. Dispatch takes as long as searching a molecule."""
    if torch.compiler.is_compiling() or active_transform() or internals.dispatch_modes():
        return False
    return type(points) is Tensor and not points.is_meta and (batch is None or type(batch) is Tensor)


def on_device_of(tensor: Tensor, array: np.ndarray) -> Tensor:
    """The array as a tensor on the device of `tensor`."""
    result = unwrapped(array)
    return result if tensor.is_cpu else result.to(tensor.device)


def fake_edges(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((2, torch.library.get_ctx().new_dynamic_size()), dtype=torch.long)


def fake_subset(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.long)


def fake_labels(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], dtype=torch.long)
