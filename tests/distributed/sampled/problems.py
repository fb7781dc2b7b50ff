"""Small sampled problems, written as their users would: a loader, a model and a closure."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader, LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GIN, GraphSAGE, SAGEConv, global_add_pool, to_hetero

import edgefuse
from edgefuse.distributed import shard


@dataclass
class Problem:
    loader: object
    model: nn.Module
    loss: Callable

    def __post_init__(self):
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=0.01, weight_decay=0.01)

    def start(self, **options):
        return shard(self.loader, self.model, self.optimiser, **options)

    def state(self):
        return torch.cat([each.flatten().double() for each in self.model.state_dict().values()]).tolist()

    def run(self, steps, **options):
        with self.start(**options) as job:
            return [job.step(self.loss) for _ in job.steps(steps)]


def graph(nodes=600, width=8):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(nodes, width, generator=generator)
    uniform = torch.rand(2, nodes * 8, generator=generator)
    edge_index = (torch.stack([uniform[0] ** 3, uniform[1]]) * nodes).long()  # low sources are hubs
    return Data(x, edge_index, y=x[:, :3].argmax(1), train_mask=torch.arange(nodes) % 4 == 0)


def typed_graph():
    plain = graph()
    data = HeteroData()
    data["paper"].update({"x": plain.x, "y": plain.y})
    data["author"].x = plain.x[:200, :5].clone()
    data["paper", "cites", "paper"].edge_index = plain.edge_index
    writes = torch.stack([plain.edge_index[0] % 200, plain.edge_index[1]])
    data["author", "writes", "paper"].edge_index = writes
    data["paper", "by", "author"].edge_index = writes.flip(0)
    return data


def begin():
    edgefuse.patch()
    torch.manual_seed(0)


def nodes(data=None, fan_outs=(4, 3), dropout=0.5, norm="batch_norm", **options):
    """An epoch has two batches of 64 seeds, and one of 22."""
    begin()
    data = graph() if data is None else data
    options = {"batch_size": 64, "shuffle": True, "input_nodes": data.train_mask} | options
    model = GraphSAGE(data.num_features, 16, 2, 3, dropout=dropout, norm=norm)

    def loss(batch):
        return F.cross_entropy(
            model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size]
        )

    return Problem(NeighborLoader(data, list(fan_outs), **options), model, loss)


def links(data=None):
    begin()
    data = graph() if data is None else data
    seeds = data.edge_index[:, :300]
    loader = LinkNeighborLoader(data, [3, 3], seeds, neg_sampling="binary", batch_size=128, shuffle=True)
    model = GraphSAGE(8, 16, 2, dropout=0.2)

    def loss(batch):
        sources, targets = model(batch.x, batch.edge_index)[batch.edge_label_index]
        return F.binary_cross_entropy_with_logits((sources * targets).sum(1), batch.edge_label)

    return Problem(loader, model, loss)


class LazyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = SAGEConv((-1, -1), 8)
        self.second = SAGEConv((-1, -1), 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def typed(data=None):
    """Its layers are lazy, and the last one's parameters for authors get no gradient."""
    begin()
    data = typed_graph() if data is None else data
    loader = NeighborLoader(data, [3, 3], ("paper", torch.arange(150)), batch_size=64, shuffle=True)
    model = to_hetero(LazyNet(), data.metadata())

    def loss(batch):
        count = batch["paper"].batch_size
        out = model(batch.x_dict, batch.edge_index_dict)["paper"]
        return F.cross_entropy(out[:count], batch["paper"].y[:count])

    return Problem(loader, model, loss)


def molecules(count=150):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(3, 12, (count,), generator=generator).tolist()
    features = [torch.randn(size, 4, generator=generator) for size in sizes]
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = InMemoryDataset.collate(
        [Data(x, torch.randint(len(x), (2, 14), generator=generator), y=x.sum()[None]) for x in features]
    )
    return dataset


def graphs(dataset=None, norm="batch_norm", **options):
    begin()
    model = GIN(4, 8, 2, 1, norm=norm)

    def loss(batch):
        return F.mse_loss(global_add_pool(model(batch.x, batch.edge_index), batch.batch)[:, 0], batch.y)

    options = options or {"batch_size": 64, "shuffle": True}
    return Problem(DataLoader(molecules() if dataset is None else dataset, **options), model, loss)


KINDS = {"nodes": nodes, "links": links, "typed": typed, "graphs": graphs}
