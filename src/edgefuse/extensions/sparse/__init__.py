"""edgefuse's stand-in for torch-sparse 0.6.18. A patched program imports it as `torch_sparse`."""

from edgefuse.extensions.sparse.arithmetic import add, add_, add_nnz, add_nnz_, mul, mul_, mul_nnz, mul_nnz_
from edgefuse.extensions.sparse.matmul import matmul
from edgefuse.extensions.sparse.orderings import partition, reverse_cuthill_mckee
from edgefuse.extensions.sparse.pairs import (
    coalesce,
    eye,
    from_scipy,
    from_torch_sparse,
    spadd,
    spmm,
    spspmm,
    to_scipy,
    to_torch_sparse,
    transpose,
)
from edgefuse.extensions.sparse.samplers import random_walk, saint_subgraph, sample, sample_adj
from edgefuse.extensions.sparse.selection import (
    index_select,
    index_select_nnz,
    masked_select,
    masked_select_nnz,
    narrow,
    permute,
    select,
)
from edgefuse.extensions.sparse.selection import narrow_block as __narrow_diag__
from edgefuse.extensions.sparse.statistics import max, mean, min, reduction, sum
from edgefuse.extensions.sparse.storage import SparseStorage
from edgefuse.extensions.sparse.structure import cat, fill_diag, get_diag, remove_diag, set_diag, t
from edgefuse.extensions.sparse.tensor import SparseTensor

__version__ = "0.6.18"
