"""Mini-batch training on products-like, as PyG's examples write it. Stock needs pyg-lib to sample."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.nn import GATConv, SAGEConv, to_hetero

from benchmarks import graphs
from benchmarks.workloads.training import Workload, endless, placed, training

GRAPH = "products-like"
FEATURES = 100
HIDDEN = 256
CLASSES = 47
SEEDS = 1024


class SAGE(nn.Module):
    def __init__(self, layers: int, outputs: int = CLASSES) -> None:
        super().__init__()
        widths = [FEATURES, *[HIDDEN] * (layers - 1), outputs]
        self.convs = nn.ModuleList(map(SAGEConv, widths[:-1], widths[1:]))
        self.dropout = nn.Dropout(0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = self.dropout(conv(x, edge_index).relu())
        return self.convs[-1](x, edge_index)


class GAT(nn.Module):
    """Three layers of four heads, each beside a Linear that skips it."""

    def __init__(self, heads: int = 4, width: int = 32) -> None:
        super().__init__()
        hidden = heads * width
        self.convs = nn.ModuleList(
            [
                GATConv(FEATURES, width, heads),
                GATConv(hidden, width, heads),
                GATConv(hidden, CLASSES, heads, concat=False),
            ]
        )
        self.skips = nn.ModuleList(map(nn.Linear, (FEATURES, hidden, hidden), (hidden, hidden, CLASSES)))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, skip in zip(self.convs, self.skips, strict=True):
            x = conv(x, edge_index) + skip(x)
            if conv is not self.convs[-1]:
                x = functional.dropout(functional.elu(x), p=0.5, training=self.training)
        return x


def one_type(graph: str = GRAPH) -> Data:
    return Data(**vars(graphs.labelled(graph)))


def typed(graph: str = GRAPH) -> HeteroData:
    """The even nodes are users and the odd ones items. Each edge has a time."""
    whole = one_type(graph)
    data = HeteroData()
    names = ("user", "item")
    for source in range(2):
        data[names[source]].x = whole.x[source::2].contiguous()
        data[names[source]].y = whole.y[source::2].contiguous()
        for target in range(2):
            is_of_type = (whole.edge_index[0] % 2 == source) & (whole.edge_index[1] % 2 == target)
            store = data[names[source], "to", names[target]]
            store.edge_index = whole.edge_index[:, is_of_type] // 2
            store.time = torch.randint(1000, (store.edge_index.size(1),))
    return data


def timed_loader(data: HeteroData, **options: Any) -> NeighborLoader:
    times = torch.randint(500, 1000, (data["user"].num_nodes,))
    return NeighborLoader(data, [10, 5], "user", times, time_attr="time", **options)


def link_loader(data: Data, **options: Any) -> LinkNeighborLoader:
    return LinkNeighborLoader(data, [10, 5], data.edge_index[:, ::100], neg_sampling="binary", **options)


def _batches(loader: Callable[..., Any], *args: Any, seeds: int = SEEDS) -> Iterator[Any]:
    """The loader is made in the first step, and so under the patch."""
    yield from endless(loader(*args, batch_size=seeds, shuffle=True))


def _adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), lr=0.003)


def nodes(build: Callable[[], nn.Module], fan_outs: list[int], seeds: int = SEEDS) -> Workload:
    batches = _batches(NeighborLoader, one_type(), fan_outs, seeds=seeds)
    model = build()

    def loss() -> Tensor:
        batch = next(batches)
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        return functional.cross_entropy(out, batch.y[: batch.batch_size])

    return training(model, _adam(model), loss)


def links() -> Workload:
    batches = _batches(link_loader, one_type())
    model = SAGE(2, HIDDEN)

    def loss() -> Tensor:
        batch = next(batches)
        z = model(batch.x, batch.edge_index)
        scores = (z[batch.edge_label_index[0]] * z[batch.edge_label_index[1]]).sum(dim=-1)
        return functional.binary_cross_entropy_with_logits(scores, batch.edge_label)

    return training(model, _adam(model), loss)


def typed_with_times() -> Workload:
    data = typed()
    batches = _batches(timed_loader, data)
    model = to_hetero(SAGE(2), data.metadata())

    def loss() -> Tensor:
        batch = next(batches)
        seeds = batch["user"].batch_size
        out = model(batch.x_dict, batch.edge_index_dict)["user"][:seeds]
        return functional.cross_entropy(out, batch["user"].y[:seeds])

    return training(model, _adam(model), loss)


def inference() -> Workload:
    """One batch of a hidden layer, when a model is evaluated layer by layer over all nodes and all their edges."""
    data = one_type()
    x_all = placed(torch.randn(data.num_nodes, HIDDEN))
    structure = Data(edge_index=data.edge_index, num_nodes=data.num_nodes)
    batches = _batches(NeighborLoader, structure, [-1], seeds=4096)
    conv = placed(SAGEConv(HIDDEN, HIDDEN).eval())

    @torch.no_grad()
    def step() -> float:
        batch = next(batches)
        x = x_all[batch.n_id]
        return conv(x, batch.edge_index)[: batch.batch_size].relu().mean().item()

    return step, conv


CASES = {
    "sampled-sage": partial(nodes, partial(SAGE, 3), [15, 10, 5]),
    "sampled-gat": partial(nodes, GAT, [10, 10, 10], 512),
    "sampled-two-hops": partial(nodes, partial(SAGE, 2), [25, 10]),
    "sampled-links": links,
    "sampled-typed": typed_with_times,
    "sampled-inference": inference,
}
