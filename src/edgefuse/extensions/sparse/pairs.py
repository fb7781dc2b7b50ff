"""torch-sparse's older interface, in which a matrix is an `index` of shape [2, entries] and a `value`."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions.sparse.matmul import spmm_sum, spspmm_sum
from edgefuse.extensions.sparse.tensor import SparseTensor

Pair = tuple[Tensor, Tensor | None]


def _pair(matrix: SparseTensor) -> Pair:
    row, col, value = matrix.coo()
    return torch.stack([row, col]), value


def coalesce(index: Tensor, value: Tensor | None, m: int, n: int, op: str = "add") -> Pair:
    """Sorts the entries by row and column, and reduces the values of duplicates by `op`."""
    return _pair(SparseTensor(index[0], None, index[1], value, (m, n)).coalesce(op))


def transpose(index: Tensor, value: Tensor | None, m: int, n: int, coalesced: bool = True) -> Pair:
    flipped = torch.stack([index[1], index[0]])
    return coalesce(flipped, value, n, m) if coalesced else (flipped, value)


def eye(m: int, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Pair:
    return torch.arange(m, device=device).repeat(2, 1), torch.ones(m, dtype=dtype, device=device)


def spadd(indexA: Tensor, valueA: Tensor, indexB: Tensor, valueB: Tensor, m: int, n: int) -> Pair:
    return coalesce(torch.cat([indexA, indexB], 1), torch.cat([valueA, valueB]), m, n)


def spmm(index: Tensor, value: Tensor, m: int, n: int, matrix: Tensor) -> Tensor:
    """The m x n sparse matrix times `matrix`, which is [..., n, width]. `value` may have batch dimensions too."""
    if matrix.dim() < 2 or matrix.shape[-2] != n:
        raise ValueError(f"matrix must have shape [..., {n}, width], but has {list(matrix.shape)}")
    is_worth_sorting = index.shape[1] * matrix.shape[-1] >= 1 << 18 and matrix.shape[-1] >= 16
    if is_worth_sorting and value.shape == index.shape[1:] and index.dtype == torch.long:
        sparse = SparseTensor(index[0], None, index[1], value, (m, n))
        return spmm_sum(sparse, matrix.to(torch.promote_types(value.dtype, matrix.dtype)))
    products = matrix.index_select(-2, index[1]) * value.unsqueeze(-1)
    out = products.new_zeros(*products.shape[:-2], m, products.shape[-1])
    return out.scatter_add_(-2, index[0].unsqueeze(1).expand_as(products), products)


def spspmm(
    indexA: Tensor,
    valueA: Tensor | None,
    indexB: Tensor,
    valueB: Tensor | None,
    m: int,
    k: int,
    n: int,
    coalesced: bool = False,
) -> Pair:
    """The product of an m x k and a k x n matrix. Their entries may be in any order, whatever `coalesced` is."""
    left = SparseTensor(indexA[0], None, indexA[1], valueA, (m, k), is_sorted=True)
    return _pair(spspmm_sum(left, SparseTensor(indexB[0], None, indexB[1], valueB, (k, n), is_sorted=True)))


def to_torch_sparse(index: Tensor, value: Tensor, m: int, n: int) -> Tensor:
    return torch.sparse_coo_tensor(index, value, (m, n))


def from_torch_sparse(A: Tensor) -> Pair:
    return A.indices(), A.values()


def to_scipy(index: Tensor, value: Tensor, m: int, n: int) -> Any:
    import scipy.sparse

    return scipy.sparse.coo_matrix((value.numpy(force=True), tuple(index.numpy(force=True))), (m, n))


def from_scipy(A: Any) -> Pair:
    entries = A.tocoo()
    index = torch.stack([torch.from_numpy(entries.row), torch.from_numpy(entries.col)])
    return index.long(), torch.from_numpy(entries.data)
