"""Which calls are too small to gain. This runs at every call, so it reads little but two shapes."""

from typing import Any

import torch
from torch import Tensor, strided
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, GINConv, GraphConv, SAGEConv, TransformerConv

from edgefuse.core import settings
from edgefuse.ops.tracing import is_freezing, is_sharded

# Stock takes about `edges * (width + more)` steps. Below `fewest`, that beats preparing a graph that is new.
# kind: (more, fewest)
_BREAK_EVEN = {
    GCNConv: (96, 600_000),
    **dict.fromkeys((SAGEConv, GINConv, GraphConv), (8, 1_500_000)),
    **dict.fromkeys((GATConv, GATv2Conv, TransformerConv), (64, 1_000_000)),
}
_LAZY = (32, 2_500_000)
_FEWEST_ON_GPU = 16_000_000  # below it, stock's kernels should take less time than our Python and its wait


def is_tiny(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    edges: Any = args[1] if len(args) > 1 else None
    if not _is_edge_index(edges):
        edges = next(filter(_is_edge_index, (kwargs.get("edge_index"), *args)), None)
        if edges is None:
            return False
    if is_sharded(edges):
        return False
    x = args[0] if args else kwargs.get("x")
    x = x[0] if type(x) is tuple and x else x
    shape = x.shape if type(x) is Tensor and not x.is_nested else ()
    width = shape[1] if len(shape) == 2 else x.numel() // (shape[-2] or 1) if len(shape) > 2 else 0  # type: ignore[union-attr]
    state = layer.__dict__
    outputs, heads = state.get("out_channels"), state.get("heads", 1)
    if type(outputs) is int and type(heads) is int:
        width = max(width, outputs * heads)
    more, fewest = _BREAK_EVEN.get(type(layer), _LAZY)
    fewest = fewest if edges.is_cpu else _FEWEST_ON_GPU
    small = edges.shape[1] * (width + more) < fewest
    if torch.compiler.is_compiling():
        small = guard_or_false(small)  # the size may depend on data
    return (
        type(small) is bool and small and settings.backend() == "auto" and not is_freezing()
    )  # a tracer's sizes are not numbers


def _is_edge_index(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is strided
        and not value.dtype.is_floating_point
        and value.dim() == 2
        and value.shape[0] == 2
    )
