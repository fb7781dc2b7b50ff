"""Which calls on a device are large enough for our kernels."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import edgefuse
from edgefuse.pyg import break_even, gpu_sizes, layers  # noqa: F401, as it fills the registry
from edgefuse.pyg.registry import FAST_PATHS
from tests.support import only_entry, random_edges

EDGES = random_edges(30, 30, 200)


@pytest.fixture
def limit_at(unforced, monkeypatch):
    """Sets the limit to a share of the steps that a layer of this kind takes on `EDGES`."""

    def set_limit(kind, width, share):
        steps = FAST_PATHS[kind].break_even.steps_on_gpu(EDGES.shape[1], width)
        monkeypatch.setattr(break_even, "MIN_STEPS_ON_GPU", steps * share)

    return set_limit


def is_accelerated(layer, x, edge_index):
    edgefuse.report(reset=True)
    layer(x, edge_index)
    return only_entry().accelerated


@pytest.mark.parametrize(("kind", "wanted"), [(GCNConv, False), (GATConv, False), (SAGEConv, True)])
def test_a_wide_input_counts_only_where_stock_gathers_it(kind, wanted, limit_at):
    limit_at(kind, 500, 0.25)
    layer, x = kind(500, 4).to(EDGES.device), torch.randn(30, 500)
    with edgefuse.patch():
        assert [is_accelerated(layer, x, EDGES) for _ in range(5)] == [wanted] * 5


def test_a_graph_of_middling_size_must_recur(limit_at):
    limit_at(GCNConv, 8, 0.9)
    layer, x, graph = GCNConv(8, 8).to(EDGES.device), torch.randn(30, 8), EDGES.clone()
    with edgefuse.patch():
        assert not any(is_accelerated(layer, x, EDGES.clone()) for _ in range(6))
        assert only_entry().fallbacks == {gpu_sizes.NEW: 1}
        assert [is_accelerated(layer, x, graph) for _ in range(5)] == [False, False, False, True, True]


@pytest.mark.parametrize("earlier_calls", range(4))
def test_a_checkpoint_recomputes_as_it_first_ran(earlier_calls, limit_at):
    limit_at(GCNConv, 8, 0.9)
    layer, graph = GCNConv(8, 8).to(EDGES.device).double(), EDGES.clone()
    x = torch.randn(30, 8).double().requires_grad_()
    stock = torch.autograd.grad(layer(x, graph).square().sum(), x)
    with edgefuse.patch():
        for _ in range(earlier_calls):
            layer(x, graph)
        out = checkpoint(layer, x, graph, use_reentrant=False)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), x), stock)
