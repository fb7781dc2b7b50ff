"""As with torch's own ops, backward computes no gradient that was not asked for, or that nothing flows into."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import EdgeConv, GATConv, GCNConv, GINConv, RGCNConv, SAGEConv

import edgefuse
from edgefuse.backends.cpu import products, typed_products
from edgefuse.runtime import launch, matmul
from edgefuse.runtime.pruning import wanted_gradients
from tests.support import random_edges

NODES, EDGES, WIDTH = 1600, 30_000, 32


class Recording(torch.autograd.Function):
    @staticmethod
    def forward(ctx, seen, x, fixed, weight):
        ctx.seen = seen
        return x * fixed * weight

    @staticmethod
    def backward(ctx, gradient):
        ctx.seen.append(wanted_gradients(ctx))
        return None, gradient, None, gradient


@pytest.mark.parametrize("how", ["grad", "backward"])
@pytest.mark.parametrize(
    ("asked", "of_x", "of_weight"),
    [("leaf", True, False), ("x", True, False), ("weight", False, True), ("leaf weight", True, True)],
)
def test_only_inputs_on_the_way_to_those_asked_for_are_wanted(how, asked, of_x, of_weight):
    tensors = {name: torch.ones(2, requires_grad=True) for name in ("leaf", "weight")}
    tensors["x"] = tensors["leaf"] * 2
    seen = []
    loss = Recording.apply(seen, tensors["x"], torch.ones(2), tensors["weight"]).sum()
    getattr(torch.autograd, how)(loss, inputs=[tensors[name] for name in asked.split()], retain_graph=True)
    loss.backward()
    assert seen == [(False, of_x, False, of_weight), (False, True, False, True)]


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = Counter()

    def count(owner, name):
        kernel = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or kernel(*args))

    count(products, "weight_gradient")
    count(typed_products, "weight_gradient")
    count(launch, "run")
    return calls


LAYERS = {
    "gcn": lambda: (GCNConv(WIDTH, 64), ()),
    "sage": lambda: (SAGEConv(WIDTH, 64), ()),
    "gat": lambda: (GATConv(WIDTH, 16, heads=4), ()),
    "gin": lambda: (GINConv(nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 64))), ()),
    "rgcn": lambda: (RGCNConv(WIDTH, 64, 3), (torch.randint(3, (EDGES,)),)),
}


def nodes_and_edges():
    return torch.randn(NODES, WIDTH, requires_grad=True), random_edges(NODES, NODES, EDGES)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_of_the_input_alone_is_stock_s_and_computes_no_weight_s(name, kernel_calls):
    (layer, others), (x, edge_index) = LAYERS[name](), nodes_and_edges()
    stock = torch.autograd.grad(layer(x, edge_index, *others).sin().sum(), x)
    with edgefuse.patch():
        loss = layer(x, edge_index, *others).sin().sum()
        torch.testing.assert_close(torch.autograd.grad(loss, x), stock, rtol=1e-4, atol=1e-4)
    assert edgefuse.report().layers[0].accelerated
    assert not kernel_calls["weight_gradient"]


@pytest.mark.cpu_kernels
def test_the_gradients_of_the_weights_alone_walk_no_edges_for_that_of_the_input(kernel_calls):
    layer, (x, edge_index) = SAGEConv(WIDTH, 64), nodes_and_edges()
    weights = list(layer.parameters())
    stock = torch.autograd.grad(layer(x, edge_index).sin().mean(), weights)
    with edgefuse.patch():
        loss = layer(x, edge_index).sin().mean()
        kernel_calls.clear()
        torch.testing.assert_close(torch.autograd.grad(loss, weights), stock)
    assert kernel_calls == ({"weight_gradient": 2} if matmul.has_fast_kernels() else {})


@pytest.mark.cpu_kernels
@pytest.mark.skipif(not matmul.has_fast_kernels(), reason="this CPU keeps torch's products")
@pytest.mark.parametrize("name", ["gcn", "sage", "rgcn"])
def test_the_gradient_of_a_layer_s_result_does_not_need_its_weights(name):
    (layer, others), (x, edge_index) = LAYERS[name](), nodes_and_edges()
    with edgefuse.patch():
        out = layer(x, edge_index, *others)
        loss = out.square().sum()
        with torch.no_grad():
            for weight in layer.parameters():
                weight.zero_()
        loss.backward(inputs=out)
    assert torch.equal(out.grad, 2 * out)


class Blocking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


def normalised(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64))


MORE_LAYERS = {
    "edge-conv": lambda: (EdgeConv(normalised(2 * WIDTH)), ()),
    "gin with a norm": lambda: (GINConv(normalised(WIDTH)), ()),
}


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", LAYERS | MORE_LAYERS)
def test_parameters_behind_a_gradient_of_none_get_none(name, small_stages):
    (layer, others), (x, edge_index) = (LAYERS | MORE_LAYERS)[name](), nodes_and_edges()
    with edgefuse.patch():
        for _ in range(2):  # the second step computes only the rows that are read
            out = functional.dropout(layer(x, edge_index, *others))
            Blocking.apply(out[edge_index[0, :100]].tanh()).sum().backward()
    assert edgefuse.report().layers[0].accelerated
    assert [each.grad for each in (x, *layer.parameters()) if each.grad is not None] == []
