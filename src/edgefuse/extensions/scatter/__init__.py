"""The stand-in for torch_scatter: reductions over the groups that an index or row pointers describe.

`scatters`, `segments` and `composite` hold the public functions. They call `dispatch`, which picks the CPU's kernels
(`native`), lazy edge tensors (`fused`), ops for torch.compile (`traced`) or plain torch (`plain`).
"""

from edgefuse.extensions.scatter import traced  # which registers its ops
from edgefuse.extensions.scatter.arguments import broadcast  # which torch_scatter.utils has
from edgefuse.extensions.scatter.composite import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from edgefuse.extensions.scatter.scatters import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)
from edgefuse.extensions.scatter.segments import (
    gather_coo,
    gather_csr,
    segment_add_coo,
    segment_add_csr,
    segment_coo,
    segment_csr,
    segment_max_coo,
    segment_max_csr,
    segment_mean_coo,
    segment_mean_csr,
    segment_min_coo,
    segment_min_csr,
    segment_sum_coo,
    segment_sum_csr,
)

__version__ = "2.1.2"  # the release whose results these are
