"""`propagate`: a message written in ordinary torch, fused with its reduction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.frontend.lazy.entry import can_gather, consider_stages, gather, reduce_messages, to_plain
from edgefuse.frontend.lazy.tensor import is_pending
from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import Reduce
from edgefuse.ops.arguments import check_floats, check_one_device, check_rows, checked_reduction, public_op
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for


@graph_builder
def _reduction(how: str) -> Expr:
    return Reduce(Input("messages", Domain.EDGE), how, name=f"{how} of stored messages")


@torch.compiler.disable  # lazy tensors are themselves a way of tracing
@public_op
def propagate(
    graph: Graph,
    message: Callable[[Tensor, Any, Any], Tensor],
    source: Tensor,
    target: Tensor | None = None,
    edge: Tensor | None = None,
    reduce: str = "sum",
) -> Tensor:
    """out[t] = reduce of message(source[s], target[t], edge[e]) over the edges e = (s, t).

    `message` is called once, as in PyG, with [edges, ...] tensors (None for one not given), and returns
    [edges, ...]. The gathered ones are lazy: elementwise ops, sums over features, views and Linear layers on them
    become one kernel, and any other op materialises them, which `report()` names. The sum in plain torch is
    `zeros(targets, ...).index_add(0, t, message(source[s], target[t], edge))`.

    `reduce` is "sum", "mean", "max" or "min", with the same rules as in `spmm`. A target with no edges yields 0.
    """
    topology = topology_of(graph)
    reduce = checked_reduction(reduce)
    if not callable(message):
        raise TypeError(
            f"message must be a function of (x_source, x_target, edge), but is {type(message).__name__}"
        )
    check_rows(source, "source", topology.num_sources, "source nodes")
    if target is not None:
        check_rows(target, "target", topology.num_targets, "target nodes")
    if edge is not None:
        check_rows(edge, "edge", topology.num_edges, "edges")
    check_one_device(source=source, target=target, edge=edge)

    needed = {Domain.SOURCE: topology.num_sources, Domain.TARGET: topology.num_targets}
    edges = EdgeSet(topology, source.device, needed)

    def rows(x: Tensor | None, end: Domain) -> Any:
        if x is None:
            return None
        if not can_gather(x, topology.num_edges):
            return x[edges.index(end)]
        consider_stages(edges, x)
        return gather(edges, x, end)

    how = "sum" if reduce == "mean" else reduce
    messages = message(rows(source, Domain.SOURCE), rows(target, Domain.TARGET), edge)
    check_floats(messages, "the result of message")
    check_rows(messages, "the result of message", topology.num_edges, "edges")
    if is_pending(messages) and messages.numel():
        out = reduce_messages(edges, messages, Domain.TARGET, topology.num_targets, how)
    else:
        out = _reduce_stored(topology, to_plain(messages), how)
    if reduce != "mean":
        return out if how == "sum" else out.clone()  # backward reads the original
    counts = topology.values(
        "divisors", "float64" if out.dtype == torch.float64 else "float32", out.device
    ).to(out.device)
    return (out / counts.view(-1, *[1] * (out.dim() - 1))).to(out.dtype)


def _reduce_stored(topology: Topology, messages: Tensor, how: str) -> Tensor:
    flat = messages.unsqueeze(1).flatten(1)
    out = executor_for(topology).run(_reduction(how), topology, {"messages": flat}, messages.dtype)
    return out.view(topology.num_targets, *messages.shape[1:])
