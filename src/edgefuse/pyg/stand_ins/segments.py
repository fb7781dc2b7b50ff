"""PyG's `segment` and `scatter_argmax`, in the cases that it leaves to torch_scatter. All others run as they do today.

`installation.py` swaps them in. TorchScript compiles them too, so they call the originals by global names.
"""

from collections.abc import Callable

import torch_geometric.typing
import torch_geometric.utils
from torch import Tensor

from edgefuse.core import internals
from edgefuse.extensions.scatter import scatter_max, segment_csr

if not internals.SEGMENTS.obstacle:
    _stock_segment = torch_geometric.utils._segment._torch_segment
    _stock_argmax = torch_geometric.utils._scatter.scatter_argmax


def torch_segment(src: Tensor, ptr: Tensor, reduce: str = "sum") -> Tensor:
    if ptr.dim() > 1:
        return segment_csr(src, ptr, None, reduce)
    return _stock_segment(src, ptr, reduce)


def scatter_argmax(src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None) -> Tensor:
    if src.dim() > 1:
        return scatter_max(src, index, dim, None, dim_size)[1]
    return _stock_argmax(src, index, dim, dim_size)


def swaps() -> dict[Callable[..., Tensor], Callable[..., Tensor]]:
    """Maps each of PyG's functions to its replacement."""
    if internals.SEGMENTS.obstacle or torch_geometric.typing.WITH_TORCH_SCATTER:
        return {}
    return {_stock_segment: torch_segment, _stock_argmax: scatter_argmax}
