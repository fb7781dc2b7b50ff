"""How the rest of edgefuse starts lazy tensors."""

import torch
from torch import Tensor

from edgefuse.core import compat, internals
from edgefuse.frontend.lazy import boundary, dispatch
from edgefuse.frontend.lazy.ends import gather, to_plain
from edgefuse.frontend.lazy.ends import reduce as reduce_messages
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.graph.devices import is_gpu
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks

__all__ = ["can_gather", "gather", "reduce_messages", "to_plain"]

# A message may call a compiled module. The compiler must not go on to trace the code behind lazy tensors.
Lazy.dispatch = staticmethod(torch.compiler.disable(dispatch.dispatch))
Lazy.function = staticmethod(torch.compiler.disable(boundary.call))


def can_gather(x: Tensor, edges: int) -> bool:
    """With one edge or none, a row for each edge could not be told from a row that all share."""
    if internals.LAZY.obstacle or saved_tensor_hooks() is compat.UNIDENTIFIED_HOOKS:
        return False
    plain = holds_plain_values(x) and (x.is_cpu or is_gpu(x.device)) and x.dtype in DTYPES and x.numel() > 0
    return plain and edges > 1 and not active_transform() and not _autograd_reads_memory()


def _autograd_reads_memory() -> bool:
    return torch.is_anomaly_enabled() or torch.autograd.graph._allow_mutation_on_saved_tensors_enabled
