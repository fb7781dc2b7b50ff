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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import edgefuse
from benchmarks import graphs, models, results
from benchmarks.turns import Contender, take_turns, time_in_turns, wait_for_turn
from edgefuse.cli.training.model import step
from edgefuse.core import memory

_OURS = ("patch", "run")
_MAX_TUNING_EPOCHS = 100
_MAX_TUNING_SECONDS = 60
_MAX_EDGES_SIDE_BY_SIDE = 5_000_000  # with more, PyG's own processes do not fit in memory together


def measure(
    contenders: Sequence[str], graph: str, model: str, hidden: int, device: str = "cpu", dgl: str = ""
) -> dict[str, Any]:
    """Each one's figures, from a fresh process with nothing stored; None if it ran out of memory.

    The contenders are "stock", "csr", "compile", "patch" (a bare call of it), "run" (`edgefuse run`) and
    "dgl", whose interpreter is `dgl`. They take turns, but for those that need all the memory.
    """
    is_large = graphs.labelled(graph).edge_index.shape[1] > _MAX_EDGES_SIDE_BY_SIDE
    alone = [name for name in contenders if is_large and name not in (*_OURS, "dgl")]
    together = [name for name in contenders if name not in alone]
    runs = {}
    for group in (*([name] for name in alone), together):
        with ExitStack() as stack:
            processes = {}
            for name in group:
                if name == "dgl":
                    path = stack.enter_context(_stored(graph))
                    arguments = ["-m", "benchmarks.dgl_peer", path, model, str(hidden), str(models.HEADS)]
                    processes[name] = Contender(arguments, stack, dgl, **_dgl_variables())
                else:
                    launcher = ["-m", "edgefuse", "run"] if name == "run" else []
                    processes[name] = Contender(
                        [*launcher, __file__, name, graph, model, str(hidden), device], stack
                    )
            take_turns(list(processes.values()))
            runs |= {name: process.result() for name, process in processes.items()}
    return {name: runs[name] for name in contenders}


@contextmanager
def _stored(graph: str) -> Iterator[str]:
    """The path of a file that holds the graph, for DGL."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "graph.npz")
        np.savez(path, **{name: tensor.numpy() for name, tensor in vars(graphs.labelled(graph)).items()})
        yield path


def _dgl_variables() -> dict[str, str]:
    return {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": str(torch.get_num_threads())}


def in_dgl(python: str, script: str, graph: str, *arguments: str) -> dict[str, Any]:
    """The JSON that a script of this folder prints last in DGL's environment, given a file of the graph."""
    with _stored(graph) as path:
        command = [python, Path(__file__).with_name(script), path, *arguments]
        environment = os.environ | _dgl_variables()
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
        timed = time_in_turns(epoch, lambda seconds: len(warm_up) + len(seconds) < steps)
    else:
        while contender in _OURS and _needs_warm_up(warm_up):
            warm_up.append(epoch())
        compiled_before = 0
        while contender == "compile" and _compiled_graphs() > compiled_before:
            compiled_before = _compiled_graphs()
            warm_up.append(epoch())  # a batch of a new size compiles again
        timed = time_in_turns(epoch)
    return {
        "seconds": statistics.median(timed),
        "warm_up": warm_up,
        "peak": memory.peak(device) - resident,
        "process_peak": memory.peak(),
        "losses": losses[:3],
        "report": str(edgefuse.report()),
    }


def _compiled_graphs() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _needs_warm_up(seconds: list[float]) -> bool:
    if len(seconds) >= _MAX_TUNING_EPOCHS or sum(seconds[1:]) > _MAX_TUNING_SECONDS:
        return False
    return len(seconds) < 4 or results.is_tuning()


def limit_memory() -> None:
    """Makes an allocation fail before the system runs out of memory and kills another process."""
    if sys.platform == "linux":
        psutil.Process().rlimit(psutil.RLIMIT_DATA, (psutil.virtual_memory().available * 2 // 3,) * 2)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[5] == "cpu":
        limit_memory()
    print(json.dumps(_train(*sys.argv[1:4], int(sys.argv[4]), torch.device(sys.argv[5]))))
