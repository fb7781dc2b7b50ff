"""Patched layers against stock PyG, on the same device."""

import pytest
import torch
import torch_geometric.typing
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv

import edgefuse
from tests.pyg import catalogue
from tests.support import assert_like_stock, column, deterministic, edges, expect, random_edges

EDGES = random_edges(30, 30, 200)


@pytest.fixture(autouse=True)
def _without_torch_scatter(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES)
def test_each_layer_equals_stock_and_runs_as_on_the_cpu(name):
    # PDNConv's stock code writes repeated loops' weights to one place, and on a GPU any of them may win.
    with deterministic(name == "PDNConv" and EDGES.is_cuda, warn_only=True):
        stock, ours, report, _ = catalogue.measure(name)
    torch.testing.assert_close(ours, stock)
    assert catalogue.path_taken(report) == catalogue.expected_path(name)
    assert all(kernel.threads == 0 for layer in report.layers for kernel in layer.kernels)


@pytest.mark.parametrize("kind", [GATConv, GATv2Conv, TransformerConv])
def test_attention_with_edge_features_draws_stocks_dropout(kind):
    x, attributes = (torch.randn(shape).double().requires_grad_() for shape in ((30, 6), (200, 3)))
    layer = kind(6, 5, heads=3, dropout=0.4, edge_dim=3).double()
    assert_like_stock(layer, (x, EDGES, attributes), [x, attributes])


@pytest.mark.parametrize(("x", "wanted"), [((4, 4, 1), [0.5, 0.5, 0]), ((0, -2, 1), [0.5, 0, 0])])
def test_a_maximum_has_stocks_ties(x, wanted):
    x, layer = column(*x, grad=True), SAGEConv(1, 1, "max", root_weight=False)
    torch.nn.init.ones_(layer.lin_l.weight)
    with edgefuse.patch():
        layer(x, edges("0>2 1>2")).sum().backward()
    expect(x.grad, wanted)


@pytest.mark.parametrize("x", [(4, 4, 1), (0, -2, 1)])
def test_with_torch_scatter_one_edge_gets_the_whole_gradient(x, unforced, monkeypatch):
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SCATTER", True)
    x, layer = column(*x, grad=True), SAGEConv(1, 1, "max", root_weight=False)
    torch.nn.init.ones_(layer.lin_l.weight)
    with edgefuse.patch():
        layer(x, edges("0>2 1>2")).sum().backward()
    expect(x.grad, [1, 0, 0])


@pytest.mark.parametrize("improved", [False, True])
@pytest.mark.parametrize("weight", [None, [9.0, 1, 2, 1]])
def test_loops_that_are_already_there(improved, weight):
    graph = edges("0>0 1>1 0>1 1>0")
    assert_like_stock(GCNConv(1, 2, improved), (column(1, 5), graph, weight and torch.tensor(weight)))


@pytest.mark.parametrize(("text", "value"), [("-1>0", "-1"), ("0>-1", "-1"), ("3>0", "3"), ("0>3", "3")])
@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GATConv])
def test_a_bad_index_is_named_before_any_kernel_reads_it(kind, text, value, unforced, monkeypatch):
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)
    with edgefuse.patch(), pytest.raises(IndexError, match=f"node {value},"):
        kind(1, 1)(column(1, 2, 3), edges(text))


@pytest.mark.parametrize(("cached", "learned"), [(False, False), (False, True), (True, False)])
def test_and_before_stocks_normalisation_does(cached, learned, unforced, monkeypatch):
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)
    with edgefuse.patch(), pytest.raises(IndexError, match="node 3,"):
        GCNConv(1, 1, cached=cached)(column(1, 2, 3), edges("0>3"), torch.rand(1, requires_grad=learned))
