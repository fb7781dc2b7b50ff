"""A process of the demo: one side, so that its peak memory is its own, or one worker of a sharded job."""

import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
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
from edgefuse.graph.generators import communities
from edgefuse.machine.probe import own_device
from edgefuse.pyg.loaders import installation as sampling
from edgefuse.pyg.patch import patch


def _problem(options: dict[str, Any]) -> tuple[Data, Net, torch.optim.Optimizer]:
    masks = None
    if options["dataset"] is None:
        graph = communities(nodes=12_000, edges=1_000_000, inside=0.6, features=32, classes=16)
    else:
        graph, masks = datasets.load(options["dataset"], Path(options["root"]))
    train_mask, test_mask, *_ = masks or datasets.random_split(len(graph.y), options["seed"])
    data = Data(graph.x, graph.edge_index, y=graph.y, train_mask=train_mask, test_mask=test_mask)
    torch.manual_seed(options["seed"])
    classes = int(data.y.max()) + 1
    model = Net(LAYERS[options["model"]], data.x.shape[1], options["hidden"], classes, options["dropout"])
    return data, model, torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)


def _loader(data: Data, options: dict[str, Any]) -> NeighborLoader:
    graph = Data(x=data.x, edge_index=data.edge_index, y=data.y)
    return NeighborLoader(
        graph, options["fan_out"], data.train_mask, batch_size=options["batch_size"], shuffle=True
    )


def _run_epochs(
    data: Data, epochs: Iterable[int], run_epoch: Callable[[], float], send: Callable[..., None]
) -> tuple[dict[str, Any], list[float]]:
    """The figures that both kinds of run report, and the seconds of each epoch."""
    seconds = []
    losses = []
    for epoch in epochs:
        started = time.perf_counter()
        losses.append(run_epoch())
        seconds.append(time.perf_counter() - started)
        send(epoch=epoch)
    figures = {
        "graph": {"nodes": len(data.y), "edges": data.edge_index.shape[1], "features": data.x.shape[1]},
        "threads": torch.get_num_threads(),
        "epoch_seconds": statistics.median(seconds[1:] or seconds),
        "total_seconds": sum(seconds),
        "loss": losses[-1],
        "losses": losses,
    }
    return figures, seconds


def _accuracy(model: Net, data: Data) -> float:
    is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return is_right[data.test_mask].float().mean().item()


def train(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    device = own_device(options["device"])
    data, model, optimiser = _problem(options)
    is_sampled = "fan_out" in options
    borrows_sampler = is_sampled and not (options["patched"] or WITH_PYG_LIB or WITH_TORCH_SPARSE)
    if options["patched"]:
        patch()
    elif borrows_sampler:
        sampling.install_permanently()
    loader = _loader(data, options) if is_sampled else None
    data.to(device)
    model.to(device)

    def epoch() -> float:
        if loader is None:
            return step(model, optimiser, data.x, data.edge_index, data.y, data.train_mask)
        batches = (batch.to(device) for batch in loader)
        return statistics.fmean(
            step(model, optimiser, batch.x, batch.edge_index, batch.y, slice(batch.batch_size))
            for batch in batches
        )

    resident = memory.restart_peak(device)
    result, seconds = _run_epochs(data, range(options["epochs"]), epoch, send)
    result["peak_memory_bytes"] = max(0, memory.peak(device) - resident)
    with torch.no_grad():
        result["accuracy"] = _accuracy(model, data)
    if is_sampled:
        result["borrowed_sampler"] = borrows_sampler
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return result | {"gpu": gpu, "first_epoch_seconds": seconds[0], "report": report().to_dict()}


def train_sharded(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    from edgefuse.distributed import shard

    whole, model, optimiser = _problem(options)

    is_sampled = "fan_out" in options
    if is_sampled:
        patch()  # before the loader is made, which would miss pyg-lib

    def loss(data: Any) -> Tensor:
        seeds = slice(data.batch_size) if is_sampled else data.train_mask
        return torch.nn.functional.cross_entropy(model(data.x, data.edge_index)[seeds], data.y[seeds])

    def epoch() -> float:
        sent_bytes.clear()
        losses = []
        for _ in job.steps():
            losses.append(job.step(loss))
            sent_bytes.update(job.traffic)
        return statistics.fmean(losses)

    resident = memory.restart_peak()
    events: list[dict[str, Any]] = []
    sent_bytes: Counter[str] = Counter()  # in the last epoch
    source = _loader(whole, options) if is_sampled else whole
    given = {name: options[name] for name in ("mesh", "seed", "drills", "log")}
    with shard(source, model, optimiser, on_event=events.append, **given) as job:
        result, seconds = _run_epochs(whole, job.epochs(options["epochs"]), epoch, send)
        if is_sampled:
            result |= {"parts": job.parts, "steps_per_epoch": job.steps_per_epoch}
        return result | {
            "peak_memory_bytes": max(0, memory.peak() - resident),
            "mesh": job.mesh,
            "longest_epoch_seconds": max(seconds[1:] or seconds),
            "sent_bytes": dict(sent_bytes),
            "events": [each for each in events if each["kind"] in ("fault", "resumed")],
            "accuracy": job.evaluate(lambda data: _accuracy(model, whole if is_sampled else data)),
        }


if __name__ == "__main__":
    if "mesh" in json.loads(sys.argv[1]):
        subprocesses.serve(train_sharded)
    else:  # a thread that watched the parent would make dropout run stock
        subprocesses.serve(train, exits_with_parent=False)
