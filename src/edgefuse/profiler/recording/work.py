"""`Work`: the FLOPs and bytes of one call of an op. `torch_ops` and `our_ops` fill it in."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_FEATURE_WIDTH = 1 << 13  # a longer dimension counts rows, not features
# A mistake in counting must never break the user's program.
COUNTING_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)

_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class Kind(enum.Enum):
    OTHER = enum.auto()
    PRODUCT = enum.auto()
    TORCH_SPARSE = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    RANDOM = enum.auto()
    VIEW = enum.auto()
    COLLECTIVE = enum.auto()
    OUR_PRODUCT = enum.auto()
    OUR_SPARSE = enum.auto()
    OUR_RANDOM = enum.auto()
    BOOKKEEPING = enum.auto()  # hashing a graph, or permuting its weights
    SETUP = enum.auto()  # compiling, or building a layout
    LOADING = enum.auto()  # the time of a loader outside any op
    UNCOUNTED = enum.auto()


class Gather(NamedTuple):
    """Rows that are read in the order of `ids`, from so many `tables` and in so many `passes`."""

    ids: Any  # an array or a tensor, which is read only when the profile is put together
    row_bytes: float
    passes: int = 1
    tables: int = 1


@dataclass(slots=True)
class Work:
    kind: Kind = Kind.OTHER
    flops: float = 0
    read: float = 0
    written: float = 0
    working_set: float = 0  # the bytes of the tensors it touches, each once
    dtype: str = "float32"
    device: str = "cpu"
    shape: tuple[int, ...] = ()  # rows, depth and width of a product; nodes, edges and width of a sparse op
    rows: int = 0  # the longest dimension of any tensor
    widths: frozenset[int] = frozenset()
    gather: Gather | None = None
    density: float = 1.0  # the share of non-zeros in a large product's larger operand
    is_guess: bool = False  # there is no rule for the op, or its work is much more than its bytes
    is_ours: bool = False
    collective: str = ""  # its name in `machine.collectives`
    workers: int = 0  # in a collective
    link_rate: float = 0  # for a sharded job's exchange: the bytes per second that the job measured
    in_flight: float = 0  # and the seconds for which it travelled

    @property
    def share_of_targets(self) -> float | None:
        """For a scatter of whole rows: how far into its result the index reaches."""
        return (int(self.gather.ids.max()) + 1) / self.shape[0] if self.gather else None

    def count_as(self, kind: Kind, flops: float) -> None:
        self.kind = kind
        self.flops = flops


def parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that store `tensor`. For a sparse one, the last two are the minor indices and the values."""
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
