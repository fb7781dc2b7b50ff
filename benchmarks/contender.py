"""One contender's training run, in a process of its own."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from typing import Any

import psutil
import torch
from torch_geometric.utils import to_torch_csr_tensor

import edgefuse
from benchmarks import graphs, models, results
from edgefuse.cli.training import memory
from edgefuse.cli.training.model import step

_MOST_TUNING_EPOCHS = 100
_SECONDS, _FEWEST_EPOCHS = 3.0, 3


def measure(contender: str, graph: str, model: str, hidden: int) -> dict[str, Any] | None:
    """The figures of `_train`, from a fresh process with nothing stored; None if it ran out of memory."""
    command = [sys.executable, "-m", "benchmarks.contender", contender, graph, model, str(hidden)]
    with tempfile.TemporaryDirectory() as cache:
        run = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"EDGEFUSE_CACHE_DIR": cache}
        )
    if run.returncode == -9 or "can't allocate memory" in run.stderr:
        return None
    if run.returncode:
        raise RuntimeError(f"{contender} failed on {graph}:\n{run.stderr}")
    return json.loads(run.stdout.splitlines()[-1])


def check_losses(runs: dict[str, Any]) -> None:
    ours = runs["edgefuse"]["losses"]
    for name, run in runs.items():
        same = run is None or all(
            math.isclose(a, b, rel_tol=1e-3) for a, b in zip(run["losses"], ours, strict=True)
        )
        assert same, f"the losses of {name} and edgefuse differ: {run['losses']}, {ours}"


def _train(contender: str, graph: str, kind: str, hidden: int) -> dict[str, Any]:
    data = graphs.labelled(graph)
    edges = data.edge_index
    if contender == "csr":
        edges = to_torch_csr_tensor(edges.flip(0), size=len(data.y))
    torch.manual_seed(0)
    model = models.build(kind, data.x, hidden, int(data.y.max()) + 1, cached=contender == "csr")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    losses: list[float] = []

    def epoch() -> float:
        started = time.perf_counter()
        losses.append(step(model, optimiser, data.x, edges, data.y))
        return time.perf_counter() - started

    resident, started = memory.restart_peak(), time.perf_counter()
    if contender == "edgefuse":
        edgefuse.patch()
    warm_up = [time.perf_counter() - started + epoch()]
    while (
        contender == "edgefuse"
        and len(warm_up) < _MOST_TUNING_EPOCHS
        and (len(warm_up) < 4 or results.is_tuning())
    ):
        warm_up.append(epoch())
    timed: list[float] = []
    while len(timed) < _FEWEST_EPOCHS or sum(timed) < _SECONDS:
        timed.append(epoch())
    if contender == "edgefuse":
        assert all(layer.accelerated and not layer.fallbacks for layer in edgefuse.report().layers)
    return {
        "seconds": statistics.median(timed),
        "warm_up": warm_up,
        "peak": memory.peak() - resident,
        "process_peak": memory.peak(),
        "edges": data.edge_index.shape[1],
        "losses": losses[:3],
        "report": str(edgefuse.report()),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.platform == "linux":  # fail an allocation, where the system would kill some process
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (psutil.virtual_memory().available,) * 2)
    print(json.dumps(_train(*sys.argv[1:4], int(sys.argv[4]))))
