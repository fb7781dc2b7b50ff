"""Which tensors depend on x. It is kept for each storage, so every view and in-place change is followed."""

import contextlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.views import Builder, NoRule, View
from edgefuse.ir.expressions import Expr


@dataclass(frozen=True)
class _Content:
    """The storage is [outer, count, inner]. `columns` is [outer, inner], and picks from `expr`."""

    storage: torch.UntypedStorage  # held, so that torch gives this very object for all its tensors
    expr: Expr
    columns: np.ndarray
    count: int


@dataclass(frozen=True)
class _Uncomputed:
    """A storage that depends on x, but that a plan does not compute."""

    storage: torch.UntypedStorage
    origin: str


class _Position(NamedTuple):
    """Where a tensor lies in its storage."""

    content: _Content
    axis: int | None  # its dimension of rows
    ids: np.ndarray  # the numbers of those rows
    places: np.ndarray  # of each feature, among the content's columns


def _offsets(tensor: Tensor, without: int | None) -> np.ndarray:
    sizes = [1 if dim == without else size for dim, size in enumerate(tensor.shape)]
    grids = np.indices(sizes, sparse=True)
    steps = (grid * step for grid, step in zip(grids, tensor.stride(), strict=True))
    return np.broadcast_to(sum(steps, np.array(tensor.storage_offset())), sizes)


class Storages:
    def __init__(self, build: Builder) -> None:
        self._build = build
        self._contents: dict[int, _Content | _Uncomputed] = {}

    def is_live(self, value: object) -> bool:
        plain = (
            isinstance(value, Tensor)
            and value.layout is torch.strided
            and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        )
        return plain and value.numel() > 0 and id(value.untyped_storage()) in self._contents  # type: ignore[attr-defined]

    def fill(self, tensor: Tensor, rows: View | None, origin: str = "") -> None:
        """`tensor` is contiguous, and the only one of its storage."""
        storage = tensor.untyped_storage()
        if rows is None:
            self._contents[id(storage)] = _Uncomputed(storage, origin)
            return
        rows = rows.expanded(tensor.dim()) if rows.dims < tensor.dim() else rows
        if rows.columns.size * rows.count != tensor.numel() or tensor.storage_offset():
            raise NoRule(f"its result of shape {list(tensor.shape)} has no rows that we can follow")
        outer = math.prod(rows.columns.shape[: rows.axis or 0])
        self._contents[id(storage)] = _Content(
            storage, rows.expr, rows.columns.reshape(outer, -1), rows.count
        )

    def _locate(self, tensor: Tensor) -> _Position:
        content = self._contents[id(tensor.untyped_storage())]
        if isinstance(content, _Uncomputed):
            raise NoRule(f"it uses {content.origin}, which a plan does not compute")
        inner = content.columns.shape[1]
        whole = content.count * inner
        dims = [
            d
            for d, step in enumerate(tensor.stride())
            if tensor.shape[d] > 1 and 0 < step < whole and not step % inner
        ]
        axis = dims[0] if dims else None
        outer, within = np.divmod(_offsets(tensor, axis), whole)
        first = within // inner
        ids = first.min() + (
            np.arange(tensor.shape[axis]) * (tensor.stride(axis) // inner)
            if axis is not None
            else np.zeros(1, int)
        )
        if len(dims) > 1 or first.min() != first.max() or ids[-1] >= content.count:
            raise NoRule(f"its input of shape {list(tensor.shape)} is a view that mixes rows and features")
        return _Position(content, axis, ids, outer * inner + within % inner)

    def unfolded(self, matrix: Tensor) -> Tensor:
        """Torch flattens a product's left factor. This parts its rows from the dimension that they were merged with."""
        count = getattr(self._contents[id(matrix.untyped_storage())], "count", 1)
        if 1 < count < len(matrix) and not len(matrix) % count:
            for shape in ((count, -1), (-1, count)):
                with contextlib.suppress(NoRule):
                    self._locate(view := matrix.unflatten(0, shape))
                    return view
        return matrix

    def read(self, tensor: Tensor) -> View:
        content, axis, ids, places = self._locate(tensor)
        rows = View(content.expr, content.columns.ravel()[places], content.count, axis)
        return rows if len(ids) == content.count else self._build.select_rows(rows, ids)

    def overwrite(self, tensor: Tensor, rows: View) -> None:
        rows = rows.expanded(tensor.dim())
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.is_contiguous() and tensor.numel() == size:
            self.fill(tensor, rows)
            return
        if not self.is_live(tensor):  # some columns of a constant matrix, such as a new one of zeros
            if rows.axis is None or size != rows.count * tensor.stride(rows.axis):
                raise NoRule("it changes only some rows of a tensor in place")
            whole = tensor.as_strided((rows.count, size // rows.count), (size // rows.count, 1), 0)
            self.fill(
                whole,
                self._build.repeated(self._build.constant(whole.detach().numpy().copy(), 0), rows.count),
            )
        content, axis, ids, places = self._locate(tensor)
        if len(ids) != content.count or (rows.count, rows.axis) != (content.count, axis):
            raise NoRule("it changes only some rows of a tensor in place")
        old, new = self._build.under_one_value([View(content.expr, content.columns), rows])
        columns = old.columns.copy()
        columns.ravel()[places] = new.columns
        self._contents[id(content.storage)] = _Content(content.storage, old.expr, columns, content.count)
