"""Turns the forms that a program gives an index, such as one for each member of a batch, into one vector of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.graph.row_index import RowIndex, row_index
from edgefuse.runtime.torch_state import holds_plain_values


def is_index(index: object, dtypes: Sequence[torch.dtype] = (torch.int64, torch.int32)) -> bool:
    return isinstance(index, Tensor) and holds_plain_values(index) and index.is_cpu and index.dtype in dtypes


def is_within(index: Tensor, rows: int) -> bool:
    lowest, highest = map(int, torch.aminmax(index))
    return lowest >= 0 and highest < rows


def unrepeated(index: Tensor, dim: int) -> Tensor | None:
    """An index without the dimensions after `dim`. It is None unless they only expand or repeat it."""
    first = index[(slice(None),) * (dim + 1) + (slice(1),) * (index.dim() - dim - 1)]
    features = zip(index.shape[dim + 1 :], index.stride()[dim + 1 :], strict=True)
    if any(size > 1 and step for size, step in features) and not torch.equal(index, first.expand_as(index)):
        return None
    return first.reshape(index.shape[: dim + 1])


def end_to_end(index: Tensor, batch: int, rows: int) -> Tensor:
    """The index into the rows of all members of a batch, laid end to end. They share a vector, or each have one."""
    starts = torch.arange(batch, device="cpu")[:, None] * rows
    return (starts + index.reshape(-1, index.shape[-1])).reshape(-1)


def over_batch(index: Tensor, batch: int, rows: int) -> RowIndex | None:
    """`end_to_end`, validated. It is None if an entry lies outside its own member."""
    if batch == 1:
        return row_index(index.reshape(-1), rows)
    return row_index(end_to_end(index, batch, rows), batch * rows) if is_within(index, rows) else None
