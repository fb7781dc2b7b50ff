"""Where lazy and real tensors meet under autograd, so that each side gets the kind of gradient that it needs."""

import contextlib
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy import evaluation
from edgefuse.frontend.lazy.cells import Cell, copy_of
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet, blame
from edgefuse.frontend.lazy.tensor import (
    Lazy,
    expr_of,
    is_deferred,
    is_pending,
    is_permuted,
    materialise,
    placed_in,
    readable,
)
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Domain
from edgefuse.ir.primitives import Data
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.pruning import none_for_none
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

_BROADCASTS = ("ExpandBackward0", "RepeatBackward0")
_HAS_BARRIER = "edgefuse: it makes its gradient real"  # a key in such a node's metadata

_barrier_numbers = itertools.count()  # which fall behind the numbers that autograd gives to all nodes
_anchors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def to_plain(tensor: Any) -> Any:
    """A real tensor with the same values and gradient. Anything else passes through."""
    return _ToPlain.apply(tensor) if isinstance(tensor, Lazy) else tensor


def barrier(tensor: Tensor) -> Tensor:
    """Goes between a real tensor and lazy ones, so that the code that made it gets a real gradient."""
    return _run_last(_Barrier.apply(tensor, False))


def put_behind_broadcast(tensor: Tensor) -> bool:
    """If `expand` or `repeat` made it, the barrier goes before that op. Its backward then sums a lazy gradient."""
    node: Any = tensor.grad_fn
    if node is None or node.name() not in _BROADCASTS or tensor._backward_hooks or tensor.retains_grad:
        return False
    if _HAS_BARRIER not in node.metadata:
        node.metadata[_HAS_BARRIER] = True
        node.register_hook(lambda gradients, _: (_plain_gradient(gradients[0]),))
        _run_last(tensor)
    return True


def _run_last(tensor: Tensor) -> Tensor:
    """Of the nodes that are ready, autograd runs the newest. A gradient that waits is computed along with others.

    Such nodes keep their order among themselves, so that a later layer's all run before an earlier one's.
    """
    node: Any = tensor.grad_fn
    if node is not None and not internals.STAGES.obstacle:
        node._set_sequence_nr(next(_barrier_numbers))
    return tensor


def anchor_of(table: Tensor) -> Tensor:
    """A barrier without values. All gathers from a table share it, so that their gradients are scattered as one."""
    anchor = _anchors.get(id(table))
    if anchor is not None and (anchor.shape, anchor.dtype) == (table.shape, table.dtype):
        source, node = vars(anchor)["history"]
        if source() is table and node is table.grad_fn:
            return anchor
    anchor = _anchors[id(table)] = _run_last(_Barrier.apply(table, True))
    vars(anchor)["history"] = weakref.ref(table), table.grad_fn
    return anchor


def lazy_gradient(row_set: RowSet, gradient: Any) -> Any:
    """A lazy copy of a real gradient on these rows, unless backward is itself recorded."""
    is_final = not (gradient is None or torch.is_grad_enabled() or active_transform())
    if not (
        is_final and holds_plain_values(gradient) and gradient.numel() and gradient.dtype == torch.float32
    ):
        return gradient
    rows = Data(copy_of(gradient).view(row_set.count, -1), Domain.EDGE)
    return Lazy(Cell(row_set, rows, rows.width, gradient.dtype), gradient.shape)


def lent_by(owner: object, gradient: Tensor) -> Tensor:
    """For a gradient in memory that `owner` may give to others too, and holds on to it for as long as it lives.

    Autograd makes a gradient a parameter's `grad` as it is, unless someone else refers to that very tensor.
    """
    vars(owner).setdefault("lent", []).append(gradient)
    return gradient


def make_gradient_lazy(tensor: Tensor, row_set: RowSet) -> None:
    """Then the ops of its backward are lazy too, even if the gradient comes from real tensors."""
    if tensor.grad_fn is not None:
        tensor.grad_fn.register_prehook(
            lambda gradients: (lazy_gradient(row_set, gradients[0]), *gradients[1:])
        )


@none_for_none
class _ToPlain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Lazy) -> Tensor:
        with internals.without_subclass_functions():
            cell = tensor.cell
            if isinstance(cell.expr, Tensor):
                return placed_in(cell.expr, tensor).clone()
            if is_deferred(tensor) and cell.dtype in DTYPES:
                return readable(tensor).clone()
            if (
                cell.dtype != torch.bool
                and not is_permuted(tensor)
                and isinstance(cell.row_set, EdgeSet)
                and not is_deferred(tensor)
            ):
                with contextlib.suppress(NoRule):  # only the view's own columns
                    own = evaluation.evaluate(cell.row_set, expr_of(cell.row_set, tensor), cell.dtype)
                    return own.view(tensor.shape).detach()
            return placed_in(cell.values(), tensor).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


@none_for_none
class InMemory(torch.autograd.Function):
    """Materialises a lazy tensor for `op`, and gives that memory itself, so that writes to it are kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Lazy, op: object) -> Tensor:
        return materialise(tensor, lambda: blame(op)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, is_anchor: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty(()).expand(tensor.shape).detach() if is_anchor else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _plain_gradient(gradient), None


def _plain_gradient(gradient: Tensor) -> Tensor:
    if not (is_deferred(gradient) and isinstance(gradient, Lazy)) or torch.is_grad_enabled():
        return to_plain(gradient)
    with internals.without_subclass_functions():
        if is_pending(gradient) and gradient.numel() < gradient.cell.row_set.count * gradient.cell.width:
            gradient = gradient.clone()  # so that only its own columns are computed
        if not isinstance(gradient, Lazy):
            return gradient
        real = materialise(gradient)
        return lent_by(gradient.cell, real)
