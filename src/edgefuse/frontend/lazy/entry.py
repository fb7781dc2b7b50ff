"""How the rest of edgefuse starts lazy tensors."""

import torch
from torch import Tensor

from edgefuse.core import compat, internals
from edgefuse.frontend.lazy import boundary, deferral, dispatch
from edgefuse.frontend.lazy.barriers import to_plain
from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.frontend.lazy.ends import gather
from edgefuse.frontend.lazy.ends import reduce as reduce_messages
from edgefuse.frontend.lazy.tensor import Lazy, is_deferred
from edgefuse.graph.devices import is_gpu
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks

__all__ = ["can_gather", "consider_stages", "gather", "reduce_messages", "to_plain"]

_TYPICAL_WIDTH = 48  # of a later gather, since the first may be of positions

# A message may call a compiled module. The compiler must not go on to trace the code behind lazy tensors.
Lazy.dispatch = staticmethod(torch.compiler.disable(dispatch.dispatch))
Lazy.function = staticmethod(torch.compiler.disable(boundary.call))


def can_gather(x: Tensor, edges: int) -> bool:
    """With one edge or none, a row for each edge could not be told from a row that all share."""
    if internals.LAZY.obstacle or saved_tensor_hooks() is compat.UNIDENTIFIED_HOOKS:
        return False
    plain = (
        (holds_plain_values(x) or is_deferred(x))
        and (x.is_cpu or is_gpu(x.device))
        and x.dtype in DTYPES
        and x.numel() > 0
    )
    return plain and edges > 1 and not active_transform() and not deferral.autograd_reads_memory()


def consider_stages(edges: EdgeSet, x: Tensor) -> None:
    """Before the first gather along these edges, settles whether stages may compute their values."""
    if not edges.gathers:
        is_large = deferral.is_large(edges.count, max(x.shape[1:].numel(), _TYPICAL_WIDTH), is_gathered=True)
        edges.may_stage = is_large and edges.topology.index_dtype.itemsize == 4 and deferral.can_stage(x)
    edges.gathers += 1
