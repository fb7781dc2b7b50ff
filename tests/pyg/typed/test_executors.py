"""Plans and sharded jobs have no product by type. They record or shard each typed layer's own code."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import HeteroConv, HGTConv, RGCNConv, SAGEConv, to_hetero

import edgefuse
from edgefuse.distributed import shard
from tests import machines
from tests.support import random_edges

pytestmark = pytest.mark.cpu_kernels

N = 30
KINDS = [("a", "to", "a"), ("a", "from", "a")]
LAYERS = {
    "RGCNConv": lambda: RGCNConv(8, 8, 2),
    "HGTConv": lambda: HGTConv(8, 8, (["a"], KINDS), 2),
    "HeteroConv": lambda: HeteroConv({kind: SAGEConv(8, 8) for kind in KINDS}),
    "to_hetero": lambda: to_hetero(Single(), (["a"], KINDS)),
}


class Single(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(8, 8)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.conv = LAYERS[name]()

    def forward(self, x, edge_index, edge_type):
        if isinstance(self.conv, RGCNConv):
            return self.conv(x, edge_index, edge_type)
        return self.conv({"a": x}, dict.fromkeys(KINDS, edge_index))["a"]


def graph():
    return Data(torch.randn(N, 8), random_edges(N, N, 200), edge_type=torch.arange(200) % 2)


@pytest.mark.parametrize("name", LAYERS)
def test_a_sharded_step_has_stocks_gradients(name):
    data = graph()
    model = Model(name)
    stock = copy.deepcopy(model)
    stock(data.x, data.edge_index, data.edge_type).square().mean().backward()
    with edgefuse.patch(), shard(data, model, torch.optim.SGD(model.parameters(), lr=0.0), mesh="1x1") as job:
        job.step(lambda part: model(part.x, part.edge_index, part.edge_type).square().mean())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, stock)))


@pytest.mark.parametrize("name", ["RGCNConv", "HeteroConv", "to_hetero"])
def test_a_plan_follows_new_features(name):
    data = graph()
    model = Model(name).eval()
    with edgefuse.patch():
        plan = edgefuse.freeze(model, data.x, data.edge_index, data.edge_type)
    x = torch.randn(N, 8)
    torch.testing.assert_close(plan(x), model(x, data.edge_index, data.edge_type))


def test_a_profile_counts_the_products_by_type():
    machines.install()
    data = graph()
    model = Model("RGCNConv")
    with edgefuse.patch(), edgefuse.profile() as profile:
        model(data.x, data.edge_index, data.edge_type).sum().backward()
    flops = {op.op: op.flops for op in profile.ops}
    pairs = len(torch.stack([data.edge_index[1], data.edge_type]).unique(dim=1).t())
    expected = 2 * 8 * (8 * pairs + 200)
    assert flops["edgefuse typed linear"] == flops["edgefuse typed weight gradient"] == expected
