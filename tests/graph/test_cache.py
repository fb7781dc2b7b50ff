import gc
import weakref

import pytest
import torch
from torch_geometric.nn import GCNConv, GraphConv, SAGEConv

import edgefuse
from edgefuse.graph import cache, content, topology
from edgefuse.graph.cache import graphs
from tests.support import random_edges


@pytest.fixture
def built(monkeypatch):
    """Weak references to the graphs prepared so far."""
    seen, initialise = [], topology.Topology.__init__

    def spy(self, *arguments):
        seen.append(weakref.ref(self))
        initialise(self, *arguments)

    monkeypatch.setattr(topology.Topology, "__init__", spy)
    return seen


def test_equal_content_is_prepared_once(built):
    edge_index, x = random_edges(20, 20, 100), torch.randn(20, 4)
    layers = [GCNConv(4, 4), GCNConv(4, 2)]
    with edgefuse.patch():
        for layer in layers * 2:
            layer(x, edge_index.clone())
            layer(x, edge_index.t().contiguous().t())
    assert len(built) == 1


def test_successive_graphs_at_one_address_get_their_own_gradients():
    layer, x = SAGEConv(3, 3), torch.randn(20, 3, requires_grad=True)
    edge_index = torch.empty(2, 60, dtype=torch.long)
    for seed in range(50):
        edge_index.numpy()[:] = random_edges(20, 20, 60, seed).numpy()
        expected = torch.autograd.grad(layer(x, edge_index).square().sum(), x)
        with edgefuse.patch():
            torch.testing.assert_close(torch.autograd.grad(layer(x, edge_index).square().sum(), x), expected)


def test_the_graph_in_use_stays_even_if_it_exceeds_the_bound(built):
    edgefuse.configure(cache_bytes=1)
    layer, x = SAGEConv(3, 3), torch.randn(20, 3)
    first, second = random_edges(20, 20, 60, 1), random_edges(20, 20, 60, 2)
    with edgefuse.patch():
        for edge_index in (first, first, first, second, second):
            layer(x, edge_index).sum().backward()
    assert len(built) == 2
    assert len(graphs) == 1


def test_the_cache_keeps_to_its_bound_and_frees_without_the_collector(built):
    edgefuse.configure(cache_bytes=500_000)
    layer, x = SAGEConv(16, 16), torch.randn(100, 16, requires_grad=True)
    held = [random_edges(100, 100, 10_000, seed) for seed in range(20)]
    gc.disable()
    try:
        with edgefuse.patch():
            for edge_index in held:
                layer(x, edge_index).sum().backward()
                layer(x, edge_index)
                assert graphs.nbytes <= 500_000
        assert 1 < sum(graph() is not None for graph in built) == len(graphs) < 5
    finally:
        gc.enable()


def test_graphs_that_the_program_dropped_do_not_pile_up(built):
    layer, x, kept = SAGEConv(3, 3), torch.randn(20, 3), random_edges(20, 20, 60, 999)
    with edgefuse.patch():
        layer(x, kept)
        for seed in range(100):
            layer(x, random_edges(20, 20, 60, seed))
        layer(x, kept)
    assert len(graphs) <= 10
    assert len(built) == 101


def test_graphs_rebuilt_at_every_step_are_learnt(built):
    layer, x = SAGEConv(3, 3), torch.randn(20, 3)
    with edgefuse.patch():
        for _ in range(5):
            for seed in range(20):
                layer(x, random_edges(20, 20, 60, seed))
    assert len(built) <= 40


def test_static_graphs_skip_the_check_but_see_torch_writes_and_new_tensors(monkeypatch):
    hashed, fingerprint = [], content.fingerprint
    monkeypatch.setattr(content, "fingerprint", lambda tensor: hashed.append(1) or fingerprint(tensor))
    layer, x, edge_index = SAGEConv(3, 3), torch.randn(20, 3), random_edges(20, 20, 60)
    with edgefuse.patch(static_graphs=True):
        for _ in range(4):
            layer(x, edge_index)
        assert len(hashed) == 2  # its two rows, once
        edge_index[0].fill_(1)
        changed = layer(x, edge_index)
        fresh = [layer(x, random_edges(20, 20, 60, seed)) for seed in range(20)]
    torch.testing.assert_close(changed, layer(x, edge_index))
    torch.testing.assert_close(fresh, [layer(x, random_edges(20, 20, 60, seed)) for seed in range(20)])


def test_a_fingerprint_is_of_the_values_and_leaves_the_tensor_resizable():
    values = torch.arange(1.0, 101.0)
    spread = torch.stack([values, values * 0], 1)[:, 0]
    negated = torch.complex(values, -values).conj().imag
    equal = [values, torch.cat([values[:3], values])[3:], torch.nn.Parameter(values), spread, negated]
    others = [-values, values[:-1], values.flip(0), values.view(torch.int32), values[:0]]
    assert len(set(map(content.fingerprint, equal))) == 1
    assert len(set(map(content.fingerprint, [values, *others]))) == 1 + len(others)
    assert content.fingerprint(negated[:1]) == content.fingerprint(values[:1])
    assert values.resize_(1000)[99] == 100


def test_a_block_keeps_graphs_for_the_next_and_unpatch_frees_them(built):
    layer, x, edge_index = SAGEConv(3, 3), torch.randn(20, 3), random_edges(20, 20, 60)
    for _ in range(3):
        with edgefuse.patch():
            layer(x, edge_index)
    edgefuse.unpatch()
    assert [graph() for graph in built] == [None]


def test_static_graphs_still_check_tensors_that_count_no_writes():
    layer, x = SAGEConv(3, 3), torch.randn(20, 3)
    with torch.inference_mode():
        edge_index = random_edges(20, 20, 60)
        with edgefuse.patch(static_graphs=True):
            layer(x, edge_index)
            out = layer(x, edge_index.copy_(random_edges(20, 20, 60, 1)))
        torch.testing.assert_close(out, layer(x, edge_index))


def test_a_list_of_held_graphs_takes_a_corner_but_each_layers_own_graph_stays(built, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_ORPHAN_BYTES", 0)
    held, x = [random_edges(20, 20, 600, seed) for seed in range(30)], torch.randn(20, 3)
    layers = [SAGEConv(3, 3) for _ in held]
    with edgefuse.patch():
        for edge_index in held:
            layers[0](x, edge_index)
        assert len(graphs) < 10
        for _ in range(3):
            built.clear()
            for layer, edge_index in zip(layers, held, strict=True):
                layer(x, edge_index)
    assert built == []


def test_the_users_tensors_can_still_be_resized():
    tensors = torch.rand(600, 256).round(), random_edges(600, 600, 5000), torch.rand(5000)
    with edgefuse.patch():
        GCNConv(256, 64)(*tensors)
        GraphConv(256, 64)(*tensors)
    assert [tensor.untyped_storage().resizable() for tensor in tensors] == [True] * 3
