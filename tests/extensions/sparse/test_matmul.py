"""The stand-in's products, against loops over rows in float64."""

import copy
import pickle
import sys

import pytest
import torch

import edgefuse
from edgefuse.core.errors import CompileError, EdgefuseWarning, GraphError
from edgefuse.extensions import sparse
from edgefuse.extensions.scatter import runner
from edgefuse.extensions.sparse import SparseTensor
from edgefuse.extensions.sparse.matmul import spmm_max
from tests.support import INF, NAN, REDUCTIONS, column, expect, only_entry, oracle, random_edges

pytestmark = [pytest.mark.cpu_tensors, pytest.mark.cpu_kernels]
SOURCES, TARGETS = 11, 9
EDGES = random_edges(SOURCES, TARGETS, 40)


def matrix(value=None):
    return SparseTensor(row=EDGES[1], col=EDGES[0], value=value, sparse_sizes=(TARGETS, SOURCES))


def with_gradients(out, *leaves):
    return [
        out,
        *torch.autograd.grad(out, leaves, torch.linspace(-1, 2, out.numel()).view(out.shape).to(out)),
    ]


@pytest.fixture(params=["rows", "tuned", "torch"])
def path(request, monkeypatch):
    if request.param == "tuned":
        monkeypatch.setattr(sys.modules[spmm_max.__module__], "_MIN_TUNED_WORK", 0)
    if request.param == "torch":
        monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")
    return request.param


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    ("weighted", "width", "dtype"), [(True, 75, torch.float64), (False, 3, torch.float32)]
)
def test_results_and_gradients(path, reduce, weighted, width, dtype):
    x = torch.randn(SOURCES, width, dtype=dtype, requires_grad=True)
    weight = torch.randn(40, dtype=dtype, requires_grad=True) if weighted else None
    leaves = (x, weight) if weighted else (x,)
    expected = with_gradients(oracle(EDGES, TARGETS, x, weight, reduce).to(dtype), *leaves)
    torch.testing.assert_close(with_gradients(matrix(weight).matmul(x, reduce), *leaves), expected)
    assert only_entry().accelerated == (path != "torch")
    assert bool(only_entry().kernels) == (path == "tuned" and reduce in ("sum", "mean"))


