"""Functions that move a matrix's entries: transposing, symmetrising, the diagonal and concatenation."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.indexing import checked_dim, entry_keys
from edgefuse.extensions.sparse.selection import S, masked_select_nnz
from edgefuse.extensions.sparse.storage import SparseStorage


def t(src: S) -> S:
    storage = src.storage
    order = storage.csr2csc()
    transposed = SparseStorage(
        row=storage.col().index_select(0, order),
        rowptr=storage._colptr,
        col=storage.row().index_select(0, order),
        value=src.values_at(order),
        sparse_sizes=src.sparse_sizes()[::-1],
        rowcount=storage._colcount,
        colptr=storage._rowptr,
        colcount=storage._rowcount,
        csr2csc=storage._csc2csr,
        csc2csr=order,
        is_sorted=True,
        trust_data=True,
    )
    return src.from_storage(transposed)


def is_equal(src: SparseBase, other: object) -> bool:
    if not isinstance(other, SparseBase) or src.sizes() != other.sizes():
        return False
    pairs = zip(src.csr(), other.csr(), strict=True)
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


def is_symmetric(src: SparseBase) -> bool:
    return is_equal(src, t(src))


def to_symmetric(src: S, reduce: str = "sum") -> S:
    """The matrix and its transpose, with the values of shared entries reduced. Those on the diagonal count twice."""
    row, col, value = src.coo()
    size = max(src.sparse_sizes())
    sizes = (size, size)
    new_row = torch.cat([row, col])
    new_col = torch.cat([col, row])
    if value is None and size * size < 2**63:  # then the keys alone are sorted, and give the indices back
        keys = entry_keys(new_row, new_col, sizes).sort().values.unique_consecutive()
        row = keys // size
        return src.from_entries(row, keys.sub_(row, alpha=size), None, sizes)
    value = None if value is None else torch.cat([value, value])
    return src.from_entries(new_row, new_col, value, sizes, is_sorted=False).coalesce(reduce)


def remove_diag(src: S, k: int = 0) -> S:
    row, col, _ = src.coo()
    return masked_select_nnz(src, col - row != k, "coo")


def set_diag(src: S, values: Tensor | float | None = None, k: int = 0) -> S:
    """Diagonal `k` becomes `values`, or ones. A matrix without values stays without."""
    row, col, value = remove_diag(src, k).coo()
    sizes = rows, columns = src.sparse_sizes()
    first = max(-k, 0)
    diagonal = torch.arange(first, max(first, min(rows, columns - k)), device=row.device)
    places = torch.searchsorted(entry_keys(row, col, sizes), entry_keys(diagonal, diagonal + k, sizes))
    places += diagonal - first
    is_old = row.new_ones(len(row) + len(diagonal), dtype=torch.bool).index_fill_(0, places, False)
    old_places = is_old.nonzero().view(-1)

    def merged(old: Tensor, new: Tensor | float) -> Tensor:
        out = old.new_empty(len(is_old), *old.shape[1:]).index_copy_(0, old_places, old)
        out[places] = new
        return out

    value = None if value is None else merged(value, 1 if values is None else values)
    return src.from_entries(merged(row, diagonal), merged(col, diagonal + k), value, (rows, columns))


def fill_diag(src: S, fill_value: float, k: int = 0) -> S:
    return set_diag(src, fill_value, k)


def get_diag(src: SparseBase) -> Tensor:
    row, col, _ = src.coo()
    value = src.values_or_ones()
    on_diagonal = row == col
    out = value.new_zeros(min(src.sparse_sizes()), *value.shape[1:])
    return out.index_put_((row[on_diagonal],), value[on_diagonal])


def cat(tensors: Sequence[S], dim: int | Sequence[int]) -> S:
    """With `dim=(0, 1)` the result is block-diagonal. It has values only if every part has."""
    if not tensors:
        raise ValueError("cat needs at least one SparseTensor")
    first = tensors[0]
    dims = [checked_dim(dim, first.dim())] if isinstance(dim, int) else sorted(dim)
    has_values = all(each.has_value() for each in tensors)
    values = [each.values_or_ones() for each in tensors] if has_values else None
    if len(dims) == 1 and dims[0] > 1 and values:
        return first.set_value(torch.cat(values, dims[0] - 1), "coo")
    if dims not in ([0], [1], [0, 1]):
        raise ValueError(f"dim must be (0, 1) or a dimension that every part has, but is {dim}")
    counts = torch.tensor([each.nnz() for each in tensors], device=first.device())
    indices = [torch.cat([each.coo()[:2][side] for each in tensors]) for side in range(2)]
    sizes = []
    for side, index in enumerate(indices):
        lengths = [each.sparse_size(side) for each in tensors]
        if side in dims:
            index += counts.new_tensor([0, *itertools.accumulate(lengths[:-1])]).repeat_interleave(counts)
        sizes.append(sum(lengths) if side in dims else max(lengths))
    value = None if values is None else torch.cat(values)
    return first.from_entries(indices[0], indices[1], value, sizes, is_sorted=0 in dims)
