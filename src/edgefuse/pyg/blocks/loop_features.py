"""The features of an attention layer's edges once it has replaced their self loops, without stock's scatter.

In full-batch training they are the same at every step and in every layer, so the graph keeps them.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.core import settings
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import Owned, fingerprint
from edgefuse.graph.indices import as_array
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ops.aggregate import reduce_neighbours
from edgefuse.pyg.preconditions import is_plain_linear
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.pooled import may_write_in_place


@graph_builder
def _mean_of_edges() -> Expr:
    return reduce_neighbours(Input("edge_attr", Domain.EDGE), "mean")


def with_loop_features(
    layer: Any, topology: Topology, loops: int, edge_index: Tensor, edge_attr: Tensor
) -> Tensor | None:
    """`edge_attr` after `remove_self_loops` and `add_self_loops`, as a matrix; None to leave it to those.

    `topology` already has the loops.
    """
    executor = executor_for(edge_index, edge_attr)
    is_eager = executor.holds_all_rows and not executor.records_ops and may_write_in_place()
    # Stock takes the mean at `edge_index[1]` whatever the flow, and refuses a target that gets no loop.
    is_mean_at_targets = isinstance(layer.fill_value, str) and layer.fill_value == "mean"
    is_mean_at_targets &= layer.flow == "source_to_target" and loops == topology.num_targets
    if not (is_eager and is_mean_at_targets and edge_attr.is_cpu and edge_index.is_cpu and edge_attr.numel()):
        return None
    edge_attr = edge_attr.reshape(len(edge_attr), -1)
    if not _may_keep(layer, topology, edge_attr):
        return _joined(topology, edge_index, edge_attr)
    key = ("loop features", fingerprint(edge_attr.view(-1)))
    return topology.memo.recent(
        key, lambda: Owned(as_array(_joined(topology, edge_index, edge_attr)))
    ).tensor()


def _may_keep(layer: Any, topology: Topology, edge_attr: Tensor) -> bool:
    is_constant = not edge_attr.requires_grad and edge_attr.dtype in (torch.float32, torch.float64)
    fits = max(graphs.nbytes, topology.nbytes) + edge_attr.nbytes <= settings.cache_bytes()
    # Any other module than a plain Linear could change what it is given.
    return is_constant and edge_attr.is_contiguous() and is_plain_linear(layer.lin_edge) and fits


def _joined(topology: Topology, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
    others = topology.num_edges - topology.num_targets
    if others < len(edge_attr):
        edge_attr = edge_attr.index_select(0, (edge_index[0] != edge_index[1]).nonzero().squeeze(1))
    joined = memory.empty((topology.num_edges, edge_attr.shape[1]), edge_attr.dtype)
    joined[:others] = edge_attr
    joined[others:] = 0  # so that a loop adds nothing to its own mean
    executor = executor_for(topology)
    degrees = executor.degree_values(topology, "divisors", joined.dtype, joined.device)
    tensors = {"edge_attr": joined, "count": (degrees - 1).clamp_min(1)}
    joined[others:] = executor.run(_mean_of_edges(), topology, tensors, joined.dtype)
    return joined
