"""`attention`, and the softmax-weighted sum behind it and PyG's attention layers."""

import functools
import math

import torch
from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input, leaky_relu
from edgefuse.ir.program import Program
from edgefuse.ops.arguments import check_floats, check_one_device, check_rows, promoted, public_op
from edgefuse.runtime.autograd import execute
from edgefuse.runtime.traced import recipe

_VALUE, _KEY, _QUERY = (
    Input("value", Domain.SOURCE),
    Input("key", Domain.SOURCE),
    Input("query", Domain.TARGET),
)
_BIAS, _FACTOR = (Input(name, Domain.EDGE, wide=False) for name in ("bias", "factor"))
_SCALE, _SLOPE = (Input(name, Domain.SHARED, wide=False) for name in ("scale", "slope"))
_ON_EDGE = Input("edge", Domain.EDGE)


def _score(names: tuple[str, ...]) -> Expr:
    """Each kind of attention is known by its tensors."""
    if "vector" in names:
        mixed = _QUERY + _VALUE + _ON_EDGE if "edge" in names else _QUERY + _VALUE
        return FeatureSum(leaky_relu(mixed, _SLOPE) * Input("vector", Domain.SHARED))
    terms: list[Expr] = [Input(f"of {end.value}", end, False) for end in Domain if f"of {end.value}" in names]
    if "key" in names:
        terms.append(FeatureSum(_QUERY * (_KEY + _ON_EDGE if "edge" in names else _KEY)) * _SCALE)
    total = functools.reduce(Expr.__add__, [*terms, _BIAS] if "bias" in names else terms)
    return leaky_relu(total, _SLOPE) if "slope" in names else total


@recipe
def attending(stage: str, names: tuple[str, ...]) -> Program:
    """The "whole" of it, or its "scores", or the "sum" by given weights. A "factor" scales each message."""
    if stage == "scores":
        return Program("attention scores", _score(names), Domain.EDGE)
    message = _VALUE + _ON_EDGE if "edge" in names and "key" in names else _VALUE
    message = message * _FACTOR if "factor" in names else message
    if stage == "sum":
        return Program("attention-weighted sum", message)
    return Program("attention", message, score=_score(names))


def run_stage(
    stage: str, topology: Topology, tensors: dict[str, Tensor], dtype: torch.dtype, snapshot: bool = True
) -> Tensor:
    return execute(attending(stage, tuple(tensors.keys())), topology, tensors, dtype, snapshot=snapshot)


def for_each_head(number: float, like: Tensor) -> Tensor:
    """A shared scalar for tensors shaped as `like`. As a constant, each value would compile its own kernel."""
    exact = torch.promote_types(like.dtype, torch.float32)
    return torch.full(like.shape[1:-1], number, dtype=exact, device=like.device)


def _attend(topology: Topology, tensors: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    if tensors["value"].shape[-1] != tensors["key"].shape[-1]:  # a program has one width, so keep the scores
        scores = run_stage("scores", topology, tensors, torch.promote_types(dtype, torch.float32))
        tensors = {"value": tensors["value"], "bias": scores}
    return run_stage("whole", topology, tensors, dtype)


@public_op
def attention(
    graph: Graph,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float | None = None,
) -> Tensor:
    """out[t] = sum of softmax(scale * query[t] . key[s] + bias[e]) * value[s] over the edges e = (s, t).

    `query` is [targets, heads, width], and `key` and `value` are [sources, heads, width]; the heads may be left
    out, and `value` may have its own width. `bias` is [edges] or [edges, heads], in the order that the graph
    was given. `scale` is 1 / sqrt(width) by default. This is torch's `scaled_dot_product_attention` with the
    graph as its mask, but with no tensor of scores: backward computes them again.

    A target with no edges yields 0, and one whose scores are all -inf yields NaN.
    """
    topology = topology_of(graph)
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        check_floats(tensor, name)
        end = "target" if name == "query" else "source"
        check_rows(tensor, name, getattr(topology, f"num_{end}s"), f"{end} nodes")
    if query.dim() not in (2, 3) or query.shape[1:] != key.shape[1:] or key.shape[:-1] != value.shape[:-1]:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(
            f"got {shapes}; each must be [nodes, heads, width] with equal heads, and the first two equally wide"
        )
    if bias is not None:
        check_floats(bias, "bias")
        shape = (topology.num_edges, *query.shape[1:-1])
        if bias.shape not in (shape, shape[:1], (shape[0], 1)):
            raise ValueError(
                f"bias has shape {list(bias.shape)}, but needs {list(shape)} or one value an edge"
            )
        tensors["bias"] = (
            bias if bias.shape == shape else bias.reshape(shape[0], *[1] * (len(shape) - 1)).expand(shape)
        )
    check_one_device(**tensors)
    tensors["scale"] = for_each_head(
        1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale), query
    )
    return _attend(topology, tensors, promoted(query, key, value))
