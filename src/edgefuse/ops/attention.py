"""`attention`, and the softmax-weighted sum behind it and PyG's attention layers."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from edgefuse.graph.graph import Graph, topology_of
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Expr, FeatureSum, Place, Read
from edgefuse.ir.program import Program
from edgefuse.ops.arguments import check_floats, check_one_device, check_rows, promoted, public_op
from edgefuse.ops.autograd import execute

VALUE = Read("value", Place.SOURCE)
BIAS = Read("bias", Place.EDGE, wide=False)
FACTOR = Read("factor", Place.EDGE, wide=False)
QUERY, KEY, SCALE = Read("query", Place.TARGET), Read("key", Place.SOURCE), Read("scale", Place.SHARED, False)
DOT_PRODUCT = FeatureSum(QUERY * KEY) * SCALE


@functools.cache
def softmax_sum(message: Expr, score: Expr) -> Program:
    return Program("attention", message, score=score)


@functools.cache
def kept(score: Expr) -> Program:
    return Program("attention scores", score, Place.EDGE)


@functools.cache
def weighted_sum(message: Expr) -> Program:
    return Program("attention-weighted sum", message * FACTOR)


def for_each_head(number: float, like: Tensor) -> Tensor:
    """A shared scalar for tensors shaped as `like`. As a constant, each value would compile its own kernel."""
    exact = torch.promote_types(like.dtype, torch.float32)
    return torch.full(like.shape[1:-1], number, dtype=exact, device=like.device)


def attend(topology: Topology, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    score = DOT_PRODUCT + BIAS if "bias" in tensors else DOT_PRODUCT
    if tensors["value"].shape[-1] != tensors["key"].shape[-1]:  # a program has one width, so keep the scores
        scores = execute(kept(score), topology, tensors, torch.promote_types(dtype, torch.float32))
        tensors, score = {"value": tensors["value"], "bias": scores}, BIAS
    return execute(softmax_sum(VALUE, score), topology, tensors, dtype)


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
    return attend(topology, tensors, promoted(query, key, value))
