"""`attention`, and the softmax-weighted sum behind it and PyG's attention layers."""

import functools
import math

import torch
from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input, if_less
from edgefuse.ir.primitives import Gather, Reduce
from edgefuse.ops.arguments import check_floats, check_one_device, check_rows, promoted, public_op, reads_only
from edgefuse.runtime.builders import graph_builder
from edgefuse.runtime.executors import executor_for

_VALUE = Input("value", Domain.SOURCE)
_KEY = Input("key", Domain.SOURCE)
_QUERY = Input("query", Domain.TARGET)
_ON_EDGE = Input("edge", Domain.EDGE)
_BIAS = Input("bias", Domain.EDGE, wide=False)
_FACTOR = Input("factor", Domain.EDGE, wide=False)
_SCALE = Input("scale", Domain.SHARED, wide=False)
_SLOPE = Input("slope", Domain.SHARED, wide=False)


def _leaky_relu(x: Expr) -> Expr:
    """As a product, so that forward and backward share the factor."""
    return x * if_less(0, x, 1, _SLOPE)


def _score(names: tuple[str, ...]) -> Expr:
    """Each kind of attention is known by the names of its tensors."""
    if "vector" in names:
        mixed = _QUERY + _VALUE + _ON_EDGE if "edge" in names else _QUERY + _VALUE
        return FeatureSum(_leaky_relu(mixed) * Input("vector", Domain.SHARED))
    terms: list[Expr] = [Input(f"of {end.value}", end, False) for end in Domain if f"of {end.value}" in names]
    if "key" in names:
        terms.append(FeatureSum(_QUERY * (_KEY + _ON_EDGE if "edge" in names else _KEY)) * _SCALE)
    total = functools.reduce(Expr.__add__, [*terms, _BIAS] if "bias" in names else terms)
    return _leaky_relu(total) if "slope" in names else total


@graph_builder
def _attention(part: str, names: tuple[str, ...]) -> Expr:
    if part == "scores":
        return Gather(_score(names), "attention scores")
    message = _VALUE + _ON_EDGE if "edge" in names and "key" in names else _VALUE
    message = message * _FACTOR if "factor" in names else message
    if part == "sum":
        return Reduce(message, name="attention-weighted sum")
    return Reduce(message, score=_score(names), name="attention")


def attend(
    part: str, topology: Topology, tensors: dict[str, Tensor], dtype: torch.dtype, snapshot: bool = True
) -> Tensor:
    """The "whole" of it, or its "scores", or the "sum" by given weights. A "factor" scales each message."""
    graph = _attention(part, tuple(tensors.keys()))
    return executor_for(topology).run(graph, topology, tensors, dtype, snapshot=snapshot)


def for_each_head(number: float, like: Tensor) -> Tensor:
    """A shared scalar for tensors shaped as `like`. As a constant, each value would compile its own kernel."""
    exact = torch.promote_types(like.dtype, torch.float32)
    return torch.full(like.shape[1:-1], number, dtype=exact, device=like.device)


@public_op
@reads_only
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
    graph as its mask, but backward computes the scores again. They are stored only if `value` has its own width.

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
    return attend("whole", topology, tensors, promoted(query, key, value))
