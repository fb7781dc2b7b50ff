"""The lazy tensor: it has a shape and strides as any other, over a cell that may never be filled.

Its value in the IR grows in `__torch_dispatch__`, below autograd. Torch's own derivative formulas therefore build the
backward graph, and hooks, custom functions and second derivatives work as they do on real tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy.edge_sets import EdgeSet, blame
from edgefuse.frontend.lazy.evaluation import NARROW, evaluate, exact
from edgefuse.frontend.lazy.snapshots import edge_leaf
from edgefuse.frontend.views import NoRule
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import Data
from edgefuse.passes.columns import take
from edgefuse.runtime.launch import DTYPES

_MAX_TREE_SIZE = 400  # past that, compiling and recomputing cost more than storing
_MAX_DEPTH = 48  # lowering recurses, by several Python frames a level


@dataclass(eq=False)
class Cell:
    """What a tensor and its views share: [edges, width] elements, as a value of the IR until materialised."""

    edges: EdgeSet
    expr: Expr | Tensor
    width: int
    dtype: torch.dtype

    def values(self) -> Tensor:
        """A new tensor, while the cell is pending."""
        assert isinstance(self.expr, Expr)
        return evaluate(self.edges, self.expr, self.dtype if self.dtype in DTYPES else torch.float32).to(
            self.dtype
        )


class Lazy(Tensor):
    cell: Cell
    # The two protocols are set in `entry`, since their code builds on this module.
    dispatch: ClassVar[Callable[..., Any]]
    function: ClassVar[Callable[..., Any]]

    @staticmethod
    def __new__(cls: type[Lazy], cell: Cell, like: Tensor) -> Lazy:
        """`like` is a meta tensor that says where this view's elements lie in the cell."""
        tensor = internals.make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=cell.dtype,
            device=cell.edges.device,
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
            return cls.function(function, args, kwargs or {})


def from_expr(edges: EdgeSet, expr: Expr, row_shape: Sequence[int], dtype: torch.dtype) -> Lazy:
    if expr.tree_size > _MAX_TREE_SIZE or expr.depth > _MAX_DEPTH:
        if expr.width > NARROW:
            edges.note_materialised("an expression too long for one kernel", expr.width)
        expr = Data(evaluate(edges, expr, exact(dtype)), Domain.EDGE)
    like = torch.empty((edges.topology.num_edges, *row_shape), device="meta")
    return Lazy(Cell(edges, expr, expr.width, dtype), like)


def placed_in(whole: Tensor, tensor: Lazy) -> Tensor:
    return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())


def layout_of(tensor: Lazy) -> Tensor:
    """A meta tensor that lies in its storage as `tensor` does in its cell."""
    cell = tensor.cell
    is_real = isinstance(cell.expr, Tensor)
    elements = cell.edges.topology.num_edges * cell.width
    if is_real:
        elements = cell.expr.untyped_storage().nbytes() // cell.dtype.itemsize  # type: ignore[union-attr]
    return placed_in(torch.empty(elements, dtype=cell.dtype, device="meta"), tensor)


def adopt(tensor: Lazy, real: Tensor) -> None:
    """Make `tensor` alias `real`, with its shape and strides, as `set_` does."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        cell = Cell(tensor.cell.edges, real.detach().as_strided((0,), (1,), 0), tensor.cell.width, real.dtype)
        tensor.data = Lazy(cell, real)
        tensor.cell = cell


def materialise(tensor: Lazy, cause: Callable[[], str]) -> Tensor:
    """The real tensor that this one and its views now alias."""
    cell = tensor.cell
    if not isinstance(cell.expr, Tensor):
        cell.edges.note_materialised(cause(), cell.width)
        with torch.inference_mode(False), torch.no_grad():  # it may be written to later, in any mode
            cell.expr = cell.values()
    return placed_in(cell.expr, tensor)


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and not isinstance(tensor.cell.expr, Tensor)


def is_permuted(tensor: Tensor) -> bool:
    """Whether its dimensions lie in memory in another order than they are listed."""
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and step]
    return steps != sorted(steps, reverse=True)


def expr_of(
    edges: EdgeSet,
    tensor: Tensor,
    row_shape: Sequence[int] | None = None,
    edges_at: int = 0,
    read_at_once: bool = False,
) -> Expr:
    """A tensor with the edges in dimension `edges_at`, its other dimensions broadcast to `row_shape`."""
    shape = list(tensor.shape)
    strides = list(tensor.stride())
    if len(shape) <= edges_at or shape.pop(edges_at) != edges.topology.num_edges or 0 in shape:
        raise NoRule
    step = strides.pop(edges_at)
    offset = int(tensor.storage_offset())
    if isinstance(tensor, Lazy) and isinstance(tensor.cell.expr, Expr):
        if tensor.cell.edges is not edges or step != tensor.cell.width:
            raise NoRule
        whole = tensor.cell.expr
    else:
        real = placed_in(tensor.cell.expr, tensor) if isinstance(tensor, Lazy) else tensor  # type: ignore[arg-type]
        copy = edge_leaf(edges, real, edges_at, read_at_once)
        whole = copy.expr
        strides = list(copy.strides)
        offset = 0
    columns = np.full((), offset)
    for size, stride in zip(shape, strides, strict=True):
        columns = np.add.outer(columns, np.arange(size) * stride)
    if columns.max() >= whole.width:
        raise NoRule
    return take(whole, np.broadcast_to(columns, shape if row_shape is None else row_shape).flatten())
