"""Programs beyond spmm: the IR, its derivatives and the generator are general."""

import pytest
import torch

from edgefuse import Graph, configure
from edgefuse.graph.graph import topology_of
from edgefuse.ir.cost import Cost, cost
from edgefuse.ir.expressions import Const, Domain, FeatureSum, Input, Total
from edgefuse.ir.program import Program, Task
from edgefuse.runtime.autograd import execute
from tests.support import random_edges

SOURCES, TARGETS, EDGES = 40, 7, 60
EDGE_INDEX = random_edges(SOURCES, TARGETS, EDGES)
S, T = EDGE_INDEX
a, b, e = Input("a", Domain.SOURCE), Input("b", Domain.TARGET), Input("e", Domain.EDGE)
gain, p, q = Input("gain", Domain.SHARED), Input("p", Domain.SOURCE, False), Input("q", Domain.SHARED, False)


def into(index, rows, messages):
    return messages.new_zeros(rows, *messages.shape[1:]).index_add(0, index, messages)


CASES = {
    "dot product, then scale": (
        Program("", FeatureSum(a * b) * a),
        lambda a, b: into(T, TARGETS, (a[S] * b[T]).sum(1, keepdim=True) * a[S]),
    ),
    "kept dot product": (Program("", FeatureSum(a * b), Domain.EDGE), lambda a, b: (a[S] * b[T]).sum(1)),
    "kept rows": (Program("", a + -b * e, Domain.EDGE), lambda a, b, e: a[S] - b[T] * e),
    "edge features and a parameter": (
        Program("", (a + e) * gain * q),
        lambda a, e, gain, q: into(T, TARGETS, (a[S] + e) * gain * q),
    ),
    "to sources, with a finish": (
        Program("", b / (p * p + Const(1.0)), Domain.SOURCE, epilogue=Total() * Const(2.0) + gain),
        lambda b, p, gain: into(S, SOURCES, b[T] / (p[S, None] ** 2 + 1)) * 2 + gain,
    ),
    "a scalar added to every feature": (
        Program("", FeatureSum(a + p)),
        lambda a, p: into(T, TARGETS, (a[S] + p[S, None]).sum(1)),
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("width", "schedule"), [(5, "auto"), (150, "panel=64 tile=16 pack=1")])
@pytest.mark.parametrize(("program", "plain"), CASES.values(), ids=CASES)
def test_a_program_and_two_orders_of_derivative_match_plain_torch(
    program, plain, width, schedule, backend, monkeypatch
):
    monkeypatch.setenv("EDGEFUSE_BACKEND", backend)
    configure(schedule=schedule)
    shapes = {
        "a": (SOURCES, width),
        "b": (TARGETS, width),
        "e": (EDGES, width),
        "gain": (width,),
        "p": (SOURCES,),
        "q": (),
    }
    tensors = {read.name: torch.randn(shapes[read.name]).double().requires_grad_() for read in program.inputs}
    leaves = list(tensors.values())

    def orders(out):
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return out, first, torch.autograd.grad(sum(part.square().sum() for part in first), leaves)

    topology = topology_of(Graph(EDGE_INDEX, (SOURCES, TARGETS)))
    torch.testing.assert_close(
        orders(execute(program, topology, tensors, torch.float64)), orders(plain(**tensors))
    )


def test_a_tensor_with_too_few_rows_never_reaches_a_kernel():
    topology = topology_of(Graph(EDGE_INDEX, (SOURCES, TARGETS)))
    with pytest.raises(ValueError, match=r"b must have shape \[7, 3\], but has \[6, 3\]"):
        execute(
            Program("", a * b), topology, {"a": torch.ones(SOURCES, 3), "b": torch.ones(6, 3)}, torch.float32
        )


@pytest.mark.parametrize(
    "arguments",
    [
        (a, Domain.SHARED),
        (a + Total(),),
        (a, Domain.TARGET, "sum", Total() + a),
        (a * Input("a", Domain.TARGET),),
    ],
)
def test_malformed_programs_are_refused(arguments):
    with pytest.raises(ValueError, match=r"cannot|only|two ways"):
        Program("", *arguments)


def test_counts_of_a_weighted_sum():
    task = Task(Program("", a * Input("w", Domain.EDGE, False)), 8, ("float32", "float32"), "float32")
    features, weights, indices = (10 + 5) * 8 * 4, 100 * 4, (100 + 6) * 4
    assert cost(task, sources=10, targets=5, edges=100) == Cost(
        2 * 100 * 8, features + weights + indices, 5 * 8 * 4
    )
