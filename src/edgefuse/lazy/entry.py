"""How the rest of edgefuse starts lazy tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

from edgefuse.graph.devices import is_gpu
from edgefuse.lazy import boundary, rules
from edgefuse.lazy.ends import gather, realise
from edgefuse.lazy.ends import reduce as reduce_messages
from edgefuse.lazy.tensor import Lazy
from edgefuse.ops.dispatch import DTYPES
from edgefuse.ops.tracing import active_transform, holds_plain_values

__all__ = ["can_gather", "gather", "lendable", "realise", "reduce_messages"]

Lazy.dispatch, Lazy.function = staticmethod(rules.dispatch), staticmethod(boundary.call)


def can_gather(x: Tensor, edges: int) -> bool:
    """With one edge or none, a row for each edge could not be told from a row that all share."""
    plain = holds_plain_values(x) and (x.is_cpu or is_gpu(x.device)) and x.dtype in DTYPES and x.numel() > 0
    return plain and edges > 1 and not active_transform() and not torch.is_anomaly_enabled()


def lendable(arguments: Iterable[object]) -> frozenset[int]:
    """The storages of those arguments that are data, and not the result of a step that backward will visit."""
    tensors = (each for each in arguments if isinstance(each, Tensor) and holds_plain_values(each))
    return frozenset(tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.grad_fn is None)
