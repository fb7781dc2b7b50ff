"""torch_scatter's stand-in within PyG: in a user's layer, and where PyG itself asks for the package."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch_geometric import Index, utils
from torch_geometric.nn import MessagePassing, aggr

import edgefuse
from edgefuse.extensions import scatter as stand_in
from tests.support import LargestTensor, only_entry, random_edges, torchscript

N, E, W = 30, 2000, 12
EDGES = utils.sort_edge_index(random_edges(N, N - 3, E), sort_by_row=False)  # with duplicates, which tie
POINTERS = torch.searchsorted(EDGES[1].contiguous(), torch.arange(N + 1))


class Layer(MessagePassing):
    def __init__(self, reduction):
        super().__init__(None, node_dim=0)
        self.reduction = reduction

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_j * 2 - x_i).relu() - x_j

    def aggregate(self, inputs, index, dim_size):
        return self.reduction(inputs, index, dim_size)


def by(reduce):
    return lambda messages, index, size: stand_in.scatter(messages, index, 0, dim_size=size, reduce=reduce)


FUSED = {
    **{reduce: by(reduce) for reduce in ("sum", "mean", "min", "max")},
    "winners": lambda m, index, size: torch.cat(stand_in.scatter_max(m, index, 0, dim_size=size)),
    "out": lambda m, index, size: stand_in.scatter_add(m, index, 0, out=torch.ones(size, W, dtype=m.dtype)),
    "softmax": lambda m, index, size: by("sum")(m * stand_in.scatter_softmax(m, index, 0), index, size),
    "logsumexp": lambda m, index, size: stand_in.scatter_logsumexp(m, index, 0),
    "std": lambda m, index, size: stand_in.scatter_std(m, index, 0),
    "segment mean": lambda m, index, size: stand_in.segment_csr(m, POINTERS, reduce="mean"),
    "segment max": lambda m, index, size: stand_in.segment_csr(m, POINTERS, reduce="max"),
}


def derivatives(layer, x, order):
    out = layer(x, EDGES)
    (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=order > 1)
    return (out, first, *(torch.autograd.grad(first.square().sum(), x) if order > 1 else ()))


@pytest.mark.parametrize("name", FUSED)
def test_a_layers_own_reduction_stays_fused(name, monkeypatch):
    layer, x = Layer(FUSED[name]), torch.randn(N, W, dtype=torch.float64, requires_grad=True)
    expected = derivatives(layer, x, 1)
    edgefuse.patch()
    largest = LargestTensor(monkeypatch).during(lambda: assert_close(derivatives(layer, x, 1), expected))
    assert only_entry().accelerated
    assert not only_entry().made_real
    assert largest < E * W


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_second_derivatives_of_a_fused_reduction(reduce):
    layer, x = Layer(by(reduce)), torch.randn(N, W, dtype=torch.float64, requires_grad=True)
    expected = derivatives(layer, x, 2)
    edgefuse.patch()
    assert_close(derivatives(layer, x, 2), expected)
    assert only_entry().accelerated


@pytest.mark.parametrize(("reduce", "value"), [("mul", 1.0), ("max", math.nan), ("max", -math.inf)])
def test_what_cannot_be_fused_is_materialised_and_reported(reduce, value):
    layer, x = Layer(by(reduce)), torch.rand(N, W, dtype=torch.float64)
    x[3, 5] = value
    expected = derivatives(layer, x.requires_grad_(), 1)
    with edgefuse.patch():
        assert_close(derivatives(layer, x, 1), expected, equal_nan=True)
    assert f"scatter_{reduce} at {__file__}" in str(only_entry().made_real)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_pyg_reduces_segments_in_any_dimension(reduce):
    x, pointers, index = torch.randn(2, 6, 4), torch.tensor([0, 2, 2, 6]), torch.tensor([0, 0, 2, 2, 2, 2])
    edgefuse.patch()
    expected = utils.scatter(x, index, 1, reduce=reduce)
    assert_close(getattr(aggr, f"{reduce.title()}Aggregation")()(x, ptr=pointers, dim=1), expected)
    # Torch keeps what it has scripted, which an earlier test may have done without the patch.
    torchscript()._state._jit_caching_layer.pop(utils.segment, None)
    assert_close(torchscript().script(utils.segment)(x, pointers[None], reduce), expected)


def test_pyg_takes_softmax_and_argmax_in_any_dimension():
    x = torch.tensor([[1.0, 1, 3], [5, 2, 2]])
    edgefuse.patch()
    assert_close(utils.softmax(x, ptr=torch.tensor([0, 3]), dim=1), x.softmax(1))
    assert utils._scatter.scatter_argmax(x, Index([0, 0, 1]), 1).tolist() == [[0, 2], [0, 2]]


def test_what_pyg_does_today_is_kept():
    x, index = torch.tensor([4.0, 4, -math.inf], requires_grad=True), torch.tensor([0, 0, 1])

    def results():
        maxima = utils.segment(x, torch.tensor([0, 2, 3]), "max")
        return (
            maxima,
            *torch.autograd.grad(maxima.sum(), x),
            utils._scatter.scatter_argmax(x, index, dim_size=3),
        )

    expected, stock = results(), utils._scatter.scatter_argmax
    with edgefuse.patch():
        assert_close(results(), expected)
    assert utils._scatter.scatter_argmax is stock
