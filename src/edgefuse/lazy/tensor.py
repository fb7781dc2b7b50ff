"""The lazy tensor: it has a shape and strides as any other, over a cell that may never be filled.

Its term grows in `__torch_dispatch__`, below autograd. Torch's own derivative formulas therefore build the
backward terms, and hooks, custom functions and second derivatives work as they do on real tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.content import Owned, fingerprint
from edgefuse.ir.expressions import Place
from edgefuse.lazy import terms
from edgefuse.lazy.evaluation import evaluate, exact
from edgefuse.lazy.route import Route, version
from edgefuse.lazy.terms import NARROW, Term
from edgefuse.ops.dispatch import DTYPES
from edgefuse.ops.tracing import holds_plain_values, is_followed, varies

_LARGEST_TERM = 400  # nodes in its tree; past that, compiling and recomputing cost more than storing


class NotLazy(Exception):
    """This op needs real tensors."""


@dataclass(eq=False)
class Cell:
    """What a tensor and its views share: [edges, size] values, as a term until they are made real."""

    route: Route
    term: Term | Tensor
    size: int
    dtype: torch.dtype

    def values(self) -> Tensor:
        """A new tensor."""
        if isinstance(self.term, Tensor):
            return self.term.clone()
        return evaluate(self.route, self.term, self.dtype if self.dtype in DTYPES else torch.float32).to(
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
        tensor = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=cell.dtype,
            device=cell.route.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # an extension that bypasses dispatch must not crash
        tensor.cell = cell
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            return cls.dispatch(op, args, kwargs or {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls.function(function, args, kwargs or {})


def from_term(route: Route, term: Term, row_shape: Sequence[int], dtype: torch.dtype) -> Lazy:
    if term.count > _LARGEST_TERM:
        if term.size > NARROW:
            route.note_real("an expression too long for one kernel", term.size)
        term = terms.leaf(Place.EDGE, evaluate(route, term, exact(dtype)))
    like = torch.empty((route.topology.num_edges, *row_shape), device="meta")
    return Lazy(Cell(route, term, term.size, dtype), like)


def placed_in(whole: Tensor, tensor: Lazy) -> Tensor:
    return whole.as_strided(tensor.shape, tensor.stride(), whole.storage_offset() + tensor.storage_offset())


def layout_of(tensor: Lazy) -> Tensor:
    cell = tensor.cell
    return placed_in(
        torch.empty(cell.route.topology.num_edges * cell.size, dtype=cell.dtype, device="meta"), tensor
    )


def make_real(tensor: Lazy, cause: Callable[[], str]) -> Tensor:
    """The real tensor that this one and its views now alias."""
    cell = tensor.cell
    if not isinstance(cell.term, Tensor):
        cell.route.note_real(cause(), cell.size)
        with torch.inference_mode(False), torch.no_grad():  # it may be written to later, in any mode
            cell.term = cell.values()
    return placed_in(cell.term, tensor)


def is_pending(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and not isinstance(tensor.cell.term, Tensor)


def term_of(route: Route, tensor: Tensor, row_shape: Sequence[int] | None = None, edges_at: int = 0) -> Term:
    """A tensor with the edges in dimension `edges_at`, its other dimensions broadcast to `row_shape`."""
    shape, strides = list(tensor.shape), list(tensor.stride())
    if len(shape) <= edges_at or shape.pop(edges_at) != route.topology.num_edges or 0 in shape:
        raise NotLazy
    step, offset = strides.pop(edges_at), int(tensor.storage_offset())
    if isinstance(tensor, Lazy) and isinstance(tensor.cell.term, Term):
        if tensor.cell.route is not route or step != tensor.cell.size:
            raise NotLazy
        whole = tensor.cell.term
    else:
        real = placed_in(tensor.cell.term, tensor) if isinstance(tensor, Lazy) else tensor  # type: ignore[arg-type]
        whole, strides, offset = _edge_leaf(route, real.movedim(edges_at, 0), real)
    columns = np.full((), offset)
    for size, stride in zip(shape, strides, strict=True):
        columns = np.add.outer(columns, np.arange(size) * stride)
    if columns.max() >= whole.size:
        raise NotLazy
    return terms.take(whole, np.broadcast_to(columns, shape if row_shape is None else row_shape).flatten())


def _edge_leaf(route: Route, rows: Tensor, original: Tensor) -> tuple[Term, list[int], int]:
    """A leaf of the distinct values in `rows`, and the strides at which `rows` reads it."""
    if not (holds_plain_values(rows) and rows.device == route.device) or rows.is_complex():
        raise NotLazy
    distinct = rows.detach()[(slice(None), *(slice(None if stride else 1) for stride in rows.stride()[1:]))]
    strides = torch.empty(distinct.shape[1:], device="meta").expand(rows.shape[1:]).stride()
    if rows.stride(0) == 0:
        return shared_leaf(route, distinct[0]), list(strides), 0
    flat = distinct.reshape(len(rows), math.prod(distinct.shape[1:]))
    # Nothing tells us of a write to a real tensor, so we copy it. Backward does not write to its operands.
    lends = flat.shape[1] > NARROW and rows.untyped_storage().data_ptr() in route.borrowable
    if flat.dtype in DTYPES and not route.is_open:
        return terms.leaf(Place.EDGE, flat, borrowed=(original, version(original), None)), list(strides), 0
    if (
        flat.dtype in DTYPES and lends and flat.is_contiguous() and not is_followed(flat)
    ):  # its version misses NumPy's writes
        loan = (original, version(original), fingerprint(flat.view(-1)))
        return terms.leaf(Place.EDGE, flat, borrowed=loan), list(strides), 0
    if flat.shape[1] == 1 and flat.dtype in (torch.float32, torch.float64) and not varies(original):
        # Fixed weights come back at every step, and one copy serves them all.
        weights = route.topology.memo.recent(fingerprint(flat[:, 0]), lambda: Owned.copy_of(flat))
        return terms.leaf(Place.EDGE, weights.tensor()), list(strides), 0
    return terms.leaf(Place.EDGE, _float_copy(flat)), list(strides), 0


def shared_leaf(route: Route, tensor: Tensor) -> Term:
    is_near = tensor.device == route.device or (tensor.is_cpu and not tensor.dim())  # as torch allows
    if not (holds_plain_values(tensor) and is_near) or tensor.is_complex():
        raise NotLazy
    return terms.leaf(Place.SHARED, _float_copy(tensor.detach().reshape(1, -1)).to(route.device))


def _float_copy(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.dtype in DTYPES else torch.float32
    if tensor.dtype in (torch.int32, torch.int64) and tensor.abs().max() > 1 << 24:
        raise NotLazy
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
