"""One worker of `edgefuse demo --workers`."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.data import Data

from edgefuse.cli.training import worker
from edgefuse.core import memory, subprocesses
from edgefuse.distributed import shard


def train(options: dict[str, Any], send: Callable[..., None]) -> dict[str, Any]:
    graph, (train_mask, test_mask), model, optimiser = worker.problem(options)
    whole = Data(graph.x, graph.edge_index, y=graph.y, train_mask=train_mask, test_mask=test_mask)

    def loss(data: Any) -> Tensor:
        out = model(data.x, data.edge_index)
        return functional.cross_entropy(out[data.train_mask], data.y[data.train_mask])

    def accuracy(data: Any) -> float:
        is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
        return is_right[data.test_mask].float().mean().item()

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
        return {
            "graph": {"nodes": len(graph.y), "edges": whole.num_edges, "features": whole.num_features},
            "mesh": job.mesh,
            "threads": torch.get_num_threads(),
            "epoch_seconds": statistics.median(seconds[1:] or seconds),
            "longest_epoch_seconds": max(seconds[1:] or seconds),
            "total_seconds": sum(seconds),
            "peak_memory_bytes": max(0, memory.peak() - resident),
            "sent_bytes": job.traffic,
            "events": [each for each in events if each["kind"] in ("fault", "resumed")],
            "loss": losses[-1],
            "losses": losses,
            "accuracy": job.evaluate(accuracy),
        }


if __name__ == "__main__":
    subprocesses.serve(train)
