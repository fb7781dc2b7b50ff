"""Accuracy: the published GCN and GAT recipes on a public Planetoid split, patched and stock, over ten seeds."""

import itertools
import statistics

import torch
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv

import edgefuse
from benchmarks import graphs, results
from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import Net, step
from edgefuse.graph.generators import Labelled

_GAT_EPOCHS = 500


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


def main() -> None:
    recipes = {"gcn": train_gcn, "gat": train_gat}
    parser = results.parser(__doc__, ("Cora",))
    parser.add_argument("--models", nargs="+", default=list(recipes))
    parser.add_argument("--stock-seeds", type=int, default=10, help="how many seeds to repeat with stock PyG")
    options = parser.parse_args()
    cases = []
    results.print_heading(
        "Graph", "Model", "Patched, %", "Seeds run stock", "Largest gap in a loss", "In accuracy"
    )
    for name, model in itertools.product(options.graphs, options.models):
        data, masks = datasets.load(name, graphs.dataset_root(name))
        assert masks is not None
        stock = [recipes[model](data, masks, seed) for seed in range(options.stock_seeds)]
        with edgefuse.patch():
            patched = [recipes[model](data, masks, seed) for seed in range(10)]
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
