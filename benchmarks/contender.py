"""One contender's training run in its own process, for the epoch, attention, scale and workload suites."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import edgefuse
from benchmarks import graphs, models, results
from benchmarks.turns import in_own_process, wait_for_turn
from edgefuse.cli.training.model import step
from edgefuse.core import memory

_OURS = ("patch", "run")
_MAX_TUNING_EPOCHS = 100
_MAX_TUNING_SECONDS = 60
_MIN_TIMED_SECONDS = 2.0
_MIN_TURN_SECONDS = 0.4
_MIN_EPOCHS = 3
_LONG_EPOCH_SECONDS = 4.0


def measure(contender: str, graph: str, model: str, hidden: int, device: str = "cpu") -> Any:
    """The figures of `_train`, from a fresh process with nothing stored; None if it ran out of memory.

    The contenders are "stock", "csr", "compile", "patch" (a bare call of it) and "run" (`edgefuse run`).
    """
    launcher = ["-m", "edgefuse", "run"] if contender == "run" else []
    return in_own_process(*launcher, __file__, contender, graph, model, str(hidden), device)


def measure_dgl(python: str, graph: str, model: str, hidden: int) -> dict[str, Any]:
    return in_dgl(python, "dgl_peer.py", graph, model, str(hidden), str(models.HEADS))


def in_dgl(python: str, script: str, graph: str, *arguments: str) -> dict[str, Any]:
    """The JSON that a script of this folder prints last in DGL's environment, given a file of the graph."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.npz"
        np.savez(path, **{name: tensor.numpy() for name, tensor in vars(graphs.labelled(graph)).items()})
        command = [python, Path(__file__).with_name(script), path, *arguments]
        environment = os.environ | {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def check_losses(runs: dict[str, Any], tolerance: float = 1e-3) -> None:
    """DGL starts from other weights, and compiled dropout draws other masks."""
    alike = {name: run["losses"] for name, run in runs.items() if run and name not in ("dgl", "compile")}
    for losses in zip(*alike.values(), strict=True):
        assert math.isclose(min(losses), max(losses), rel_tol=tolerance), f"the losses differ: {alike}"


def _train(contender: str, graph: str, kind: str, hidden: int, device: torch.device) -> dict[str, Any]:
    from torch_geometric.utils import to_torch_csr_tensor

    data = graphs.labelled(graph).to(device)
    edges = data.edge_index
    if contender == "csr":
        edges = to_torch_csr_tensor(edges.flip(0), size=len(data.y))
    torch.manual_seed(0)
    model = models.build(kind, data.x, hidden, int(data.y.max()) + 1, cached=contender == "csr").to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    forward = torch.compile(model) if contender == "compile" else model
    figures = time_steps(lambda: step(forward, optimiser, data.x, edges, data.y), contender, device)
    if contender in _OURS:
        assert all(layer.accelerated and not layer.fallbacks for layer in edgefuse.report().layers), (
            edgefuse.report()
        )
    return figures | {"edges": data.edge_index.shape[1]}


def time_steps(
    train: Callable[[], float], contender: str, device: torch.device, steps: int | None = None
) -> dict[str, Any]:
    """Times a training step that returns its loss. The first step's time includes that of patching.

    It waits for tuning and compiling to end. Given `steps`, it takes just so many, and the first half warm up.
    """
    losses: list[float] = []

    def epoch() -> float:
        started = time.perf_counter()
        losses.append(train())
        return time.perf_counter() - started

    wait_for_turn()
    started = time.perf_counter()
    if contender == "patch":
        edgefuse.patch()
    patching = time.perf_counter() - started
    resident = memory.restart_peak(device)
    warm_up = [patching + epoch()]
    if steps:
        warm_up += [epoch() for _ in range(1, steps // 2)]
        timed = _time_in_turns(epoch, lambda seconds: len(warm_up) + len(seconds) < steps)
    else:
        while contender in _OURS and _needs_warm_up(warm_up):
            warm_up.append(epoch())
        compiled_before = 0
        while contender == "compile" and _compiled_graphs() > compiled_before:
            compiled_before = _compiled_graphs()
            warm_up.append(epoch())  # a batch of a new size compiles again
        timed = _time_in_turns(epoch, _needs_timing)
    return {
        "seconds": statistics.median(timed),
        "warm_up": warm_up,
        "peak": memory.peak(device) - resident,
        "process_peak": memory.peak(),
        "losses": losses[:3],
        "report": str(edgefuse.report()),
    }


def _time_in_turns(epoch: Callable[[], float], needs_more: Callable[[list[float]], bool]) -> list[float]:
    seconds: list[float] = []
    end_of_turn = 0.0
    while not seconds or needs_more(seconds):
        if time.perf_counter() >= end_of_turn:
            wait_for_turn()
            end_of_turn = time.perf_counter() + _MIN_TURN_SECONDS
        seconds.append(epoch())
    return seconds


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _needs_warm_up(seconds: list[float]) -> bool:
    if len(seconds) >= _MAX_TUNING_EPOCHS or sum(seconds[1:]) > _MAX_TUNING_SECONDS:
        return False
    return len(seconds) < 4 or results.is_tuning()


def _needs_timing(seconds: list[float]) -> bool:
    least = 2 if seconds[0] > _LONG_EPOCH_SECONDS else _MIN_EPOCHS
    return len(seconds) < least or sum(seconds) < _MIN_TIMED_SECONDS


def limit_memory() -> None:
    """Makes an allocation fail before the system runs out of memory and kills another process."""
    if sys.platform == "linux":
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (psutil.virtual_memory().available * 2 // 3,) * 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[5] == "cpu":
        limit_memory()
    print(json.dumps(_train(*sys.argv[1:4], int(sys.argv[4]), torch.device(sys.argv[5]))))
