"""`SparseTensor`, whose methods are the package's functions."""

from typing import Any

from edgefuse.extensions.sparse import (
    arithmetic,
    conversions,
    orderings,
    samplers,
    selection,
    statistics,
    structure,
)
from edgefuse.extensions.sparse.base import SparseBase
from edgefuse.extensions.sparse.matmul import matmul, spmm, spspmm


class SparseTensor(SparseBase):
    """A sparse matrix of `row` or `rowptr`, `col`, and a `value` of any shape for each entry or none at all.

    Its entries are sorted by row and then by column. Duplicates stay, in the order given, until `coalesce()`.
    """

    from_edge_index: Any = classmethod(conversions.from_edge_index)
    from_dense: Any = classmethod(conversions.from_dense)
    from_torch_sparse_coo_tensor: Any = classmethod(conversions.from_torch_sparse_coo_tensor)
    from_torch_sparse_csr_tensor: Any = classmethod(conversions.from_torch_sparse_csr_tensor)
    from_scipy: Any = classmethod(conversions.from_scipy)
    eye: Any = classmethod(conversions.eye)
    to_dense = conversions.to_dense
    to_torch_sparse_coo_tensor = conversions.to_torch_sparse_coo_tensor
    to_torch_sparse_csr_tensor = conversions.to_torch_sparse_csr_tensor
    to_torch_sparse_csc_tensor = conversions.to_torch_sparse_csc_tensor
    to_scipy = conversions.to_scipy
    __repr__ = conversions.to_text

    narrow = selection.narrow
    select = selection.select
    index_select = selection.index_select
    index_select_nnz = selection.index_select_nnz
    masked_select = selection.masked_select
    masked_select_nnz = selection.masked_select_nnz
    permute = selection.permute
    __narrow_diag__ = selection.narrow_block
    __getitem__ = selection.subscript

    t = structure.t
    is_symmetric = structure.is_symmetric
    to_symmetric = structure.to_symmetric
    remove_diag = structure.remove_diag
    set_diag = structure.set_diag
    fill_diag = structure.fill_diag
    get_diag = structure.get_diag
    __eq__ = structure.is_equal

    add = __add__ = __radd__ = arithmetic.add
    mul = __mul__ = __rmul__ = arithmetic.mul
    add_ = __iadd__ = arithmetic.add_
    mul_ = __imul__ = arithmetic.mul_
    add_nnz = arithmetic.add_nnz
    add_nnz_ = arithmetic.add_nnz_
    mul_nnz = arithmetic.mul_nnz
    mul_nnz_ = arithmetic.mul_nnz_

    matmul = __matmul__ = matmul
    spmm = spmm
    spspmm = spspmm

    sum = statistics.sum
    mean = statistics.mean
    min = statistics.min
    max = statistics.max

    sample = samplers.sample
    sample_adj = samplers.sample_adj
    saint_subgraph = samplers.saint_subgraph
    random_walk = samplers.random_walk
    partition = orderings.partition
    reverse_cuthill_mckee = orderings.reverse_cuthill_mckee
