"""The lazy tensor: it has a shape and strides as any other, over a cell that may never be filled.

Its value in the IR grows in `__torch_dispatch__`, below autograd. Torch's own derivative formulas therefore build the
backward graph, and hooks, custom functions and second derivatives work as they do on real tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeGuard

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.decisions import Caller
from edgefuse.frontend.lazy import rows
from edgefuse.frontend.lazy.cells import Cell, alias_of
from edgefuse.frontend.lazy.edge_sets import EdgeSet, RowSet, blame
from edgefuse.frontend.lazy.evaluation import NARROW, evaluate, exact
from edgefuse.frontend.lazy.snapshots import edge_leaf
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Apply, Domain, Expr, walk
from edgefuse.ir.primitives import Data, KernelResult
from edgefuse.passes.columns import MAX_TREE_SIZE, needs_stage, take, take_in_stage
from edgefuse.runtime.launch import DTYPES

_MAX_DEPTH = 48  # lowering recurses, by several Python frames a level
_MAX_STAGE_DEPTH = 160
_MAX_TERMS = 12  # tensors that a pending sum keeps alive
_QUERIES = {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.stride,
    Tensor.is_contiguous,
    Tensor.is_floating_point,
}
_PROPERTIES = ("shape", "dtype", "device", "is_cpu", "requires_grad", "layout")
_QUERIES |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_BUILT_IN = set(map(type, _QUERIES))


class Lazy(Tensor):
    cell: Cell
    is_backed = False  # whether its own storage holds the elements, as `backing.py` can arrange
    # The two protocols are set in `entry`, since their code builds on this module.
    dispatch: ClassVar[Callable[..., Any]]
    function: ClassVar[Callable[..., Any]]

    @staticmethod
    def __new__(
        cls: type[Lazy], cell: Cell, shape: Sequence[int], strides: Any = None, offset: Any = None
    ) -> Lazy:
        """The strides and the offset say where this view's elements lie in the cell."""
        tensor = internals.make_wrapper_subclass(
            cls, shape, strides, offset, dtype=cell.dtype, device=cell.row_set.device
        )
        internals.forbid_data_pointer(tensor)  # an extension that bypasses dispatch must not crash
        tensor.cell = cell
        return tensor

    def data_ptr(self) -> int:
        """A dispatch mode, such as that of `allow_mutation_on_saved_tensors`, asks with both protocols off."""
        with internals.without_subclass_functions():
            return materialise(self, lambda: blame("data_ptr")).data_ptr()

    def tolist(self) -> Any:
        """`torch.ops` prints its arguments, with both protocols off, for each overload that does not fit them."""
        with internals.without_subclass_functions():
            return materialise(self, lambda: blame("tolist")).tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with internals.without_subclass_functions():
            return cls.dispatch(op, args, kwargs or {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_subclass_functions():
            if type(function) in _BUILT_IN and function in _QUERIES:
                return function(*args, **(kwargs or {}))
            return cls.function(function, args, kwargs or {})


def view_like(cell: Cell, like: Tensor) -> Lazy:
    return Lazy(cell, like.shape, like.stride(), like.storage_offset())


def from_expr(row_set: RowSet, expr: Expr, row_shape: Sequence[int], dtype: torch.dtype) -> Lazy:
    is_too_long = not row_set.is_staged and (expr.tree_size > MAX_TREE_SIZE or expr.depth > _MAX_DEPTH)
    if is_too_long and row_set.may_stage:
        row_set.is_staged = True
    elif is_too_long:
        assert isinstance(row_set, EdgeSet)
        if expr.width > NARROW:
            row_set.note_materialised("an expression too long for one kernel", expr.width)
        expr = Data(evaluate(row_set, expr, exact(dtype)), Domain.EDGE)
    cell = Cell(row_set, expr, expr.width, dtype)
    if (expr.depth > _MAX_STAGE_DEPTH or _is_long_sum(row_set, expr)) and dtype in DTYPES:
        cell.store()
    return Lazy(cell, (row_set.count, *row_shape))


def _is_long_sum(row_set: RowSet, expr: Expr) -> bool:
    """A running total or average over steps, which nothing reads until the end, would hold every step's tensor."""
    is_sum = expr.depth > _MAX_TERMS and isinstance(expr, Apply) and expr.op in ("add", "sub")
    if not (is_sum and row_set.is_staged and row_set.is_in_forward()):
        return False
    leaves = (node.materialised or node for node in walk(expr))
    terms = [leaf for leaf in leaves if isinstance(leaf, Data | KernelResult) and leaf.domain is Domain.EDGE]
    return sum(term.width >= expr.width for term in terms) > _MAX_TERMS


def from_rows(tensor: Tensor, caller: Caller | None = None) -> Lazy:
    """A lazy tensor in the memory of a contiguous one, which nobody may change from now on."""
    width = tensor.shape[1:].numel()
    with torch.inference_mode(False):  # a new tensor has neither the history nor the mode of the given one
        values = alias_of(tensor.detach().view(len(tensor), width))
    row_set = RowSet.staged(len(tensor), caller)
    return from_expr(row_set, Data(values, Domain.EDGE), tensor.shape[1:], tensor.dtype)


def spans_cell(tensor: Lazy) -> bool:
    """Whether it is pending, and its rows are those of its cell, whole and in order."""
    cell = tensor.cell
    is_whole = tensor.shape[:1] == (cell.row_set.count,) and tensor.numel() == len(tensor) * cell.width
    return is_whole and is_pending(tensor) and tensor.is_contiguous()


def placed_in(whole: Tensor, tensor: Lazy) -> Tensor:
    return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())


def layout_of(tensor: Lazy) -> Tensor:
    """A meta tensor that lies in its storage as `tensor` does in its cell."""
    cell = tensor.cell
    is_real = isinstance(cell.expr, Tensor)
    elements = cell.row_set.count * cell.width
    if is_real:
        elements = cell.expr.untyped_storage().nbytes() // cell.dtype.itemsize  # type: ignore[union-attr]
    return placed_in(torch.empty(elements, dtype=cell.dtype, device="meta"), tensor)


def adopt(tensor: Lazy, real: Tensor) -> None:
    """Make `tensor` alias `real`, with its shape and strides, as `set_` does."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        cell = Cell(
            tensor.cell.row_set, real.detach().as_strided((0,), (1,), 0), tensor.cell.width, real.dtype
        )
        tensor.data = view_like(cell, real)
        tensor.cell = cell
        tensor.is_backed = False


def materialise(tensor: Lazy, cause: Callable[[], str] | None = None) -> Tensor:
    """The real tensor that this one and its views now alias."""
    _note(tensor.cell, cause)
    return placed_in(tensor.cell.escape(), tensor)


def readable(tensor: Lazy, cause: Callable[[], str] | None = None) -> Tensor:
    """A real tensor with the same elements, which must not be changed or handed to the program."""
    cell = tensor.cell
    if isinstance(cell.expr, Tensor) or not (cell.row_set.may_stage and cell.dtype in DTYPES):
        return materialise(tensor, cause)
    if cell.first_rows is not None and end_of(tensor) <= cell.first_rows.count * cell.width:
        return placed_in(rows.computed(cell.row_set, cell.current(), cell.first_rows, cell.dtype), tensor)
    _note(cell, cause)
    return placed_in(cell.store(), tensor)


def end_of(tensor: Lazy) -> int:
    """One more than the place of its last element in the cell."""
    spans = (max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + sum(spans) + 1


def _note(cell: Cell, cause: Callable[[], str] | None) -> None:
    """A stage's narrow results, such as scores, are what it is there to compute."""
    if cause is None or cell.row_set.caller is None or isinstance(cell.expr, Tensor):
        return
    if not (cell.row_set.may_stage and (cell.is_stored() or cell.width <= NARROW)):
        cell.row_set.note_materialised(cause(), cell.width)


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and not isinstance(tensor.cell.expr, Tensor)


def is_deferred(tensor: object) -> bool:
    """Whether it is a lazy tensor that stages can compute. Only such a one leaves a layer."""
    return type(tensor) is Lazy and tensor.cell.row_set.may_stage


def awaits_stage(tensor: object) -> TypeGuard[Lazy]:
    """Whether stages can compute it, and it has not escaped."""
    return is_deferred(tensor) and is_pending(tensor)


def is_permuted(tensor: Tensor) -> bool:
    """Whether its dimensions lie in memory in another order than they are listed."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and step]
    return steps != sorted(steps, reverse=True)


def are_float32(lazy: Any, *others: Any) -> bool:
    """And the first is a lazy tensor that stages compute, with its rows in order."""
    are_tensors = all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in (lazy, *others))
    return are_tensors and awaits_stage(lazy) and not is_permuted(lazy)


def expr_of(
    row_set: RowSet,
    tensor: Tensor,
    row_shape: Sequence[int] | None = None,
    edges_at: int = 0,
    read_at_once: bool = False,
) -> Expr:
    """A tensor with the edges in dimension `edges_at`, its other dimensions broadcast to `row_shape`."""
    shape = list(tensor.shape)
    strides = list(tensor.stride())
    if len(shape) <= edges_at or shape.pop(edges_at) != row_set.count or 0 in shape:
        raise NoRule
    step = strides.pop(edges_at)
    offset = int(tensor.storage_offset())
    row_shape = shape if row_shape is None else list(row_shape)
    if isinstance(tensor, Lazy) and is_pending(tensor) and _joins(row_set, tensor.cell, step):
        whole = tensor.cell.current()
        if shape == row_shape == [whole.width] and strides == [1] and not offset:
            return whole
        return columns_of(row_set, whole, _columns_in(whole, shape, strides, offset, row_shape))
    if is_pending(tensor) and not is_deferred(tensor):
        raise NoRule
    real = readable(tensor) if isinstance(tensor, Lazy) else tensor
    copy = edge_leaf(row_set, real, edges_at, read_at_once)
    columns = _columns_in(copy.expr, shape, copy.strides, 0, row_shape)
    return _chosen(row_set, copy.expr, columns) or take(copy.expr, columns)


def columns_of(row_set: RowSet, expr: Expr, columns: np.ndarray) -> Expr:
    """Raises NoRule if torch's own op on the stored value would be faster."""
    if (chosen := _chosen(row_set, expr, columns)) is None:
        raise NoRule
    return chosen


def _chosen(row_set: RowSet, expr: Expr, columns: np.ndarray) -> Expr | None:
    if row_set.may_stage and not row_set.is_staged and row_set.is_in_forward():
        row_set.is_staged = needs_stage(expr, columns, row_set.count)
    return take_in_stage(expr, columns, row_set.count) if row_set.is_staged else take(expr, columns)


def _columns_in(
    whole: Expr, shape: Sequence[int], strides: Sequence[int], offset: int, row_shape: Sequence[int]
) -> np.ndarray:
    """Those that a view of one row reads, when it is broadcast to `row_shape`."""
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= whole.width:
        raise NoRule
    return _strided(tuple(shape), tuple(strides), tuple(row_shape)) + offset


@functools.lru_cache(maxsize=512)
def _strided(shape: tuple[int, ...], strides: tuple[int, ...], row_shape: tuple[int, ...]) -> np.ndarray:
    columns = np.full((), 0)
    for size, stride in zip(shape, strides, strict=True):
        columns = np.add.outer(columns, np.arange(size) * stride)
    return np.broadcast_to(columns, row_shape).flatten()


def _joins(row_set: RowSet, cell: Cell, step: int) -> bool:
    """Whether a view that takes the cell's rows at this `step` can be read as a value on `row_set`."""
    if step != cell.width or cell.row_set.count != row_set.count:
        return False
    if cell.row_set is row_set:
        return True
    if not (row_set.may_stage and cell.row_set.may_stage):
        return False
    row_set.is_staged = row_set.is_staged or not cell.is_stored()
    return True
