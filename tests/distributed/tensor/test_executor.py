"""The sharded executor runs the same graphs as the eager one, fused."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data
from torch_geometric.nn import ChebConv, GCN2Conv, GCNConv, GINEConv, MessagePassing, TAGConv

import edgefuse
from edgefuse.core import watch
from edgefuse.distributed import shard
from tests.distributed.workers import on_workers
from tests.support import random_edges

N, E, W = 30, 300, 12


class Waves(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return F.gelu(x_i - x_j) + F.mish(x_j) * x_i.sin() + x_j.erf() * (x_i * x_j).cos()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(W))
        self.waves = Waves(aggr="mean")
        self.gine = GINEConv(nn.Linear(W, W), train_eps=True, edge_dim=3)
        self.gcn2 = GCN2Conv(W, 0.2, 0.5, 1)
        self.tag = TAGConv(W, 4)
        self.cheb = ChebConv(4, 6, 3)

    def forward(self, data):
        first = self.waves(data.x + self.shift, data.edge_index)
        second = self.gine(first, data.edge_index, data.edge_attr).tanh()
        third = self.tag(self.gcn2(second, first, data.edge_index), data.edge_index)
        return self.cheb(third, data.edge_index).square().mean()


def methods_after_a_step(mesh):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    edgefuse.report(reset=True)
    model, data = Model(), Data(torch.randn(N, W), random_edges(N, N, E), torch.randn(E, 3))
    stock = copy.deepcopy(model)
    (loss := stock(data)).backward()
    with shard(data, model, torch.optim.SGD(model.parameters(), lr=0.0), mesh=mesh) as job:
        torch.testing.assert_close(job.step(model), loss.item())
    torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (model, stock)))
    return [(layer.method.split(" at ")[0], layer.made_real) for layer in edgefuse.report().layers]


def on_both_meshes():
    methods = methods_after_a_step("2x1")
    methods_after_a_step("1x2")
    return methods


def test_table_ops_and_graph_builders_equal_stock_and_stay_fused():
    assert on_workers(2, on_both_meshes)[0] == [
        ("its own code, with its messages fused", {}),
        ("sums relu(x_j + edge_attr)", {}),
        ("aggregates and mixes with x_0", {}),
        ("projects, then aggregates 3 times", {}),
        ("aggregates 2 times", {}),
    ]


def test_sums_of_input_features_are_kept_but_never_stale(monkeypatch):
    data = Data(torch.randn(N, 4), random_edges(N, N, E))
    conv = GCNConv(4, 16)
    edges = []
    monkeypatch.setattr(watch, "after_kernel", [lambda _, topology, *__: edges.append(topology.num_edges)])

    def closure(data, scale):
        x = data.x * scale
        return conv(x, data.edge_index), x.sum(0).mul_(2), x.sum(), x.sum(dtype=torch.float64)

    expected = {scale: closure(data, scale) for scale in (1, 2)}
    counts = []
    with shard(data, conv) as job:
        for scale in (1, 1, 2, 1):
            edges.clear()
            found = job.evaluate(lambda data, scale=scale: closure(data, scale))
            counts.append(bool(edges))
            torch.testing.assert_close(found, expected[scale])
    assert counts == [True, False, True, False]
