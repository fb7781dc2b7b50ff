"""How values pass between lazy tensors and our own kernels without being copied.

A lazy tensor sees every write to itself. So a result that nobody else holds can become its storage as it is, and a
kernel that only reads can be given that storage.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import recycling
from edgefuse.core import internals
from edgefuse.core.decisions import Caller
from edgefuse.frontend.lazy import barriers, deferral
from edgefuse.frontend.lazy.cells import has_own_storage
from edgefuse.frontend.lazy.demand import Demand
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.rows import restricted
from edgefuse.frontend.lazy.snapshots import shared_copy
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, from_rows, is_deferred, is_pending, readable
from edgefuse.runtime.provenance import on_graph
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import active_transform, holds_plain_values


def _is_worth_owning(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or not holds_plain_values(tensor) or tensor.dim() < 2:
        return False
    is_whole = tensor.is_contiguous() and not (tensor.storage_offset() or tensor.is_neg())
    return is_whole and deferral.is_large(len(tensor), tensor.shape[1:].numel()) and has_own_storage(tensor)


def _references(box: list[Any]) -> tuple[int, int]:
    return sys.getrefcount(box[0]), box[0]._use_count()


@functools.cache
def _references_to_new_tensor() -> tuple[int, int]:
    return _references([torch.empty(1, device="cpu")])


def owned_result(box: list[Any], demand: Demand | None = None) -> Any:
    """A layer's result as a lazy tensor, if `box` holds the only reference to it. The ops that follow then fuse."""
    is_ours = isinstance(box[0], Tensor) and not internals.STAGES.obstacle and _is_worth_owning(box[0])
    if is_ours and deferral.can_hand_out(box[0]) and _references(box) == _references_to_new_tensor():
        out = _Own.apply(box[0])
        out.cell.expr.demand = demand
        return out
    return box[0]


def owned_if_large(box: list[Any], demand: Demand | None = None, edges: int = 0) -> Any:
    """As `owned_result`, if the size rule says that it pays. On an aggregate, the update of the nodes then fuses."""
    shape = box[0].shape if type(box[0]) is Tensor and not box[0].is_nested else ()
    is_large = len(shape) >= 2 and deferral.is_large_after_layer(shape[0], math.prod(shape[1:]), edges)
    return owned_result(box, demand) if is_large else box[0]


def lazy_copy(tensor: Tensor) -> Tensor:
    """A lazy tensor with the values that a real matrix has now, and its gradient."""
    return _Copy.apply(_behind_barrier(tensor), _recycled_copy, None)


def lazy_edge_data(tensor: Tensor, caller: Caller) -> Tensor:
    """As `lazy_copy`, for code that only reads it. Layers that get the same values share one copy until backward."""
    copy = shared_copy if torch.is_grad_enabled() else _recycled_copy
    return _Copy.apply(_behind_barrier(tensor), copy, caller)


def _behind_barrier(tensor: Tensor) -> Tensor:
    return barriers.barrier(tensor) if tensor.requires_grad else tensor


def _recycled_copy(tensor: Tensor) -> Tensor:
    return recycling.temporary(tuple(tensor.shape), tensor.dtype).copy_(tensor)


def as_lazy(x: Tensor) -> Tensor:
    """An equal lazy matrix. The first rows of a lazy one, as `trim_to_layer` takes them, get a cell of their own."""
    if not is_deferred(x):
        return lazy_copy(x)
    with internals.without_subclass_functions():
        is_first_rows = isinstance(x, Lazy) and is_pending(x) and _spans_first_rows(x)
    return _FirstRows.apply(x) if is_first_rows else x


def _spans_first_rows(x: Lazy) -> bool:
    rows = x.cell.first_rows
    is_whole = rows is not None and x.shape == (rows.count, x.cell.width)
    return is_whole and x.is_contiguous() and not x.storage_offset()


def for_reading(tensor: Any) -> Any:
    """A real tensor with the same values and gradient, for code of ours that neither changes it nor hands it out."""
    if not is_deferred(tensor) or torch.compiler.is_compiling() or active_transform():
        return tensor
    return _Read.apply(tensor)


@on_graph
@none_for_none
class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return from_rows(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if not isinstance(gradient, Lazy):
            return gradient
        real = _Read.apply(gradient)  # which the layer may pass on to a tensor that it added
        is_shared = gradient.cell.is_stored() and not torch.is_grad_enabled()  # or autograd copies it anyway
        return barriers.lent_by(gradient.cell.store(), real) if is_shared else real


@none_for_none
class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, copy: Callable[[Tensor], Tensor], caller: Caller | None) -> Tensor:
        with torch.inference_mode(False):
            values = copy(tensor.detach())
        return from_rows(values, caller)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None


@none_for_none
class _FirstRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Lazy) -> Tensor:
        cell = x.cell
        assert cell.first_rows is not None
        with internals.without_subclass_functions():
            part = restricted(cell.row_set, cell.current(), cell.first_rows)
            return from_expr(RowSet.staged(len(x)), part, x.shape[1:], x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@none_for_none
class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Lazy) -> Tensor:
        with internals.without_subclass_functions():
            real = readable(tensor)
        # Autograd could not tell of a write to an escaped tensor, so backward gets a copy of that.
        return real.detach() if is_pending(tensor) else real.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        is_ours = not torch.is_grad_enabled() and _is_worth_owning(gradient) and deferral.can_stage(gradient)
        return from_rows(gradient) if is_ours else gradient
