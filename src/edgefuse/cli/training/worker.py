"""One side of the demo, in a process of its own so that its peak memory is its own.

It takes its options as JSON in `argv[1]`, and writes one JSON event a line.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import LAYERS, Net, step
from edgefuse.core import memory, subprocesses
from edgefuse.core.report import report
from edgefuse.graph.generators import Labelled, communities
from edgefuse.machine.probe import own_device
from edgefuse.pyg.loaders import installation as sampling
from edgefuse.pyg.patch import patch


def problem(options: dict[str, Any]) -> tuple[Labelled, tuple[Tensor, Tensor], Net, torch.optim.Optimizer]:
    if options["dataset"] is None:
        data, masks = communities(nodes=12_000, edges=1_000_000, inside=0.6, features=32, classes=16), None
    else:
        data, masks = datasets.load(options["dataset"], Path(options["root"]))
    train_mask, test_mask, *_ = masks or datasets.random_split(len(data.y), options["seed"])
    torch.manual_seed(options["seed"])
    classes = int(data.y.max()) + 1
    model = Net(LAYERS[options["model"]], data.x.shape[1], options["hidden"], classes, options["dropout"])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    return data, (train_mask, test_mask), model, optimiser


def _loader(data: Labelled, train_mask: Tensor, options: dict[str, Any]) -> NeighborLoader:
    graph = Data(x=data.x, edge_index=data.edge_index, y=data.y)
    return NeighborLoader(
        graph, options["fan_out"], train_mask, batch_size=options["batch_size"], shuffle=True
    )


def train(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    device = own_device(options["device"])
    data, (train_mask, test_mask), model, optimiser = problem(options)
    is_sampled = "fan_out" in options
    borrows_sampler = is_sampled and not (options["patched"] or WITH_PYG_LIB or WITH_TORCH_SPARSE)
    if options["patched"]:
        patch()
    elif borrows_sampler:
        sampling.install_permanently()
    loader = _loader(data, train_mask, options) if is_sampled else None
    data, model = data.to(device), model.to(device)
    train_mask, test_mask = train_mask.to(device), test_mask.to(device)

    def epoch() -> float:
        if loader is None:
            return step(model, optimiser, data.x, data.edge_index, data.y, train_mask)
        batches = (batch.to(device) for batch in loader)
        return statistics.fmean(
            step(model, optimiser, batch.x, batch.edge_index, batch.y, slice(batch.batch_size))
            for batch in batches
        )

    resident = memory.restart_peak(device)
    seconds, losses = [], []
    for _ in range(options["epochs"]):
        started = time.perf_counter()
        losses.append(epoch())
        seconds.append(time.perf_counter() - started)
        send(epoch=True)
    peak = memory.peak(device)
    with torch.no_grad():
        right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return {
        "graph": {"nodes": len(data.y), "edges": data.edge_index.shape[1], "features": data.x.shape[1]},
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "threads": torch.get_num_threads(),
        "epoch_seconds": statistics.median(seconds[1:] or seconds),
        "first_epoch_seconds": seconds[0],
        "total_seconds": sum(seconds),
        "peak_memory_bytes": max(0, peak - resident),
        "loss": losses[-1],
        "losses": losses,
        "accuracy": right[test_mask].float().mean().item(),
        "report": report().to_dict(),
    } | ({"borrowed_sampler": borrows_sampler} if is_sampled else {})


if __name__ == "__main__":
    subprocesses.serve(train, exits_with_parent=False)
