"""GINEConv's fast path against the installed PyG."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GINEConv

import edgefuse
from tests.pyg.layers.test_sums import EDGES, E, N, features, sequential
from tests.support import INF, NAN, assert_like_stock, outputs_and_gradients, random_edges

OPTIONS = {
    "plain": {},
    "learned eps": {"eps": 0.3, "train_eps": True},
    "edge_dim": {"edge_dim": 3, "train_eps": True},
    "mean": {"aggr": "mean"},
    "reversed": {"flow": "target_to_source"},
}


def assert_fast(layer, arguments, leaves, **tolerance):
    assert assert_like_stock(layer, arguments, leaves, **tolerance).method.startswith("sums relu")


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(name, learned):
    x, edge_attr = features(N, 12), features(E, OPTIONS[name].get("edge_dim", 12)).requires_grad_(learned)
    assert_fast(GINEConv(sequential(12, 5), **OPTIONS[name]).double(), (x, EDGES, edge_attr), [x, edge_attr])


@pytest.mark.parametrize("has_targets", [False, True])
def test_bipartite(has_targets):
    sources, targets, edge_attr = features(N, 6), features(11, 6), features(E, 6)
    arguments = ((sources, targets if has_targets else None), random_edges(N, 11, E), edge_attr, (N, 11))
    assert_fast(GINEConv(nn.Identity()).double(), arguments, [sources, targets, edge_attr])


def test_a_message_of_exactly_zero_has_no_gradient_and_a_nan_has_one():
    x, edge_attr = torch.zeros(N, 16, requires_grad=True), torch.zeros(E, 16, requires_grad=True)
    edge_attr.data[:3, 0] = torch.tensor([NAN, INF, -INF])
    assert_fast(GINEConv(nn.Identity()), (x, EDGES, edge_attr), [x, edge_attr])


@pytest.mark.parametrize("learned", [False, True])
def test_its_inputs_may_be_overwritten_before_backward(learned):
    layer, x, edge_attr = GINEConv(nn.Identity()), torch.randn(N, 12, requires_grad=True), torch.randn(E, 12)
    gradients = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        rows, attributes = x * 1, edge_attr.clone().requires_grad_(learned) * 1
        out = layer(rows, EDGES, attributes)
        rows.detach().numpy()[:] = attributes.detach().numpy()[:] = 0
        gradients.append(torch.autograd.grad(out.square().sum(), x))
    torch.testing.assert_close(*gradients)
    assert edgefuse.report().layers[0].method.startswith("sums relu")


@pytest.mark.parametrize(
    ("options", "edge_attr"),
    [({"aggr": "max"}, torch.randn(E, 6)), ({}, torch.randn(1, 6)), ({}, torch.randn(E, 6).double())],
    ids=["max", "one row", "another type"],
)
def test_what_its_fast_path_lacks_runs_its_own_code(options, edge_attr):
    layer, x = GINEConv(nn.Identity(), **options), torch.randn(N, 6, requires_grad=True)
    stock = outputs_and_gradients(layer, (x, EDGES, edge_attr), [x])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES, edge_attr), [x]), stock)
    assert edgefuse.report().layers[0].method.startswith("its own code")


def test_a_wrong_width_gets_stocks_error():
    with edgefuse.patch(), pytest.raises(ValueError, match="dimensionalities do not match"):
        GINEConv(nn.Identity())(torch.randn(N, 6), EDGES, torch.randn(E, 5))
