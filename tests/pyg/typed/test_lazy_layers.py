"""A lazy layer runs stock in the call that gives it its sizes, so a checkpoint must recompute that call alike."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GATConv, GCNConv, HeteroConv, HeteroDictLinear, HeteroLinear, HGTConv, SAGEConv

import edgefuse
from tests.support import random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, WIDTH = 60, 16  # the weights are square, so that a transposed one would pass torch's check of shapes
KINDS = [("a", "cites", "a"), ("a", "quotes", "a")]
LAYERS = {
    "by key": lambda x, edges: (HeteroDictLinear(-1, WIDTH, ["a"]), {"a": x}),
    "by row": lambda x, edges: (HeteroLinear(-1, WIDTH, 3), x, torch.arange(NODES) % 3),
    "sum": lambda x, edges: (HeteroConv({kind: SAGEConv(-1, WIDTH) for kind in KINDS}), {"a": x}, edges),
    "hgt": lambda x, edges: (HGTConv(-1, WIDTH, (["a"], KINDS), 2), {"a": x}, edges),
    "gcn": lambda x, edges: (GCNConv(-1, WIDTH), x, edges[KINDS[0]]),
    "gat": lambda x, edges: (GATConv(-1, WIDTH), x, edges[KINDS[0]]),
}


def gradients(name, context):
    torch.manual_seed(0)
    x = torch.randn(NODES, WIDTH, requires_grad=True)
    layer, *given = LAYERS[name](x, {kind: random_edges(NODES, NODES, 400) for kind in KINDS})
    with context():
        for _ in range(2):
            out = checkpoint(layer, *given, use_reentrant=False)
            (out["a"] if isinstance(out, dict) else out).square().mean().backward()
    return [each.grad for each in (x, *layer.parameters()) if each.grad is not None]


@pytest.mark.parametrize("name", LAYERS)
def test_a_first_call_inside_a_checkpoint_has_stocks_gradients(name):
    torch.testing.assert_close(gradients(name, edgefuse.patch), gradients(name, contextlib.nullcontext))
    assert any(entry.kernels or entry.method for entry in edgefuse.report().layers)
