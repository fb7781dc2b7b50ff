"""`edge_softmax`: scores normalised over each target's edges."""

import math

import torch
from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Input, call
from edgefuse.ir.program import Program
from edgefuse.ops.arguments import check_floats, check_rows, public_op
from edgefuse.runtime.autograd import execute
from edgefuse.runtime.traced import recipe


@recipe
def softmax_step(step: str, end_name: str) -> Program:
    scores, end = Input("scores", Domain.EDGE), Domain(end_name)
    weight = call("exp", scores - Input("peak", end))
    if step == "weights":
        return Program("softmax", weight / Input("mass", end), Domain.EDGE)
    return (
        Program("softmax peak", scores, end, "max")
        if step == "peak"
        else Program("softmax mass", weight, end)
    )


def normalise(topology: Topology, scores: Tensor, end: Domain = Domain.TARGET) -> Tensor:
    """The softmax of [edges, ...] over the edges that share that end."""
    peak, mass, weights = [softmax_step(step, end.value) for step in ("peak", "mass", "weights")]
    exact = torch.promote_types(scores.dtype, torch.float32)
    flat = scores.reshape(len(scores), math.prod(scores.shape[1:]))
    tensors = {"scores": flat.clone() if flat.requires_grad else flat}  # which the caller may then overwrite
    tensors["peak"] = execute(peak, topology, {"scores": flat.detach()}, exact)
    tensors["mass"] = execute(mass, topology, tensors, exact, snapshot=False)
    return execute(weights, topology, tensors, scores.dtype, snapshot=False).view(scores.shape)


@public_op
def edge_softmax(graph: Graph, scores: Tensor) -> Tensor:
    """out[e] = exp(scores[e]) / the sum of exp(scores) over the edges into e's target.

    `scores` is [edges] or [edges, heads, ...], in the order that the graph was given, and so is the result.
    It equals PyG's `softmax(scores, target)`. A target whose scores are all -inf yields NaN.
    """
    topology = topology_of(graph)
    check_floats(scores, "scores")
    check_rows(scores, "scores", topology.num_edges, "edges")
    return normalise(topology, scores)
