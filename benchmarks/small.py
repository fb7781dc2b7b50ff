"""Small and changing graphs. Stock and patched take turns in one process, from the same seeds and batches."""

import contextlib
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import APPNP, GIN, ChebConv, GATConv, GCNConv, SAGEConv, TAGConv, global_add_pool
from torch_geometric.utils import subgraph

import edgefuse
from benchmarks import graphs, results
from edgefuse.cli.training.model import Net, step

_SAMPLED_EDGES = 100_000


class Case(NamedTuple):
    model: nn.Module
    batches: Iterator[tuple[Any, ...]]  # the arguments of each step
    steps: int


class Textbook(nn.Module):
    """The recipes of the GCN and GAT papers, with dropout on the input."""

    def __init__(self, kind: str, features: int, classes: int) -> None:
        super().__init__()
        if kind == "gcn":
            self.convs = nn.ModuleList([GCNConv(features, 16), GCNConv(16, classes)])
        else:
            self.convs = nn.ModuleList(
                [GATConv(features, 8, heads=8, dropout=0.6), GATConv(64, classes, dropout=0.6)]
            )
        self.activation, self.p = (functional.relu, 0.5) if kind == "gcn" else (functional.elu, 0.6)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.activation(self.convs[0](functional.dropout(x, self.p, self.training), edge_index))
        return self.convs[1](functional.dropout(x, self.p, self.training), edge_index)


class Propagated(nn.Module):
    """The recipe of the APPNP paper, whose first layer is torch's own Linear."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.perceptron = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(features, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, classes)
        )
        self.steps = APPNP(10, 0.1)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.steps(self.perceptron(x), edge_index)


class GraphClassifier(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.gin = GIN(features, 32, num_layers=5, norm="batch_norm")
        self.head = nn.Linear(32, classes)

    def forward(self, x: Tensor, batch: Any) -> Tensor:
        return self.head(global_add_pool(self.gin(x, batch.edge_index), batch.batch))


def _citations(name: str, build: Callable[[int, int], nn.Module]) -> Case:
    data = graphs.labelled(name)
    model = build(data.x.shape[1], int(data.y.max()) + 1)
    return Case(model, itertools.repeat((functional.normalize(data.x, p=1), data.edge_index, data.y)), 50)


def _mutag() -> Case:
    dataset = TUDataset(str(graphs.dataset_root("MUTAG")), "MUTAG")
    batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(dataset, 32, shuffle=True)))
    return Case(
        GraphClassifier(dataset.num_features, 2), ((batch.x, batch, batch.y) for batch in batches), 2000
    )


def _sampled(name: str) -> Case:
    """Subgraphs induced by random nodes, with enough nodes to give `_SAMPLED_EDGES` edges."""
    data = graphs.labelled(name)
    count = int(len(data.y) * (1.15 * _SAMPLED_EDGES / data.edge_index.shape[1]) ** 0.5)

    def sample() -> tuple[Tensor, ...]:
        nodes = torch.randperm(len(data.y))[:count]
        edges, _ = subgraph(nodes, data.edge_index, relabel_nodes=True, num_nodes=len(data.y))
        return data.x[nodes], edges[:, torch.randperm(edges.shape[1])[:_SAMPLED_EDGES]], data.y[nodes]

    model = Net(SAGEConv, data.x.shape[1], 128, int(data.y.max()) + 1, dropout=0.5)
    return Case(model, (sample() for _ in itertools.count()), 60)


CASES: dict[str, Callable[[], Case]] = {
    **{
        f"{kind} on {name}": partial(_citations, name, partial(Textbook, kind))
        for name in ("Cora", "PubMed")
        for kind in ("gcn", "gat")
    },
    "appnp on Cora": partial(_citations, "Cora", Propagated),
    "sage 256 on Cora": partial(_citations, "Cora", lambda i, o: Net(SAGEConv, i, 256, o, dropout=0.5)),
    "cheb on PubMed": partial(_citations, "PubMed", lambda i, o: Net(partial(ChebConv, K=3), i, 16, o, 0.5)),
    "tag on Cora": partial(_citations, "Cora", lambda i, o: Net(TAGConv, i, 16, o, dropout=0.5)),
    "gin on MUTAG batches": _mutag,
    **{f"sage on subgraphs of {name}": lambda n=name: _sampled(n) for name in ("arxiv-like", "Tolokers")},
}


def _compare(model: nn.Module, batches: Iterator[tuple[Any, ...]], steps: int) -> dict[str, float]:
    models = {"stock": model, "patched": copy.deepcopy(model)}
    optimisers = {name: torch.optim.Adam(each.parameters(), lr=0.005) for name, each in models.items()}
    times: dict[str, list[float]] = {name: [] for name in models}
    losses: dict[str, list[float]] = {name: [] for name in models}
    for turn in range(steps // 5):
        given = list(itertools.islice(batches, 6))
        for name in sorted(models, reverse=bool(turn % 2)):
            torch.manual_seed(turn)
            with edgefuse.patch() if name == "patched" else contextlib.nullcontext():
                for at, arguments in enumerate(given):
                    started = time.perf_counter()
                    losses[name].append(step(models[name], optimisers[name], *arguments))
                    if at:  # the first step refills the caches
                        times[name].append(time.perf_counter() - started)
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    return {name: statistics.median(taken) for name, taken in times.items()} | {"gap": gap}


def main() -> None:
    parser = results.parser(__doc__, CASES)
    options = parser.parse_args()
    cases = []
    results.print_heading("Case", "Stock", "Patched", "Speed-up", "Largest gap in a loss")
    for name in options.graphs:
        torch.manual_seed(0)
        case = {"case": name, **_compare(*CASES[name]())}
        cases.append(case)
        times = (f"{case[side] * 1e3:.1f}" for side in ("stock", "patched"))
        results.print_row(name, *times, f"{case['stock'] / case['patched']:.2f}x", f"{case['gap']:.0e}")
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
