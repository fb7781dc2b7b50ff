"""Whole ops on synthetic data: the probe's attention family, and the cases from which the profiler predicts."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.graph import Graph
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated
from edgefuse.ops import attention as ours
from edgefuse.ops.dropout import dropout
from edgefuse.ops.spmm import spmm
from edgefuse.runtime.matmul import project

HEADS = 4
_MAX_PROXY_EDGES = 1 << 21
_MAX_PROXY_FEATURES = 1 << 25
_TOKENS = (256, 1024)
_NODES = 8192
_DEGREE = 32
_HEAD_WIDTHS = (16, 64)


def power_near(number: float, base: int = 2) -> int:
    return base ** round(math.log(max(number, 1), base))


def proxy_graph(nodes: int, edges: int, width: int) -> tuple[int, int]:
    """The nodes and degree of a graph that is quick to measure, and costs about as much for each edge."""
    nodes = min(power_near(nodes), 1 << (_MAX_PROXY_FEATURES // max(width, 32)).bit_length() - 1)
    return nodes, max(1, min(power_near(edges / nodes), max(_MAX_PROXY_EDGES // nodes, 8), nodes))


def attention_cases(bench: Bench, widths: Sequence[int]) -> Iterator[Case]:
    for width in widths or _HEAD_WIDTHS:
        for backward in (False, True):
            yield from (_dense_attention(bench, tokens, width, backward) for tokens in _TOKENS)
            yield graph_attention(bench, _NODES, _DEGREE, HEADS, width, backward)


def _pass(call: Callable[..., Tensor], inputs: Sequence[Tensor], backward: bool) -> list[Run]:
    if not backward:
        return [repeated(lambda: call(*inputs))]
    leaves = [x.requires_grad_() for x in inputs]
    gradient = torch.ones_like(call(*leaves))
    return [repeated(lambda: torch.autograd.grad(call(*leaves), leaves, gradient))]


def _attention_flops(pairs: int, heads: int, width: int, backward: bool) -> int:
    """Two products forward, and five more backward."""
    return 2 * pairs * heads * width * (7 if backward else 2)


def _dense_attention(bench: Bench, tokens: int, width: int, backward: bool) -> Case:
    def prepare() -> list[Run]:
        inputs = [bench.random(1, HEADS, tokens, width) for _ in range(3)]
        return _pass(torch.nn.functional.scaled_dot_product_attention, inputs, backward)

    name = "dense+backward" if backward else "dense"
    key = bench.key("attention", name, dtype="float32", width=width, shape=f"{tokens} tokens, {HEADS} heads")
    return Case(key, "GFLOP/s", _attention_flops(tokens**2, HEADS, width, backward), prepare)


@functools.lru_cache(maxsize=2)
def random_graph(nodes: int, degree: int) -> Graph:
    sources = np.sort(np.random.default_rng(0).integers(0, nodes, (nodes, degree)), axis=1)
    return Graph(np.stack([sources.ravel(), np.repeat(np.arange(nodes), degree)]), nodes)


def graph_attention(bench: Bench, nodes: int, degree: int, heads: int, width: int, backward: bool) -> Case:
    def prepare() -> list[Run]:
        inputs = [bench.random(nodes, heads, width) for _ in range(3)]
        return _pass(functools.partial(ours.attention, random_graph(nodes, degree)), inputs, backward)

    name = "graph+backward" if backward else "graph"
    shape = f"{nodes} nodes of degree {degree}, {heads} heads"
    key = bench.key("attention", name, dtype="float32", width=width, shape=shape)
    return Case(key, "GFLOP/s", _attention_flops(nodes * degree, heads, width, backward), prepare)


def sparse_sum(
    bench: Bench, nodes: int, degree: int, width: int, dtype: str = "float32", threads: int | None = None
) -> Case:
    def prepare() -> list[Run]:
        x = bench.random(nodes, width, dtype=dtype)
        return _pass(functools.partial(spmm, random_graph(nodes, degree)), [x], False)

    shape = f"{nodes} nodes of degree {degree}"
    key = bench.key("gather", "spmm", threads, dtype=dtype, width=width, shape=shape)
    return Case(key, "Medges/s", nodes * degree, prepare)


def projection(bench: Bench, rows: int, depth: int, width: int, density: float = 1.0) -> Case:
    """The product that a fast path runs. It skips the input's zeros where that pays."""

    def prepare() -> list[Run]:
        x = bench.random(rows, depth)
        factors = [x * (x < density), bench.random(width, depth)]
        return _pass(lambda rows, weight: project([rows], [([weight], None)])[0], factors, False)

    shape = f"{rows}x{depth}x{width}, density {density:.1g}"
    key = bench.key("compute", "projection", dtype="float32", shape=shape)
    return Case(key, "GFLOP/s", 2 * rows * depth * width, prepare)


def dropout_case(bench: Bench, elements: int) -> Case:
    """Our dropout. It draws from torch's generator, whose state the probe restores."""

    def prepare() -> list[Run]:
        x = bench.random(elements)
        return [] if dropout(x, 0.5, False) is None else [repeated(lambda: dropout(x, 0.5, False))]

    key = bench.key("memory", "dropout", dtype="float32", bytes=8 * elements)
    return Case(key, "GB/s", key.bytes, prepare)
