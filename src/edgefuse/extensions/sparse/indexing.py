"""Index arithmetic that the whole package shares, in plain torch."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.core.errors import GraphError
from edgefuse.graph.indices import plain_index


def ind2ptr(ind: Tensor, M: int) -> Tensor:
    """Pointers to where each of `M` rows starts in the sorted row indices `ind`."""
    ind = ind.contiguous()
    if (ind[1:] < ind[:-1]).any():
        raise GraphError("the row indices are not sorted; build the SparseTensor without is_sorted=True")
    check_range(torch.cat([ind[:1], ind[-1:]]), M, "row")
    return torch.searchsorted(ind, torch.arange(M + 1, device=ind.device))


def ptr2ind(ptr: Tensor, E: int) -> Tensor:
    """The row of each of `E` entries."""
    return torch.repeat_interleave(checked_counts(ptr, E), output_size=E)


def checked_counts(pointers: Tensor, entries: int) -> Tensor:
    """The length of each row."""
    counts = pointers.diff()
    if int(pointers[0]) != 0 or int(pointers[-1]) != entries or (counts < 0).any():
        raise GraphError(
            f"the pointers must rise from 0 to {entries}, the number of entries, but are {pointers}"
        )
    return counts


def pointers_of(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def expand_ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The ranges `starts[i] : starts[i] + counts[i]`, joined: the `i` of each element, and the element."""
    owners = torch.repeat_interleave(counts)
    shifts = starts + counts - counts.cumsum(0)
    return owners, shifts.index_select(0, owners).add_(torch.arange(len(owners), device=owners.device))


def stable_order(keys: Tensor) -> Tensor:
    return keys.sort(stable=True).indices


def entry_keys(row: Tensor, col: Tensor, sizes: tuple[int, int]) -> Tensor:
    """One number for each entry, which orders them by row and then by column."""
    if sizes[0] * sizes[1] >= 2**63:
        row, col = (index.unique(return_inverse=True)[1] for index in (row, col))
        return row * len(col) + col
    return torch.add(col, row, alpha=sizes[1])


def check_index(index: Any, name: str, length: int | None = None) -> Tensor:
    """`index`, contiguous, if it is a vector of int64."""
    if not isinstance(index, Tensor) or index.dtype != torch.long:
        raise TypeError(
            f"{name} must be a tensor of torch.int64, but is {getattr(index, 'dtype', type(index))}"
        )
    if index.dim() != 1 or length not in (None, index.shape[0]):
        expected = "one dimension" if length is None else f"shape [{length}]"
        raise ValueError(f"{name} must have {expected}, but has shape {list(index.shape)}")
    return plain_index(index).contiguous()


def check_range(index: Tensor, size: int | None, name: str) -> int:
    """`size`, or if it is None the smallest that holds every index."""
    if not index.numel():
        return size or 0
    lowest, highest = map(int, index.aminmax())
    if lowest < 0:
        raise GraphError(f"{name} holds {lowest}, but indices start at 0")
    if size is not None and highest >= size:
        raise GraphError(f"{name} holds {highest}, but must be below {size}; check it and sparse_sizes")
    return highest + 1 if size is None else size


def checked_dim(dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise IndexError(f"dim is {dim}, but the SparseTensor has {count} dimensions")
    return dim % count
