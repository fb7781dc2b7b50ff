"""`edge_softmax`: scores normalised over each target's edges."""

import math

import torch
from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.elementwise import exp
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import Gather, Reduce
from edgefuse.ops.arguments import check_floats, check_rows, public_op, reads_only
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for

_SCORES = Input("scores", Domain.EDGE)


@graph_builder
def _peak(end: str) -> Expr:
    return Reduce(_SCORES, "max", Domain(end), name="softmax peak")


@graph_builder
def _weights(end: str) -> Expr:
    weight = exp(_SCORES - Input("peak", Domain(end)))
    return Gather(weight / Reduce(weight, "sum", Domain(end), name="softmax mass"), "softmax")


def normalise(topology: Topology, scores: Tensor, end: Domain = Domain.TARGET) -> Tensor:
    """The softmax of [edges, ...] over the edges that share that end."""
    executor = executor_for(topology)
    exact = torch.promote_types(scores.dtype, torch.float32)
    flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
    tensors = {"scores": flat.clone() if flat.requires_grad else flat}  # which the caller may then overwrite
    tensors["peak"] = executor.run(_peak(end.value), topology, {"scores": flat.detach()}, exact)
    return executor.run(_weights(end.value), topology, tensors, scores.dtype, snapshot=False).view(
        scores.shape
    )


@public_op
@reads_only
def edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    """out[e] = exp(scores[e]) / the sum of exp(scores) over the edges into e's target.

    `scores` is [edges] or [edges, heads, ...], in the order that the graph was given, and so is the result.
    It equals PyG's `softmax(scores, target)`. A target whose scores are all -inf yields NaN.
    """
    topology = topology_of(graph)
    check_floats(scores, "scores")
    check_rows(scores, "scores", topology.num_edges, "edges")
    return normalise(topology, scores)
