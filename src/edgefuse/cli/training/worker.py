"""A process of the demo: one side, so that its peak memory is its own, or one worker of a sharded job."""

import json
import statistics
import sys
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


def _problem(options: dict[str, Any]) -> tuple[Labelled, tuple[Tensor, Tensor], Net, torch.optim.Optimizer]:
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


def _summary(data: Labelled, seconds: list[float], losses: list[float], peak_bytes: int) -> dict[str, Any]:
    return {
        "graph": {"nodes": len(data.y), "edges": data.edge_index.shape[1], "features": data.x.shape[1]},
        "threads": torch.get_num_threads(),
        "epoch_seconds": statistics.median(seconds[1:] or seconds),
        "total_seconds": sum(seconds),
        "peak_memory_bytes": max(0, peak_bytes),
        "loss": losses[-1],
        "losses": losses,
    }


def _accuracy(model: Net, data: Any, mask: Tensor) -> float:
    is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return is_right[mask].float().mean().item()


def train(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    device = own_device(options["device"])
    data, (train_mask, test_mask), model, optimiser = _problem(options)
    is_sampled = "fan_out" in options
    borrows_sampler = is_sampled and not (options["patched"] or WITH_PYG_LIB or WITH_TORCH_SPARSE)
    if options["patched"]:
        patch()
    elif borrows_sampler:
        sampling.install_permanently()
    loader = None
    if is_sampled:
        graph = Data(x=data.x, edge_index=data.edge_index, y=data.y)
        loader = NeighborLoader(
            graph, options["fan_out"], train_mask, batch_size=options["batch_size"], shuffle=True
        )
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
    result = _summary(data, seconds, losses, memory.peak(device) - resident)
    with torch.no_grad():
        result["accuracy"] = _accuracy(model, data, test_mask)
    if is_sampled:
        result["borrowed_sampler"] = borrows_sampler
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return result | {"gpu": gpu, "first_epoch_seconds": seconds[0], "report": report().to_dict()}


def train_sharded(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    from edgefuse.distributed import shard

    graph, (train_mask, test_mask), model, optimiser = _problem(options)
    whole = Data(graph.x, graph.edge_index, y=graph.y, train_mask=train_mask, test_mask=test_mask)

    def loss(data: Any) -> Tensor:
        out = model(data.x, data.edge_index)
        return torch.nn.functional.cross_entropy(out[data.train_mask], data.y[data.train_mask])

    resident = memory.restart_peak()
    seconds, losses = [], []
    events: list[dict[str, Any]] = []
    given = {name: options[name] for name in ("mesh", "seed", "drills", "log")}
    with shard(whole, model, optimiser, on_event=events.append, **given) as job:
        for epoch in job.steps(options["epochs"]):
            started = time.perf_counter()
            losses.append(job.step(loss))
            seconds.append(time.perf_counter() - started)
            send(epoch=epoch)
        return _summary(graph, seconds, losses, memory.peak() - resident) | {
            "mesh": job.mesh,
            "longest_epoch_seconds": max(seconds[1:] or seconds),
            "sent_bytes": job.traffic,
            "events": [each for each in events if each["kind"] in ("fault", "resumed")],
            "accuracy": job.evaluate(lambda data: _accuracy(model, data, data.test_mask)),
        }


if __name__ == "__main__":
    if "mesh" in json.loads(sys.argv[1]):
        subprocesses.serve(train_sharded)
    else:  # a thread that watched the parent would make dropout run stock
        subprocesses.serve(train, exits_with_parent=False)
