"""A script to check, which predicts links. Its argument names a fault to plant in edgefuse, where stock never goes."""

import dataclasses
import itertools
import sys

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GCNConv, GraphConv, SAGEConv

from edgefuse.pyg import registry
from edgefuse.pyg.optimisers import adam
from edgefuse.runtime import stages

FAULT = sys.argv[1]
calls = itertools.count(1)


def in_second_layer(change, change_input=lambda x: x):
    path = registry.FAST_PATHS[SAGEConv]

    def run(layer, x, edge_index, size=None):
        out, method = path.run(layer, change_input(x), edge_index, size)
        return registry.Outcome(change(out), method)

    registry.FAST_PATHS[SAGEConv] = dataclasses.replace(path, run=run)


def with_gradient_times(factor):
    return lambda x: x.detach() + (x - x.detach()) * factor


def one_row_times(factor):
    return lambda out: out * torch.ones(len(out), 1).index_fill(0, torch.tensor(7), factor)


def wrong_stage(count, wanted, nodes, run=stages._run):
    return [out * 1.01 if out.shape == (count, 1) else out for out in run(count, wanted, nodes)]


def wrong_factors(options, *rest, factors=adam._factors):
    return factors(options | {"lr": 0.0101} if options["lr"] == 0.01 else options, *rest)


match FAULT:
    case "forward":
        in_second_layer(lambda out: out * 1.002)
    case "one row":
        in_second_layer(one_row_times(2))
    case "NaN":
        in_second_layer(one_row_times(torch.nan))
    case "third step":
        in_second_layer(lambda out: out * 1.05 if torch.is_grad_enabled() and next(calls) == 3 else out)
    case "evaluation":
        in_second_layer(lambda out: out if torch.is_grad_enabled() else out * 1.01)
    case "backward":
        in_second_layer(lambda out: out, with_gradient_times(1.01))
    case "weights' gradients":
        in_second_layer(with_gradient_times(1.01), with_gradient_times(1 / 1.01))
    case "random draws":
        in_second_layer(lambda out: out + 0 * torch.rand(1))
    case "crash":
        in_second_layer(lambda out: out.no_such_method())
    case "stage":
        stages._run = wrong_stage
    case "Adam":
        adam._factors = wrong_factors


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = GCNConv(16, 32)
        self.norm = nn.BatchNorm1d(32)  # so the bias before it has a gradient that is all rounding
        self.second = SAGEConv(32, 32)
        self.third = GraphConv(32, 32, aggr="mean")

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index)).relu()
        x = self.second(x, edge_index).relu()
        x = functional.dropout(x, 0.2, self.training)
        return self.third(x, edge_index)


features = torch.randn(1500, 16)
edge_index = torch.randint(1500, (2, 45_000))
labels = (features[edge_index[0], 0] > 0).float()
model = Net()
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
while True:
    optimiser.zero_grad()
    z = model.train()(features, edge_index)
    scores = (z[edge_index[0]] * z[edge_index[1]]).sum(-1)
    loss = functional.binary_cross_entropy_with_logits(scores, labels)
    loss.backward()
    optimiser.step()
    with torch.no_grad():
        model.eval()(features, edge_index)
