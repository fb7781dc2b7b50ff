"""Mini-batches and sampled graphs."""

import gc
import itertools

import pytest
import torch
from torch_geometric import utils
from torch_geometric.nn import APPNP, EdgeConv, GATConv, GCNConv, GENConv, GINConv, RGCNConv, SAGEConv

import edgefuse
from edgefuse.graph.cache import graphs
from edgefuse.ir.break_even import MIN_STAGED_EDGES
from edgefuse.jit import compiler
from edgefuse.pyg import break_even
from edgefuse.tuning import store
from tests.support import csr, only_entry, random_edges


@pytest.mark.parametrize(
    "make",
    [
        lambda: GCNConv(32, 32),
        lambda: GINConv(torch.nn.Linear(32, 32)),
        lambda: GATConv(32, 8),
        lambda: EdgeConv(torch.nn.Linear(64, 8)),
    ],
)
def test_a_tiny_graph_runs_stock_and_a_larger_one_does_not(make, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, x, tiny = make(), torch.randn(600, 32), random_edges(600, 600, 1300)
    stock = layer(x, tiny)
    with edgefuse.patch():
        assert torch.equal(layer(x, tiny), stock)
        assert torch.equal(layer(x=x, edge_index=tiny), stock)
        assert (len(graphs), only_entry().fallbacks) == (0, {"the graph is so small that stock is faster": 2})
        layer(x, random_edges(600, 600, 50_000))
    assert only_entry().accelerated


@pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize(
    "make",
    [lambda: GCNConv(32, 32), lambda: GENConv(32, 32), lambda: lambda x, matrix: utils.spmm(matrix, x)],
    ids=["fast path", "lazy", "spmm"],
)
def test_the_size_rule_reads_a_sparse_matrix_too(make, layout, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, x = make(), torch.randn(600, 32)
    tiny, large = (
        csr(random_edges(600, 600, count), 600).to_sparse(layout=layout) for count in (1300, 70_000)
    )
    stock = layer(x, tiny)
    with edgefuse.patch():
        assert torch.equal(layer(x, tiny), stock)
        assert (len(graphs), only_entry().fallbacks) == (0, {"the graph is so small that stock is faster": 1})
        layer(x, large)
    assert only_entry().accelerated


@pytest.mark.parametrize(("width", "is_fused"), [(16, False), (64, True)])
def test_the_size_rule_reads_the_width_of_the_messages_after_a_wide_input(width, is_fused, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, x, graph = GENConv(400, width), torch.randn(600, 400), random_edges(600, 600, 10_000)
    stock = layer(x, graph)
    with edgefuse.patch():
        torch.testing.assert_close(layer(x, graph), stock, rtol=1e-4, atol=1e-4)
    assert bool(only_entry().accelerated) == is_fused


def test_the_shortcut_for_tiny_calls_takes_none_that_a_path_would(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    layers = [
        GCNConv(8, 256),
        GINConv(torch.nn.Identity()),
        GATConv(8, 8, 8),
        GENConv(8, 8),
        RGCNConv(8, 8, 40),
    ]
    taken = 0
    for layer, edges, width in itertools.product(layers, [2**power for power in range(18)], (1, 8, 2048)):
        x, edge_index = torch.empty(edges // 4 + 2, width), torch.empty(2, edges, dtype=torch.int64)
        if break_even.is_plainly_tiny(layer, x, edge_index):
            taken += 1
            assert type(layer) is not RGCNConv and break_even.is_tiny(layer, x, edge_index)
            assert type(layer) is not GINConv or edges < MIN_STAGED_EDGES
    assert taken > 100


def test_the_size_rule_reads_each_relation_and_not_the_whole_graph(monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, x, graph = RGCNConv(32, 32, 20), torch.randn(600, 32), random_edges(600, 600, 60_000)
    layer, x = layer.double(), x.double()  # which its fast path leaves to its own code
    many, mostly_one = torch.arange(60_000) % 20, (torch.arange(60_000) - 59_000).clamp(min=0) % 20
    stock = [layer(x, graph, many), layer(x, graph, mostly_one)]
    with edgefuse.patch():
        assert torch.equal(layer(x, graph, many), stock[0])
        assert (len(graphs), only_entry().accelerated) == (0, False)
        torch.testing.assert_close(layer(x, graph, mostly_one), stock[1])
        assert (len(graphs), only_entry().accelerated) == (1, True)


@pytest.mark.parametrize("bound", [None, 400_000])
def test_kept_input_aggregates_are_few_and_within_the_bound(bound):
    graph, held = random_edges(600, 600, 5000), []
    with edgefuse.patch(), edgefuse.configure(cache_bytes=bound):
        for width in range(60, 80):
            layer, x = SAGEConv(width, 128), torch.randn(600, width)
            for _ in range(3):
                layer(x, graph)
            held.append(graphs.nbytes)
    assert 600 * 60 * 4 < max(held) <= (bound or held[0] + 4 * x.nbytes)


def test_nothing_is_compiled_or_tuned_for_each_batch():
    layers, kernels = [SAGEConv(32, 32), GCNConv(32, 16), GATConv(16, 4, heads=2)], []
    with edgefuse.patch():
        for step in range(30):
            nodes = 2000 + 13 * step
            x, edge_index = torch.randn(nodes, 32), torch.randint(nodes, (2, 20_000 + 100 * step))
            for layer in layers:
                x = layer(x, edge_index)
            x.sum().backward()
            kernels.append(len(compiler._kernels))
    assert kernels[1:] == kernels[:-1]
    assert {kernel.origin for layer in edgefuse.report().layers for kernel in layer.kernels} == {"rule"}
    assert not store.folder().exists()


def test_a_small_graph_is_tuned_only_once_it_has_come_again(monkeypatch):
    looked_up, load = [], store.load
    monkeypatch.setattr(store, "load", lambda *arguments: looked_up.append(1) or load(*arguments))
    layer, x = APPNP(K=10, alpha=0.1), torch.randn(2000, 32, requires_grad=True)
    with edgefuse.patch():
        for seed in range(3):
            layer(x, random_edges(2000, 2000, 60_000, seed)).sum().backward()
        assert not looked_up
        assert {kernel.origin for kernel in only_entry().kernels} == {"rule"}
        graph = random_edges(2000, 2000, 60_000, 3)
        for _ in range(40):
            layer(x, graph).sum().backward()
    assert looked_up
    assert any(kernel.origin == "tuned" for kernel in only_entry().kernels)


@pytest.mark.slow
def test_memory_stays_flat_over_ten_thousand_graphs():
    layer, x = SAGEConv(4, 4), torch.randn(300, 4)

    def run(count):
        for _ in range(count):
            layer(x, torch.randint(300, (2, 2000)))
        gc.collect()
        return len(gc.get_objects()), graphs.nbytes

    with edgefuse.patch(), torch.no_grad():
        early, late = run(2000), run(8000)
    assert only_entry().calls == 10_000
    assert late[0] < early[0] + 4000  # tables of up to 1,024 entries may still be filling
    assert late[1] <= early[1] < 1 << 20
