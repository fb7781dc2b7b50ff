"""Which calls on a device are large enough for our kernels."""

import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import edgefuse
from edgefuse.pyg import break_even, layers  # noqa: F401, as it fills the registry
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
        assert is_accelerated(layer, x, EDGES) == wanted


@pytest.mark.parametrize(("kind", "wanted"), [(GCNConv, [True, True]), (SAGEConv, [False, True])])
def test_messages_with_no_gradient_count_half(kind, wanted, limit_at):
    limit_at(kind, 8, 0.9)
    layer, x = kind(8, 8).to(EDGES.device), torch.randn(30, 8)
    with edgefuse.patch():
        assert [is_accelerated(layer, x.requires_grad_(each), EDGES) for each in (False, True)] == wanted