def test_the_first_tied_maximum_takes_the_gradient_and_a_nan_never_wins(path):
    x = column(NAN, 4, 4, -INF, grad=True)
    adjacency = SparseTensor(row=torch.tensor([0, 0, 0, 2]), col=torch.tensor([2, 1, 0, 3]))
    out, winners = spmm_max(adjacency, x)
    assert out.flatten().tolist() == [4, 0, torch.finfo(torch.float32).min]
    assert winners.flatten().tolist() == [1, 4, 4]
    expect(torch.autograd.grad(out.sum(), x)[0], [0, 1, 0, 0])


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_second_derivatives_where_the_weights_depend_on_x(reduce):
    x = torch.randn(SOURCES, 2, dtype=torch.float64, requires_grad=True)

    def derivatives(product):
        (first,) = torch.autograd.grad(product(x[EDGES[0], 0].sin()).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    expected = derivatives(lambda weight: oracle(EDGES, TARGETS, x, weight, reduce))
    torch.testing.assert_close(derivatives(lambda weight: matrix(weight).matmul(x, reduce)), expected)


def test_batches_strides_and_other_types():
    x = torch.randint(-4, 5, (2, SOURCES, 6))[..., ::2]
    expected = torch.stack([oracle(EDGES, TARGETS, each) for each in x])
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        torch.testing.assert_close(matrix() @ x.to(dtype), expected.to(dtype))
    torch.testing.assert_close(torch.vmap(matrix().matmul)(x.double()), expected)
    torch.testing.assert_close(
        torch.compile(lambda x: matrix() @ x, backend="eager")(x[0].double()), expected[0]
    )


def test_no_entries_rows_or_features():
    nothing = torch.empty(0, dtype=torch.long)
    for rows, width in ((3, 2), (0, 2), (3, 0)):
        x = torch.ones(4, width, requires_grad=True)
        out = SparseTensor(row=nothing, col=nothing, sparse_sizes=(rows, 4)).matmul(x, "max")
        torch.testing.assert_close(with_gradients(out, x), [torch.zeros(rows, width), torch.zeros(4, width)])


def test_a_write_to_the_indices_is_seen_and_checked():
    adjacency, x = SparseTensor.eye(2), column(3, 5)
    expect(adjacency @ x, [3, 5])
    adjacency.storage.col().numpy()[0] = 1
    expect(adjacency @ x, [5, 5])
    adjacency.storage.col().numpy()[0] = -7
    with pytest.raises(GraphError, match="-7"):
        adjacency @ x


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("bad", [-(2**63), -1, 2])
def test_backward_checks_the_columns_again(reduce, bad):
    adjacency, x = SparseTensor.eye(2).clone(), column(3, 5, grad=True)
    out = adjacency.matmul(x, reduce)
    adjacency.storage.col().numpy()[1] = bad
    with pytest.raises(GraphError, match=f"source node {bad}"):
        out.sum().backward()


def test_a_matrix_from_inference_mode_can_be_trained_through():
    with torch.inference_mode():
        adjacency = SparseTensor(rowptr=torch.tensor([0, 2]), col=torch.tensor([1, 1]))
    x = column(3, 5, grad=True)
    expect(torch.autograd.grad((adjacency @ x).sum(), x)[0], [0, 2])


def test_pointers_that_miss_entries_and_entries_without_columns_are_refused():
    col = torch.tensor([0, 0])
    with pytest.raises(GraphError, match="must run from 0 to 2"):
        SparseTensor(rowptr=torch.tensor([0, 1]), col=col, is_sorted=True) @ torch.ones(1, 2)
    with pytest.raises(GraphError, match="there are 0 source nodes"):
        SparseTensor(col, None, col, None, (1, 0), True, True) @ torch.ones(0, 2)


def test_too_few_rows_and_bad_pointers_are_refused():
    with pytest.raises(GraphError, match="holds 10, but must be below 4"):
        matrix() @ torch.ones(4, 2)
    with pytest.raises(GraphError, match="falls from 9 to 2"):
        SparseTensor(rowptr=torch.tensor([0, 9, 2]), col=torch.tensor([0, 1]), is_sorted=True) @ torch.ones(
            2, 2
        )


def test_without_a_compiler_it_runs_in_torch(monkeypatch):
    def fail(*_):
        raise CompileError("no LLVM")

    monkeypatch.setattr(runner, "kernel_for", fail)
    x = torch.randn(SOURCES, 3, dtype=torch.float64)
    with pytest.warns(EdgefuseWarning, match="no LLVM"):
        torch.testing.assert_close(matrix() @ x, oracle(EDGES, TARGETS, x))
    assert not edgefuse.report().layers[0].accelerated


def test_inference_then_training_and_copies():
    adjacency, x = matrix(torch.rand(40)).t().t(), torch.randn(SOURCES, 3, requires_grad=True)
    with torch.inference_mode():
        expected = adjacency @ x
        adjacency.fill_cache_()
    (x[:, :1].t() * adjacency).t().sum(1).sum().backward()
    for each in (adjacency, copy.deepcopy(adjacency), pickle.loads(pickle.dumps(adjacency))):
        assert each == adjacency
        assert torch.equal(each @ x, expected)


@pytest.mark.parametrize("entries", [40, 20_000])
def test_the_older_spmm_keeps_the_callers_order(entries):
    index = random_edges(SOURCES, TARGETS, entries)
    x, value = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((SOURCES, 16), entries)
    )
    found = sparse.spmm(index.flip(0), value, TARGETS, SOURCES, x)
    torch.testing.assert_close(
        with_gradients(found, x, value), with_gradients(oracle(index, TARGETS, x, value), x, value)
    )
