"""The check of a fixed plan's `x`."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.runtime.torch_state import holds_plain_values


def checked_features(x: Any, shape: tuple[int, ...], remedy: str) -> Tensor:
    """Contiguous float32 of that shape. `remedy` says what to do about another."""
    is_plain = type(x) is Tensor and x.layout is torch.strided and x.dtype is torch.float32 and x.is_cpu
    if is_plain and x.is_contiguous() and not x.is_neg() and x.data_ptr() != 0 and x.shape == shape:
        return x
    if not isinstance(x, Tensor) and hasattr(x, "edge_index"):
        raise TypeError("the plan holds its own graph, and takes only the features: pass data.x")
    x = for_reading(x)
    if not isinstance(x, Tensor) or not holds_plain_values(x):
        raise TypeError(
            f"x must be a dense tensor, but is {x.layout if type(x) is Tensor else type(x).__name__}"
        )
    if x.dtype != torch.float32 or not x.is_cpu:
        raise TypeError(
            f"the plan takes float32 on the CPU, but x is {x.dtype} on {x.device}; use x.float().cpu()"
        )
    if x.shape != shape:
        raise ValueError(
            f"the plan was frozen for x of shape {list(shape)}, but x has {list(x.shape)}; {remedy}"
        )
    return x.detach().resolve_neg().contiguous()
