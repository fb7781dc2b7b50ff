"""One side of the demo, in a process of its own so that its peak memory is its own.

It takes its options as JSON in `argv[1]`, and writes one JSON event a line.
"""

import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from edgefuse.cli.training import datasets
from edgefuse.cli.training.model import LAYERS, Net, step
from edgefuse.core import memory
from edgefuse.core.report import report
from edgefuse.graph.generators import communities
from edgefuse.pyg.patching import patch


def train(options: dict[str, Any], on_epoch: Callable[[], None]) -> dict[str, Any]:
    if options["dataset"] is None:
        data, masks = communities(nodes=12_000, edges=1_000_000, inside=0.6, features=32, classes=16), None
    else:
        data, masks = datasets.load(options["dataset"], Path(options["root"]))
    train_mask, test_mask, *_ = masks or datasets.random_split(len(data.y), options["seed"])
    torch.manual_seed(options["seed"])
    model = Net(
        LAYERS[options["model"]],
        data.x.shape[1],
        options["hidden"],
        int(data.y.max()) + 1,
        options["dropout"],
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    if options["patched"]:
        patch()

    resident, seconds, losses = memory.restart_peak(), [], []
    for _ in range(options["epochs"]):
        started = time.perf_counter()
        losses.append(step(model, optimiser, data.x, data.edge_index, data.y, train_mask))
        seconds.append(time.perf_counter() - started)
        on_epoch()
    peak = memory.peak()
    with torch.no_grad():
        right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    return {
        "graph": {"nodes": len(data.y), "edges": data.edge_index.shape[1], "features": data.x.shape[1]},
        "threads": torch.get_num_threads(),
        "epoch_seconds": statistics.median(seconds[1:] or seconds),
        "first_epoch_seconds": seconds[0],
        "total_seconds": sum(seconds),
        "peak_memory_bytes": max(0, peak - resident),
        "loss": losses[-1],
        "losses": losses,
        "accuracy": right[test_mask].float().mean().item(),
        "report": report().to_dict(),
    }


def main() -> None:
    events = sys.stdout

    def send(**event: Any) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            send(result=train(json.loads(sys.argv[1]), lambda: send(epoch=True)))
    except Exception as error:  # the parent shows it as one line
        send(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
