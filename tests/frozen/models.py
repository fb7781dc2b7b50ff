"""Models for the tests of plans, on one small graph with a hub, duplicates and an empty row."""

import torch
from torch import nn
from torch_geometric import nn as geometric

from tests.support import random_edges

NODES, WIDTH = 70, 12
EDGES = random_edges(NODES, NODES, 500)
BATCH = torch.arange(NODES) // 24


class Composed(nn.Module):
    """`forward(self, x, edge_index)` is the function given."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, edge_index):
        return self.function(self, x, edge_index)


class Gated(geometric.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return torch.sigmoid((x_i * x_j).sum(-1, keepdim=True)) * x_j


def ready(model):
    """In eval mode, with no parameter or statistic at its neutral start."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor) / 2)
    return model.eval()


def layer(conv, *more):
    return Composed(lambda self, x, edges: self.conv(x, edges, *more), conv=conv)


def mixed():
    """One of each kind of step."""
    return Composed(
        lambda self, x, edges: self.last(
            self.norm(torch.cat([self.gat(x, edges), self.sage(x, edges).relu(), self.gated(x, edges)], 1)),
            edges,
        ).log_softmax(1),
        gat=geometric.GATConv(WIDTH, 5, heads=3),
        sage=geometric.SAGEConv(WIDTH, 20, "max"),
        gated=Gated(),
        norm=nn.LayerNorm(35 + WIDTH),
        last=geometric.GCNConv(35 + WIDTH, 9),
    )
