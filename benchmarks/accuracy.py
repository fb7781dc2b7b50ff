"""Accuracy: Kipf and Welling's GCN on a public Planetoid split, patched and stock, over ten seeds."""

import statistics

import torch
from torch.nn import functional
from torch_geometric.nn import GCNConv

import edgefuse
from benchmarks import graphs, results
from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import Net, step
from edgefuse.graph.generators import Labelled


def train(data: Labelled, masks: tuple[torch.Tensor, torch.Tensor], seed: int) -> tuple[list[float], float]:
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


def main() -> None:
    options, cases = results.parser(__doc__, ("Cora",)).parse_args(), []
    results.print_heading("Graph", "Stock", "Patched", "Largest gap in loss, seed 0", "Over all seeds")
    for name in options.graphs:
        data, masks = datasets.load(name, graphs.dataset_root(name))
        assert masks is not None
        stock = [train(data, masks, seed) for seed in range(10)]
        with edgefuse.patch():
            patched = [train(data, masks, seed) for seed in range(10)]
        gaps = [
            max(abs(a - b) for a, b in zip(s[0], p[0], strict=True))
            for s, p in zip(stock, patched, strict=True)
        ]
        scores = [[100 * run[1] for run in runs] for runs in (stock, patched)]
        means = (f"{statistics.mean(side):.1f} ± {statistics.stdev(side):.1f}" for side in scores)
        results.print_row(name, *means, f"{gaps[0]:.1e}", f"{max(gaps):.1e}")
        cases.append({"graph": name, "stock": scores[0], "patched": scores[1], "gaps": gaps})
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
