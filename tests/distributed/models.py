"""Graphs, models and training runs that the tests of sharding share."""

import os

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv, TransformerConv

from edgefuse.cli.training.model import LAYERS, Net
from edgefuse.distributed import shard
from edgefuse.graph.generators import communities

KINDS = {
    "gcn": GCNConv,
    "sage": SAGEConv,
    "gat": lambda i, o: GATConv(
        i, o, heads=2, concat=False, dropout=float(os.environ.get("ATTENTION_DROPOUT", 0))
    ),
    "gatv2": lambda i, o: GATv2Conv(i, o, heads=2, concat=False),
    "transformer": TransformerConv,
    "max": lambda i, o: SAGEConv(i, o, "max"),
    "gin": LAYERS["gin"],
}


def rank():
    return int(os.environ.get("RANK", 0))


def graph(nodes=600, edges=6000, features=6):
    """Its last ten nodes are isolated."""
    made = communities(nodes - 10, edges, 0.8, features, 4)
    x, y = torch.cat([made.x, made.x[:10]]), torch.cat([made.y, made.y[:10]])
    return Data(x=x, edge_index=made.edge_index, y=y, train_mask=torch.arange(nodes) % 3 != 0)


def build(kind, data, dropout=0.0, hidden=16):
    torch.manual_seed(0)
    model = Net(KINDS[kind], data.x.shape[1], hidden, int(data.y.max()) + 1, dropout)
    return model, torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)


def loss_of(model: nn.Module):
    def loss(data):
        return functional.cross_entropy(
            model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask]
        )

    return loss


def plain_losses(kind, data, steps):
    model, optimiser = build(kind, data)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        losses.append(loss_of(model)(data))
        losses[-1].backward()
        optimiser.step()
    return [loss.item() for loss in losses]


def sharded_losses(kind, data, steps, dropout=0.0, source=None, **options):
    model, optimiser = build(kind, data, dropout)
    with shard(source or data, model, optimiser, **options) as job:
        return [job.step(loss_of(model)) for _ in job.steps(steps)]
