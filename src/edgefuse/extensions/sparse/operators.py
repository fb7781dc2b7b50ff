"""The functions that PyG and other programs reach as `torch.ops.torch_sparse.NAME`. The patch puts them there."""

from torch import Tensor

from edgefuse.extensions.sparse.indexing import ind2ptr, ptr2ind
from edgefuse.extensions.sparse.matmul import spmm, spmm_max, spmm_min
from edgefuse.extensions.sparse.samplers import ego_k_hop_sample_adj
from edgefuse.extensions.sparse.tensor import SparseTensor


def _matrix(rowptr: Tensor, col: Tensor, value: Tensor | None, dense: Tensor) -> SparseTensor:
    return SparseTensor(None, rowptr.long(), col.long(), value, (None, dense.shape[-2]), is_sorted=True)


# Between the values and the dense tensor, the sum and the mean take indices for their backward, which ours do not need.
OPERATORS = {
    "ind2ptr": ind2ptr,
    "ptr2ind": ptr2ind,
    "ego_k_hop_sample_adj": ego_k_hop_sample_adj,
    "spmm_sum": lambda _, ptr, col, value, *rest: spmm(_matrix(ptr, col, value, rest[-1]), rest[-1], "sum"),
    "spmm_mean": lambda _, ptr, col, value, *rest: spmm(_matrix(ptr, col, value, rest[-1]), rest[-1], "mean"),
    "spmm_min": lambda ptr, col, value, dense: spmm_min(_matrix(ptr, col, value, dense), dense),
    "spmm_max": lambda ptr, col, value, dense: spmm_max(_matrix(ptr, col, value, dense), dense),
}
