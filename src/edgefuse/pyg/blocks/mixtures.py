"""For NNConv and GMMConv, in which each edge has its own matrix: a *mixture* of a few that all edges share.

A node's sum of `coefficient[k] * x_j @ matrix[k]` over its edges and all k is one weighted sum for each k, and one
product on the nodes. The sums run as the heads of one kernel, so no edge's matrix is ever made.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.ir.break_even import moving_mixture_pays
from edgefuse.ops.aggregate import Adjacency, aggregate, aggregation
from edgefuse.pyg.blocks.adjacency import adjacency_of
from edgefuse.pyg.blocks.edges import Edges, check_edge_index, for_layer
from edgefuse.pyg.blocks.projections import applied, linear
from edgefuse.pyg.preconditions import (
    Unsupported,
    bipartite_features,
    check_tensor,
    is_autocast,
    only_reduction,
)
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.torch_state import holds_plain_values


class Operands(NamedTuple):
    sources: Tensor
    targets: Tensor | None
    edges: Edges
    adjacency: Adjacency


def checked_operands(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any, size: Any, moved_matrices: int = 0
) -> Operands:
    """`moved_matrices` counts those of the mixture, if stock applies them on the edges."""
    sources, targets, info = bipartite_features(layer, x)
    check_edge_index(edge_index)
    check_tensor(edge_attr, "edge_attr")
    executor = executor_for(sources, edge_index)
    if not (executor.sees_values and executor.holds_all_rows) or executor.records_ops:
        raise Unsupported("its fast path is not compiled, frozen or sharded")
    if sources.dim() != 2 or sources.dtype not in (torch.float32, torch.float64) or is_autocast(sources):
        raise Unsupported("x is a batch, or in half precision")
    if layer.decomposed_layers > 1:
        raise Unsupported("it works chunk by chunk")
    only_reduction(layer, ("sum", "mean"))
    edges = for_layer(layer, edge_index, None, info, size, weighted=False)
    has_rows = edge_attr.shape[:1] == edges.matrix.rows.shape and edge_attr.numel()
    if not (has_rows and edge_attr.device == sources.device):
        raise Unsupported("edge_attr is empty, is on another device, or does not have a row for each edge")
    targets_count = edges.matrix.shape[0] or 0
    if moved_matrices and not moving_mixture_pays(
        len(edge_attr), targets_count, moved_matrices, layer.out_channels
    ):
        raise Unsupported("it has so few edges a node that their matrices cost less than the nodes' sums")
    return Operands(sources, targets, edges, adjacency_of(edges, sources.dtype))


def is_like(tensor: Any, x: Tensor, *shape: int) -> bool:
    """Whether it is a plain tensor of this shape, with the type and device of `x`."""
    return holds_plain_values(tensor) and (tensor.shape, tensor.dtype, tensor.device) == (
        shape,
        x.dtype,
        x.device,
    )


def _weighted_sums(adjacency: Adjacency, rows: Tensor, coefficients: Tensor) -> Tensor:
    """[targets, k, width], from [sources, k, width] and [edges, k]. Backward reads both as they are then."""
    tensors = {"x": rows, "weight": coefficients}
    graph = aggregation("sum", True, False, None)
    return executor_for(rows).run(graph, adjacency.topology, tensors, rows.dtype, snapshot=False)


def sum_then_project(
    operands: Operands, coefficients: Tensor, matrices: Tensor, common: Tensor | None = None
) -> Tensor:
    """`matrices` is [k, in, out], and each edge also gets all of `common`. They and x must be finite."""
    x = operands.sources.clone()  # as stock's gather does, so that the program may change it
    count, _, outputs = matrices.shape
    inputs = [_weighted_sums(operands.adjacency, x[:, None].expand(-1, count, -1), coefficients).flatten(1)]
    weights = [matrices.clone(memory_format=torch.contiguous_format).view(-1, outputs).t()]
    if common is not None:
        inputs.append(aggregate(operands.adjacency, x, "sum"))
        weights.append(common.clone().t())
    return _averaged(operands, executor_for(x).project(inputs, [(weights, None)])[0])


def project_then_sum(operands: Operands, coefficients: Tensor, side_by_side: Tensor) -> Tensor:
    """`side_by_side` is [in, k * out]."""
    projected = linear(operands.sources, side_by_side.t()).unflatten(1, (coefficients.shape[1], -1))
    return _averaged(operands, _weighted_sums(operands.adjacency, projected, coefficients).sum(1))


def _averaged(operands: Operands, sums: Tensor) -> Tensor:
    if operands.edges.reductions == ["sum"]:
        return sums
    counts = executor_for(sums).degree_values(
        operands.adjacency.topology, "divisors", sums.dtype, sums.device
    )
    return sums / counts[:, None]


def with_root(out: Tensor, root: Any, targets: Tensor | None, bias: Tensor | None) -> Tensor:
    if root is not None and targets is not None:
        out = out + applied(root, targets)
    return out if bias is None else out + bias
