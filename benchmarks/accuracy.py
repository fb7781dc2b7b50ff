"""Accuracy: the published GCN and GAT recipes on a public Planetoid split, patched and stock, over ten seeds.

`--graphs MUTAG` trains GIN on those molecules instead, where each seed tests another tenth of them.
`--graphs Computers` trains SAGE on sampled batches, with a random split. Stock needs pyg-lib for that.
"""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader, NeighborLoader
from torch_geometric.nn import MLP, GATConv, GCNConv, GINConv, GraphSAGE, global_add_pool

import edgefuse
from benchmarks import graphs, results
from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import Net, step
from edgefuse.graph.generators import Labelled

_GAT_EPOCHS = 500
_GIN_EPOCHS = 50
_SAGE_EPOCHS = 4
_SEEDS = 10

Recipe = Callable[[int], tuple[list[float], float]]


def train_gcn(data: Labelled, masks: tuple[torch.Tensor, ...], seed: int) -> tuple[list[float], float]:
    """Every step's loss, and the test accuracy after the last."""
    torch.manual_seed(seed)
    x = functional.normalize(data.x, p=1)
    model = Net(GCNConv, x.shape[1], 16, int(data.y.max()) + 1, dropout=0.5)
    groups = [
        {"params": model.conv1.parameters(), "weight_decay": 5e-4},
        {"params": model.conv2.parameters()},
    ]
    optimiser = torch.optim.Adam(groups, lr=0.01)
    losses = [
        step(model, optimiser, functional.dropout(x, 0.5), data.edge_index, data.y, masks[0])
        for _ in range(200)
    ]
    right = model.eval()(x, data.edge_index).argmax(1) == data.y
    return losses, right[masks[1]].float().mean().item()


def train_gat(data: Labelled, masks: tuple[torch.Tensor, ...], seed: int) -> tuple[list[float], float]:
    """Every step's loss, and the test accuracy at the step with the least validation loss."""
    torch.manual_seed(seed)
    x = functional.normalize(data.x, p=1)
    train_mask, test_mask, validation = masks
    first = GATConv(x.shape[1], 8, heads=8, dropout=0.6)
    second = GATConv(64, int(data.y.max()) + 1, dropout=0.6)
    model = torch.nn.ModuleList([first, second])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
    words = x.nonzero(as_tuple=True)

    def forward(x: torch.Tensor, graph: torch.Tensor) -> torch.Tensor:
        if model.training:  # dropout, drawn only where it can matter
            x = torch.zeros_like(x).index_put_(words, functional.dropout(x[words], 0.6))
        return second(functional.dropout(functional.elu(first(x, graph)), 0.6, model.training), graph)

    losses = []
    best = (float("inf"), 0.0)
    for _ in range(_GAT_EPOCHS):
        model.train()
        losses.append(step(forward, optimiser, x, data.edge_index, data.y, train_mask))
        model.eval()
        with torch.no_grad():
            out = forward(x, data.edge_index)
        right = (out.argmax(1) == data.y)[test_mask].float().mean().item()
        best = min(best, (functional.cross_entropy(out[validation], data.y[validation]).item(), right))
    return losses, best[1]


def train_gin(dataset: TUDataset, seed: int) -> tuple[list[float], float]:
    """Every step's loss, and the accuracy on the seed's fold after the last."""
    torch.manual_seed(0)
    order = torch.randperm(len(dataset))
    is_tested = torch.arange(len(dataset)) % _SEEDS == seed
    torch.manual_seed(seed)
    convs = [GINConv(MLP([inputs, 32, 32])) for inputs in (dataset.num_features, 32, 32, 32, 32)]
    head = MLP([32, 32, dataset.num_classes], norm=None, dropout=0.5)
    model = torch.nn.ModuleList([*convs, head])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _GIN_EPOCHS)

    def forward(batch: Batch) -> torch.Tensor:
        x = batch.x
        for conv in convs:
            x = conv(x, batch.edge_index).relu()
        return head(global_add_pool(x, batch.batch))

    losses = []
    loader = DataLoader(dataset[order[~is_tested]], 32, shuffle=True)
    for _ in range(_GIN_EPOCHS):
        for batch in loader:
            optimiser.zero_grad()
            loss = functional.cross_entropy(forward(batch), batch.y)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        schedule.step()
    model.eval()
    (tested,) = DataLoader(dataset[order[is_tested]], len(dataset))
    return losses, (forward(tested).argmax(1) == tested.y).float().mean().item()


def train_sampled_sage(data: Labelled, seed: int) -> tuple[list[float], float]:
    """Every step's loss on a random half of the nodes, and the accuracy on the other half after the last."""
    torch.manual_seed(seed)
    trained, tested = torch.randperm(len(data.y)).chunk(2)
    model = GraphSAGE(data.x.shape[1], 128, 2, int(data.y.max()) + 1, dropout=0.5)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    loader = NeighborLoader(Data(**vars(data)), [25, 10], trained, batch_size=512, shuffle=True)
    losses = []
    for _ in range(_SAGE_EPOCHS):
        for batch in loader:
            optimiser.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            loss = functional.cross_entropy(out, batch.y[: batch.batch_size])
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    with torch.no_grad():
        right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return losses, right[tested].float().mean().item()


def _recipes(name: str, models: list[str]) -> dict[str, Recipe]:
    if name == "MUTAG":
        return {"gin": partial(train_gin, TUDataset(graphs.dataset_root(name), name))}
    if name == "Computers":
        return {"sampled sage": partial(train_sampled_sage, graphs.labelled(name))}
    data, masks = datasets.load(name, graphs.dataset_root(name))
    assert masks is not None
    return {model: partial(_ON_NODES[model], data, masks) for model in models}


_ON_NODES = {"gcn": train_gcn, "gat": train_gat}


def main() -> None:
    parser = results.parser(__doc__, ("Cora",))
    parser.add_argument("--models", nargs="+", default=list(_ON_NODES))
    parser.add_argument("--stock-seeds", type=int, default=10, help="how many seeds to repeat with stock PyG")
    options = parser.parse_args()
    cases = []
    results.print_heading(
        "Graph", "Model", "Patched, %", "Seeds run stock", "Largest gap in a loss", "In accuracy"
    )
    recipes = ((name, *pair) for name in options.graphs for pair in _recipes(name, options.models).items())
    for name, model, recipe in recipes:
        stock = [recipe(seed) for seed in range(options.stock_seeds)]
        with edgefuse.patch():
            patched = [recipe(seed) for seed in range(_SEEDS)]
        pairs = list(zip(stock, patched, strict=False))
        gap = max(abs(a - b) for theirs, ours in pairs for a, b in zip(theirs[0], ours[0], strict=True))
        scores = [100 * run[1] for run in patched]
        accuracy_gap = max(100 * abs(theirs[1] - ours[1]) for theirs, ours in pairs)
        mean = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        results.print_row(name, model, mean, len(stock), f"{gap:.1e}", f"{accuracy_gap:.1f}")
        cases.append({"graph": name, "model": model, "patched": scores, "gap": gap})
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
