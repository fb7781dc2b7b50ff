"""Which tensors depend on x. It is kept for each storage, so every view and in-place change is followed."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.frozen.draft import Draft, Refusal, Rows


@dataclass(frozen=True)
class _Content:
    """The storage is [outer, count, inner]. `columns` is [outer, inner], or None for what a plan cannot compute."""

    storage: torch.UntypedStorage  # held, so that torch gives this very object for all its tensors
    columns: np.ndarray | None
    count: int = 1
    origin: str = ""


def _offsets(tensor: Tensor, without: int | None) -> np.ndarray:
    sizes = [1 if dim == without else size for dim, size in enumerate(tensor.shape)]
    grids = np.indices(sizes, sparse=True)
    steps = (grid * step for grid, step in zip(grids, tensor.stride(), strict=True))
    return np.broadcast_to(sum(steps, np.array(tensor.storage_offset())), sizes)


class Storages:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._contents = draft, dict[int, _Content]()

    def is_live(self, value: object) -> bool:
        plain = (
            isinstance(value, Tensor)
            and value.layout is torch.strided
            and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        )
        return plain and value.numel() > 0 and id(value.untyped_storage()) in self._contents  # type: ignore[attr-defined]

    def fill(self, tensor: Tensor, rows: Rows | None, origin: str = "") -> None:
        """`tensor` is contiguous, and the only one of its storage."""
        storage = tensor.untyped_storage()
        if rows is None:
            self._contents[id(storage)] = _Content(storage, None, origin=origin)
            return
        rows = rows.expanded(tensor.dim()) if rows.columns.ndim < tensor.dim() else rows
        if rows.columns.size * rows.count != tensor.numel() or tensor.storage_offset():
            raise Refusal(f"its result of shape {list(tensor.shape)} has no rows that we can follow")
        outer = math.prod(rows.columns.shape[: rows.axis or 0])
        self._contents[id(storage)] = _Content(storage, rows.columns.reshape(outer, -1), rows.count)

    def _locate(self, tensor: Tensor) -> tuple[_Content, int | None, np.ndarray, np.ndarray]:
        """Its dimension of rows, their numbers, and each feature's place among the content's columns."""
        content = self._contents[id(tensor.untyped_storage())]
        if content.columns is None:
            raise Refusal(f"it uses {content.origin}, which a plan does not compute")
        inner, whole = content.columns.shape[1], content.count * content.columns.shape[1]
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
            raise Refusal(f"its input of shape {list(tensor.shape)} is a view that mixes rows and features")
        return content, axis, ids, outer * inner + within % inner

    def unfolded(self, matrix: Tensor) -> Tensor:
        """Torch flattens a product's left factor. This parts its rows from the dimension that they were merged with."""
        count = self._contents[id(matrix.untyped_storage())].count
        if 1 < count < len(matrix) and not len(matrix) % count:
            for shape in ((count, -1), (-1, count)):
                with contextlib.suppress(Refusal):
                    self._locate(view := matrix.unflatten(0, shape))
                    return view
        return matrix

    def read(self, tensor: Tensor) -> Rows:
        content, axis, ids, places = self._locate(tensor)
        assert content.columns is not None
        rows = Rows(content.columns.ravel()[places], content.count, axis)
        return rows if len(ids) == content.count else self._draft.select(rows, ids)

    def overwrite(self, tensor: Tensor, rows: Rows) -> None:
        rows, size = rows.expanded(tensor.dim()), tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.is_contiguous() and tensor.numel() == size:
            self.fill(tensor, rows)
            return
        if not self.is_live(tensor):  # some columns of a constant matrix, such as a new one of zeros
            if rows.axis is None or size != rows.count * tensor.stride(rows.axis):
                raise Refusal("it changes only some rows of a tensor in place")
            whole = tensor.as_strided((rows.count, size // rows.count), (size // rows.count, 1), 0)
            self.fill(
                whole,
                self._draft.repeated(self._draft.constant(whole.detach().numpy().copy(), 0), rows.count),
            )
        content, axis, ids, places = self._locate(tensor)
        if len(ids) != content.count or (rows.count, rows.axis) != (content.count, axis):
            raise Refusal("it changes only some rows of a tensor in place")
        assert content.columns is not None
        columns = content.columns.copy()
        columns.ravel()[places] = rows.columns
        self._contents[id(content.storage)] = _Content(content.storage, columns, content.count)
