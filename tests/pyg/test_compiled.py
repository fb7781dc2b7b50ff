"""Patched models under torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.nn import (
    MLP,
    ChebConv,
    GATConv,
    GATv2Conv,
    GCN2Conv,
    GCNConv,
    GINConv,
    GINEConv,
    GraphConv,
    SAGEConv,
    SimpleConv,
    TAGConv,
    TransformerConv,
)
from torch_geometric.utils import dropout_edge

import edgefuse
from tests.support import only_entry, random_edges

N = 30
EDGES = random_edges(N, N, 200)
WEIGHTS, ATTRIBUTES = torch.linspace(0.1, 2, 200), torch.linspace(-1, 1, 600).view(200, 3)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, *graph):
        return self.conv(x.tanh(), *graph).sin()


def compiled(module, **options):
    module = copy.deepcopy(module)
    module.compile(fullgraph=True, **{"backend": "aot_eager"} | options)
    return module


def results(module, arguments, leaves):
    torch.manual_seed(1)
    out = module(*arguments)
    return [out, *torch.autograd.grad(out.square().sum(), [*leaves, *module.parameters()], allow_unused=True)]


CASES = {
    "gcn narrowing": lambda: (GCNConv(6, 4),),
    "gcn widening": lambda: (GCNConv(6, 9),),
    "gcn weighted": lambda: (GCNConv(6, 4), WEIGHTS.clone().requires_grad_()),
    "gcn cached": lambda: (GCNConv(6, 4, cached=True),),
    "tag": lambda: (TAGConv(6, 4),),
    "cheb weighted": lambda: (ChebConv(6, 9, 3), WEIGHTS),
    "sage narrowing": lambda: (SAGEConv(6, 4),),
    "sage max": lambda: (SAGEConv(6, 9, aggr="max", project=True, normalize=True),),
    "sage several": lambda: (SAGEConv(6, 4, aggr=["mean", "min"]),),
    "graphconv": lambda: (GraphConv(6, 4), WEIGHTS),
    "gin": lambda: (GINConv(nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 4)), train_eps=True),),
    "gin mlp": lambda: (GINConv(MLP([6, 4, 4], norm=None)),),
    "gine": lambda: (GINEConv(nn.Linear(6, 4), train_eps=True), torch.randn(200, 6, requires_grad=True)),
    "gine edge_dim": lambda: (GINEConv(nn.Linear(6, 4), edge_dim=3, aggr="mean"), ATTRIBUTES),
    "gat": lambda: (GATConv(6, 4, heads=2),),
    "gat dropout": lambda: (GATConv(6, 4, heads=2, dropout=0.4),),
    "gat edges": lambda: (GATConv(6, 4, heads=2, edge_dim=3, concat=False), ATTRIBUTES),
    "gatv2": lambda: (GATv2Conv(6, 4, heads=3, residual=True),),
    "transformer": lambda: (TransformerConv(6, 4, heads=2, beta=True, edge_dim=3), ATTRIBUTES),
}


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_fast_paths_compile_whole_and_equal_stock(make):
    conv, *more = make()
    model, x = Model(conv), torch.randn(N, 6, requires_grad=True)
    leaves = [tensor for tensor in (x, *more) if tensor.requires_grad]
    stock = results(copy.deepcopy(model), (x, EDGES, *more), leaves)
    with edgefuse.patch():
        ours = results(compiled(model), (x, EDGES, *more), leaves)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    entry = only_entry()
    assert (entry.name, entry.accelerated, entry.fallbacks) == (
        f"{type(conv).__name__} under torch.compile",
        True,
        {},
    )
    assert any("gradient" in kernel.op for kernel in entry.kernels)


def test_a_graph_that_is_not_the_second_argument():
    conv, x = GCN2Conv(6, 0.2, 0.5, 1), torch.randn(N, 6, requires_grad=True)
    stock = results(conv, (x, x * 2, EDGES), [x])
    with edgefuse.patch():
        ours = torch.compile(lambda *arguments: conv(*arguments), fullgraph=True, backend="aot_eager")
        out = ours(x, x * 2, EDGES)
    torch.testing.assert_close([out, *torch.autograd.grad(out.square().sum(), [x, conv.weight1])], stock)
    assert only_entry().accelerated


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GATConv])
def test_new_graphs_of_new_sizes_are_not_compiled_again(kind):
    model = Model(kind(6, 4))
    ours = compiled(model, dynamic=True)
    for step in range(3):
        x, graph = torch.randn(N + step, 6), random_edges(N + step, N + step, 100 + step, seed=step)
        stock = results(model, (x, graph), [])
        with edgefuse.patch(), torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(results(ours, (x, graph), []), stock, rtol=1e-4, atol=1e-4)
    assert only_entry().calls == 3


@pytest.mark.slow
def test_inductor_with_edges_that_change_in_place():
    model, x, graph = Model(SAGEConv(6, 4)), torch.randn(N, 6), EDGES.clone()
    ours = compiled(model, backend="inductor")
    for _ in range(2):
        graph.numpy()[0] = (graph.numpy()[0] + 1) % N
        stock = results(model, (x, graph), [])
        with edgefuse.patch():
            torch.testing.assert_close(results(ours, (x, graph), []), stock, rtol=1e-4, atol=1e-4)
    assert only_entry().accelerated


def test_a_graph_whose_size_depends_on_data(monkeypatch):
    class Dropping(Model):
        def forward(self, x, graph):
            return super().forward(x, dropout_edge(graph, 0.3)[0])

    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    model, arguments = Dropping(GCNConv(6, 4)), (torch.randn(N, 6), random_edges(N, N, 20_000))
    stock = results(model, arguments, [])
    with edgefuse.patch(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(results(compiled(model), arguments, []), stock, rtol=1e-4, atol=1e-4)
    assert only_entry().accelerated


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GATConv])
def test_autocast(kind):
    model, x = Model(kind(6, 4)), torch.randn(N, 6)
    with torch.autocast("cpu"):
        stock = model(x, EDGES)
        with edgefuse.patch():
            ours = compiled(model)(x, EDGES)
    torch.testing.assert_close(ours, stock, rtol=0.03, atol=0.03)
    assert only_entry().accelerated


def test_backward_outlives_the_patch_and_its_cache():
    model, x = Model(GCNConv(6, 4)), torch.randn(N, 6, requires_grad=True)
    (stock,) = torch.autograd.grad(model(x, EDGES).sum(), x)
    edgefuse.patch()
    out = compiled(model)(x, EDGES)
    edgefuse.unpatch()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], stock)


def test_a_bad_index_is_named():
    with edgefuse.patch(), pytest.raises(IndexError, match="source node 77"):
        compiled(Model(SAGEConv(6, 4)))(torch.randn(N, 6), torch.tensor([[0, 77], [1, 2]]))


def hooked():
    conv = GCNConv(6, 4)
    conv.register_forward_hook(lambda module, inputs, out: out * 2)
    return conv


@pytest.mark.parametrize(
    ("make", "backend", "reason"),
    [
        (lambda: SimpleConv(), "cpu", "no fast path"),
        (lambda: SAGEConv(6, 4, aggr="std"), "cpu", "no kernel for StdAggregation"),
        (hooked, "cpu", "it has hooks"),
        (lambda: SAGEConv(6, 4), "auto", "so small"),
    ],
)
def test_the_report_says_which_layers_ran_stock(make, backend, reason, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", backend)
    model, x = Model(make()), torch.randn(N, 6)
    stock = model(x, EDGES)
    with edgefuse.patch():
        torch.testing.assert_close(compiled(model)(x, EDGES), stock)
    assert not only_entry().accelerated
    assert [reason in given for given in only_entry().fallbacks] == [True]


def test_a_nan_that_no_edge_reads_stays_out_of_the_gradients():
    conv, x = SAGEConv((6, 6), 2), (torch.randn(N + 1, 6), torch.randn(N, 6))
    x[0][N] = float("nan")

    class Bipartite(Model):
        def forward(self, x, graph):
            return self.conv(x, graph)

    stock = results(Bipartite(conv), (x, EDGES), [])
    with edgefuse.patch():
        torch.testing.assert_close(results(compiled(Bipartite(conv)), (x, EDGES), []), stock)
    assert only_entry().accelerated
