"""GCN2Conv: a normalised sum that is mixed with the first layer's features in its kernel's epilogue."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GCN2Conv

from edgefuse.ir.break_even import NORMALISED_SUM
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ops.aggregate import reduce_neighbours
from edgefuse.pyg.blocks.normalisation import gcn_adjacency
from edgefuse.pyg.preconditions import Unsupported, check_features, info_of, is_autocast, only_reduction
from edgefuse.pyg.registry import Outcome, fast_path
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.matmul import project_with_residual

_MIN_FACTORED_ALPHA = 1 / 64


@graph_builder
def _mixed(reduce: str, weighted: bool, scaled: bool, adds_initial: bool, scales_initial: bool) -> Expr:
    """The neighbours' sum and x_0, each times its share."""
    neighbours = reduce_neighbours(Input("x", Domain.SOURCE), reduce, weighted, scaled)
    mixed = neighbours * Input("1 - alpha", Domain.SHARED, wide=False)
    initial: Expr = Input("x_0", Domain.TARGET)
    if scales_initial:
        initial *= Input("alpha", Domain.SHARED, wide=False)
    return mixed + initial if adds_initial else mixed


@fast_path(GCN2Conv, NORMALISED_SUM)
def gcn2(layer: Any, x: Any, x_0: Any, edge_index: Any, edge_weight: Any = None) -> Outcome:
    check_features(x, layer.node_dim)
    check_features(x_0)
    if x.dim() != 2 or x_0.shape[1:] != x.shape[1:] or len(x_0) < len(x) or x_0.dtype != x.dtype:
        raise Unsupported("x and x_0 are not matrices of one width and type")
    if not isinstance(layer.alpha, int | float):
        raise Unsupported("its alpha is not a number")
    reduce = only_reduction(layer, ("sum", "mean"))
    adjacency = gcn_adjacency(layer, info_of(x, x), edge_index, edge_weight)
    if adjacency.topology.num_targets != len(x):
        raise Unsupported("its graph is bipartite")

    x_0 = x_0 if len(x_0) == len(x) else x_0[: len(x)]
    dtype = adjacency.result_dtype(x.dtype)
    tensors = {"x": x, "x_0": x_0, **adjacency.tensors(reduce, dtype, x.device)}
    shares_weights = layer.weight2 is None
    is_exact = dtype.itemsize >= 4 and not is_autocast(x)
    # With alpha moved from the mix into the product, x_0's gradient is that of the mix and takes no pass of its own.
    is_factored = shares_weights and is_exact and _MIN_FACTORED_ALPHA <= layer.alpha <= 1
    factor = layer.alpha if is_factored else 1.0
    for name, number in (("alpha", layer.alpha), ("1 - alpha", (1 - layer.alpha) / factor)):
        tensors[name] = torch.full(
            (), number, dtype=torch.promote_types(dtype, torch.float32), device=x.device
        )
    graph = _mixed(reduce, *adjacency.form(), shares_weights, not is_factored)
    mixed = executor_for(adjacency.topology).run(graph, adjacency.topology, tensors, dtype)
    out = _with_identity(mixed, layer.weight1, layer.beta, factor)
    if not shares_weights:
        out = out + _with_identity(layer.alpha * x_0, layer.weight2, layer.beta, 1.0)
    return Outcome(out, f"aggregates and mixes with x_0 at width {x.shape[-1]}")


def _with_identity(x: Tensor, weight: Tensor, beta: float, factor: float) -> Tensor:
    """factor * ((1 - beta) * x + beta * x @ weight)"""
    kept = factor * (1.0 - beta)
    executor = executor_for(x)
    # With a beta of 0, `addmm` skips the product and any NaN in it.
    if isinstance(beta, float) and beta and executor.holds_all_rows and not executor.records_ops:
        out = project_with_residual(x, weight.t() * (factor * beta), kept)
        if out is not None:
            return out
    return torch.addmm(x, x, weight, beta=kept, alpha=factor * beta)
