"""The attention fast paths against the installed PyG, over their options."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv

import edgefuse
from tests.support import NAN, LargestTensor, assert_like_stock, csr, outputs_and_gradients, random_edges

N, E = 30, 200
EDGES = random_edges(N, N, E)
KINDS = [GATConv, GATv2Conv, TransformerConv]
each_kind = pytest.mark.parametrize("kind", KINDS)
SHARED = [
    {},
    {"heads": 3},
    {"heads": 4, "concat": False},
    {"heads": 2, "dropout": 0.4},
    {"bias": False},
    {"flow": "target_to_source"},
]
OWN = {
    GATConv: [{"add_self_loops": False}, {"residual": True, "negative_slope": -0.5}],
    GATv2Conv: [{"add_self_loops": False, "residual": True}, {"share_weights": True, "heads": 2}],
    TransformerConv: [{"beta": True, "heads": 2}, {"root_weight": False}],
}


def features(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def build(kind, inputs=6, **options):
    layer = kind(inputs, 5, **options).double()
    for parameter in layer.parameters():
        if not nn.parameter.is_lazy(parameter):
            nn.init.normal_(parameter, std=0.5)
    return layer


def assert_fast(*arguments, **tolerance):
    assert "fused attention" in assert_like_stock(*arguments, **tolerance).method


@pytest.mark.parametrize(
    ("kind", "options"), [(kind, each) for kind in KINDS for each in SHARED + OWN[kind]], ids=str
)
def test_options(kind, options):
    x = features(N, 6)
    assert_fast(build(kind, **options), (x, EDGES), [x])


@each_kind
@pytest.mark.parametrize("inputs", [(6, 4), (-1, -1)], ids=["sized", "lazy"])
def test_bipartite(kind, inputs):
    sources, targets = features(N, 6), features(11, 4)
    assert_fast(
        build(kind, inputs, heads=2), ((sources, targets), random_edges(N, 11, E)), [sources, targets]
    )


def test_gat_with_no_target_features():
    x = features(N, 6)
    assert_fast(build(GATConv, heads=2), ((x, None), random_edges(N, 11, E), None, (N, 11)), [x])


@each_kind
@pytest.mark.parametrize("width", [1, 12])
def test_edge_features(kind, width):
    x, edge_attr = features(N, 6), features(E, width)
    assert_fast(build(kind, heads=2, edge_dim=width, dropout=0.2), (x, EDGES, edge_attr), [x, edge_attr])


class WithWeights(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, *arguments):
        out, (edge_index, weights) = self.conv(*arguments, return_attention_weights=True)
        return torch.cat([out.flatten(), weights.flatten(), edge_index[0] + edge_index[1] / 100])


@each_kind
@pytest.mark.parametrize("convert", [lambda edges: edges, EdgeIndex], ids=["tensor", "EdgeIndex"])
def test_returned_weights_and_their_gradients(kind, convert):
    x = features(N, 6)
    assert_fast(WithWeights(build(kind, heads=2, dropout=0.3)), (x, convert(EDGES)), [x])


@each_kind
def test_a_sparse_matrix_goes_through_lazy_tensors(kind):
    x = features(N, 6)
    layer, matrix = build(kind, heads=2), csr(EDGES, N).double()
    assert "messages fused" in assert_like_stock(layer, (x, matrix), [x]).method


@each_kind
@pytest.mark.parametrize("mode", ["autocast", torch.bfloat16], ids=str)
def test_half_precision_gives_stocks_types_and_draws(kind, mode):
    dtype = torch.float32 if mode == "autocast" else mode
    x = torch.randn(N, 6, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        assert_fast(kind(6, 4, heads=2, dropout=0.2).to(dtype), (x, EDGES), [x], rtol=0.05, atol=0.4)


@each_kind
def test_float32_errs_at_most_twice_as_much_as_stock(kind):
    layer, x, edge_index = kind(6, 8, heads=4), torch.randn(500, 6), random_edges(500, 500, 20_000)
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), (x.double(), edge_index))
    stock = outputs_and_gradients(layer, (x, edge_index))
    with edgefuse.patch():
        ours = outputs_and_gradients(layer, (x, edge_index))
    ulp = torch.finfo(torch.float32).eps * max(
        truth.abs().max() for truth in exact[1:]
    )  # some gradients cancel to 0
    assert (ours[0] - exact[0]).abs().max() <= 2 * (stock[0] - exact[0]).abs().max() + 1e-6
    for mine, theirs, truth in zip(ours[1:], stock[1:], exact[1:], strict=True):
        assert (mine - truth).abs().max() <= 2 * (theirs - truth).abs().max() + 4 * ulp


@each_kind
def test_a_nan_spreads_as_in_stock(kind):
    x = features(N, 6)
    x.data[EDGES[0, 0], 0] = NAN
    assert_fast(build(kind, heads=2), (x, EDGES), [x])


@each_kind
def test_second_derivatives_and_a_result_changed_in_place(kind):
    layer, x, results = build(kind, heads=2, bias=False), features(N, 6), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        (first,) = torch.autograd.grad(layer(x, EDGES).tanh_().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), [x, *layer.parameters()], allow_unused=True))
    torch.testing.assert_close(*results)


@each_kind
def test_no_tensor_for_each_edge_either_way(kind, monkeypatch):
    layer, x, edge_index = build(kind, heads=2), features(N, 6), random_edges(N, N, 5000)
    with edgefuse.patch():
        assert LargestTensor(monkeypatch).during(lambda: layer(x, edge_index).sum().backward()) <= N * 10
