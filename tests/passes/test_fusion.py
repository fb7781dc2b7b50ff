"""Graphs that no layer builds yet: how they are cut into kernels, and that every executor gives torch's result."""

import pytest
import torch

import edgefuse
from edgefuse.graph.graph import Graph, topology_of
from edgefuse.ir.elementwise import call
from edgefuse.ir.expressions import Domain, FeatureSum, Input, Rows, walk
from edgefuse.ir.primitives import Argument, FeatureMax, Gather, MatMul, Reduce, Repeat
from edgefuse.passes.fusion import fuse
from edgefuse.runtime.builders import graph_builder, steps_for
from edgefuse.runtime.executors import executor_for
from tests.support import random_edges

N, E = 20, 90
EDGES = random_edges(N, N, E)
S, T = EDGES
GRAPH = Graph(EDGES, N)
X, OWN, KEY = Input("x", Domain.SOURCE), Input("own", Domain.TARGET), Input("key", Domain.SOURCE)
QUERY, WEIGHT, GAIN = (
    Input("query", Domain.TARGET),
    Input("weight", Domain.SHARED),
    Input("gain", Domain.SHARED),
)
SHAPES = {"x": (N, 6), "own": (N, 6), "key": (N, 9), "query": (N, 9), "weight": (6, 9), "gain": (6,)}


def summed(messages):
    return messages.new_zeros(N, *messages.shape[1:]).index_add(0, T, messages)


# The graph, the same in torch, and its steps without and with gradients.
CASES = {
    "an MLP on edges": (
        Reduce(call("gelu", MatMul((X - OWN,), WEIGHT)) * KEY),
        lambda x, own, weight, key: summed(torch.nn.functional.gelu((x[S] - own[T]) @ weight) * key[S]),
        ["EdgeKernel MatMul EdgeKernel"] * 2,
    ),
    "a projection before the gather": (
        Reduce(MatMul((X,), WEIGHT) * QUERY),
        lambda x, weight, query: summed((x @ weight)[S] * query[T]),
        ["MatMul EdgeKernel"] * 2,
    ),
    "a nonlinear epilogue": (
        call("tanh", Reduce(X) + OWN),
        lambda x, own: (summed(x[S]) + own).tanh(),
        ["EdgeKernel", "EdgeKernel RowKernel"],
    ),
    "a learned scale of the total": (
        Reduce(X) * GAIN,
        lambda x, gain: summed(x[S]) * gain,
        ["EdgeKernel", "EdgeKernel RowKernel"],
    ),
    "a linear epilogue": (Reduce(X) * 2 + GAIN, lambda x, gain: summed(x[S]) * 2 + gain, ["EdgeKernel"] * 2),
    "two widths": (
        Reduce(X * FeatureSum(KEY * QUERY)),
        lambda x, key, query: summed(x[S] * (key[S] * query[T]).sum(1, keepdim=True)),
        ["EdgeKernel EdgeKernel"] * 2,
    ),
    "a sum that is read on the edges": (
        Gather(X - Reduce(X)),
        lambda x: x[S] - summed(x[S])[T],
        ["EdgeKernel EdgeKernel"] * 2,
    ),
}


@graph_builder
def case(name):
    return CASES[name][0]


def tensors_of(name):
    names = [each.name for each in walk(CASES[name][0]) if isinstance(each, Input)]
    return {each: torch.randn(SHAPES[each], requires_grad=True) for each in names}


def run(name, tensors):
    topology = topology_of(GRAPH)
    return executor_for(topology).run(case(name), topology, tensors, torch.float32)


@pytest.mark.parametrize("name", CASES)
def test_the_cut(name):
    for has_gradients, expected in zip((False, True), CASES[name][2], strict=True):
        with torch.set_grad_enabled(has_gradients):
            assert (
                " ".join(type(step).__name__ for step in steps_for(case(name), tensors_of(name))) == expected
            )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_results_and_gradients(name, compiled):
    tensors = tensors_of(name)
    torch.compiler.reset()
    ours = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    results = [ours(name, tensors), CASES[name][1](**tensors)]
    gradients = [torch.autograd.grad(out.sin().sum(), list(tensors.values())) for out in results]
    torch.testing.assert_close([results[0], *gradients[0]], [results[1], *gradients[1]], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_plan(name):
    tensors = {each: tensor.detach() for each, tensor in tensors_of(name).items()}
    plan, x = edgefuse.freeze(lambda x: run(name, tensors | {"x": x}), tensors["x"]), torch.randn(N, 6)
    torch.testing.assert_close(plan(x), CASES[name][1](**tensors | {"x": x}), rtol=1e-4, atol=1e-4)


def test_equal_values_are_one_object_and_know_their_types():
    half, double = (
        Input("a", Domain.SOURCE, True, 8, "bfloat16"),
        Input("b", Domain.TARGET, True, 8, "float64"),
    )
    assert half * 2 + double is half * 2 + double
    assert half * 0.0 is not half * -0.0
    values = (half * 2, half + double, FeatureSum(half), Reduce(half, end=Domain.SOURCE))
    assert [(each.domain.value, each.width, each.dtype) for each in values] == [
        ("source", 8, "float32"),
        ("edge", 8, "float64"),
        ("source", 1, "float32"),
        ("source", 8, "float32"),
    ]


def test_a_plan_stores_what_two_kernels_use_and_cuts_long_chains():
    x = Argument(Rows(5), 8)
    shared = call("exp", x)
    steps = [type(each).__name__ for each in walk(fuse(shared - Repeat(FeatureMax(shared), 8)))]
    assert steps == ["Argument", "RowKernel", "FeatureMax", "RowKernel"]
    for _ in range(2000):  # deeper than Python recurses, and 2 ** 2000 values as a tree
        x = x * x
    assert max(each.program.message.tree_size for each in walk(fuse(x))[1:]) <= 120
