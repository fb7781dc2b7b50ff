"""What one call of an op must do."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

WIDEST = 1 << 13  # a longer dimension counts rows, not features
MISCOUNTS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)  # must never break the program

_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class Gather(NamedTuple):
    """Rows that are visited in the order of `ids`, each id in so many `passes` and `tables`."""

    ids: Any  # an array or a tensor, which is read only when the profile is put together
    row_bytes: float
    passes: int = 1
    tables: int = 1


@dataclass(slots=True)
class Work:
    kind: str = "other"  # product, sparse, scatter, gather, random, view, setup, or a collective's name
    flops: float = 0
    read: float = 0
    written: float = 0
    held: float = 0  # the bytes of the tensors it touches, each once
    dtype: str = "float32"
    device: str = "cpu"
    shape: tuple[int, ...] = ()  # rows, depth and width of a product; nodes, edges and width of a sparse op
    rows: int = 0  # the longest dimension of any tensor
    widths: frozenset[int] = frozenset()
    gather: Gather | None = None
    density: float = 1.0  # of a large product's longer factor
    is_guess: bool = False  # there is no rule for the op
    workers: int = 0  # of a collective
    link_rate: float = 0  # of one of ours: the bytes a second that its job measured
    in_flight: float = 0  # and how long it travelled


def parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold it. A sparse one's last two are the minor indices and the values."""
    return (
        [getattr(tensor, name)() for name in _PARTS[tensor.layout]] if tensor.layout in _PARTS else [tensor]
    )


def distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension counts once."""
    if tensor.layout is not torch.strided:
        return sum(map(distinct_bytes, parts(tensor))) if tensor.layout in _PARTS else 0
    if tensor.is_nested or tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    spanned = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    elements = math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return min(elements, spanned) * tensor.element_size()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[6:]
