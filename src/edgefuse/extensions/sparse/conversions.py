"""A `SparseTensor` from and to other formats. The functions that take `kind` become its class methods."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.indexing import check_range, checked_counts
from edgefuse.extensions.sparse.selection import S
from edgefuse.extensions.sparse.storage import SparseStorage, get_layout


def from_edge_index(
    kind: type[S],
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    sparse_sizes: Sequence[int | None] | None = None,
    is_sorted: bool = False,
    trust_data: bool = False,
) -> S:
    row = edge_index[0]
    col = edge_index[1]
    return kind.from_storage(
        SparseStorage(row, None, col, edge_attr, sparse_sizes, is_sorted=is_sorted, trust_data=trust_data)
    )


def from_dense(kind: type[S], mat: Tensor, has_value: bool = True) -> S:
    row, col = ((mat != 0).flatten(2).any(2) if mat.dim() > 2 else mat).nonzero(as_tuple=True)
    return kind.from_entries(row, col, mat[row, col] if has_value else None, mat.shape[:2])


def from_torch_sparse_coo_tensor(kind: type[S], mat: Tensor, has_value: bool = True) -> S:
    mat = mat.coalesce()
    row, col = mat.indices()
    return kind.from_entries(row, col, mat.values() if has_value else None, mat.shape[:2])


def from_torch_sparse_csr_tensor(kind: type[S], mat: Tensor, has_value: bool = True) -> S:
    rowptr = mat.crow_indices().long()
    col = mat.col_indices().long()
    value = mat.values() if has_value else None
    return kind.from_storage(SparseStorage(None, rowptr, col, value, mat.shape[:2], is_sorted=True))


def from_scipy(kind: type[S], mat: Any, has_value: bool = True) -> S:
    mat = mat.tocsr().tocoo()  # which adds up the duplicates of a COO matrix
    row, col = (torch.from_numpy(index).long() for index in (mat.row, mat.col))
    value = torch.from_numpy(mat.data) if has_value else None
    return kind.from_storage(SparseStorage(row, None, col, value, mat.shape))


def eye(
    kind: type[S],
    M: int,
    N: int | None = None,
    has_value: bool = True,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    fill_cache: bool = False,
) -> S:
    sizes = (M, M if N is None else N)
    diagonal = torch.arange(min(sizes), device=device)
    value = torch.ones(len(diagonal), dtype=dtype, device=diagonal.device) if has_value else None
    matrix = kind.from_entries(diagonal, diagonal, value, sizes)
    return matrix.fill_cache_() if fill_cache else matrix


def to_dense(src: SparseBase, dtype: torch.dtype | None = None) -> Tensor:
    """Of duplicate entries one remains. Here and below, `dtype` is for a matrix that has no values."""
    value = src.values_or_ones(dtype)
    return value.new_zeros(src.sizes()).index_put_((src.storage.row(), src.storage.col()), value)


def _checked_parts(src: SparseBase, layout: str, dtype: torch.dtype | None) -> tuple[Tensor, Tensor, Tensor]:
    """The indices and values in that layout.

    Torch and SciPy trust the indices, but these may have been written to, or passed with `trust_data`.
    """
    first, second, value = getattr(src, layout)()
    rows, columns = src.sparse_sizes()
    if layout == "coo":
        check_range(first, rows, "row")
    else:
        checked_counts(first, len(second))
    if layout == "csc":
        check_range(second, rows, "row")
    else:
        check_range(second, columns, "col")
    return first, second, src.values_or_ones(dtype) if value is None else value


def to_torch_sparse_coo_tensor(src: SparseBase, dtype: torch.dtype | None = None) -> Tensor:
    row, col, value = _checked_parts(src, "coo", dtype)
    return torch.sparse_coo_tensor(torch.stack([row, col]), value, src.sizes())


def to_torch_sparse_csr_tensor(src: SparseBase, dtype: torch.dtype | None = None) -> Tensor:
    return torch.sparse_csr_tensor(*_checked_parts(src, "csr", dtype), src.sizes())


def to_torch_sparse_csc_tensor(src: SparseBase, dtype: torch.dtype | None = None) -> Tensor:
    return torch.sparse_csc_tensor(*_checked_parts(src, "csc", dtype), src.sizes())


def to_scipy(src: SparseBase, layout: str | None = None, dtype: torch.dtype | None = None) -> Any:
    import scipy.sparse

    if src.dim() != 2:
        raise ValueError(f"SciPy holds one number in each entry, but the SparseTensor has size {src.sizes()}")
    layout = get_layout(layout)
    first, second, value = (part.detach().cpu().numpy() for part in _checked_parts(src, layout, dtype))
    arrays = (value, (first, second)) if layout == "coo" else (value, second, first)
    return getattr(scipy.sparse, f"{layout}_matrix")(arrays, src.sizes())


def to_text(src: SparseBase) -> str:
    name = type(src).__name__
    labelled = zip(("row", "col", "val"), src.coo(), strict=True)
    lines = [f"{label}={part!r}".replace("\n", "\n      ") for label, part in labelled if part is not None]
    lines.append(f"size={tuple(src.sizes())}, nnz={src.nnz()}, density={src.density():.2%}")
    return f"{name}(" + ",\n".join(lines).replace("\n", "\n " + " " * len(name)) + ")"
