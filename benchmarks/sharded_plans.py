"""Plans over several workers: two processes of one thread against one, and the prediction for more."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import edgefuse
from benchmarks import graphs, results
from edgefuse.core import memory
from edgefuse.graph.generators import Labelled

_RUNS = 8
_ROUNDS = 3


def _work(folder: Path, plan_name: str) -> None:
    """A plan's file makes one process that has it whole, and a folder of shares makes a worker."""
    for module in ("edgefuse.frozen.plan", "edgefuse.jit.builder", "llvmlite.binding"):
        importlib.import_module(module)  # a peak is counted above the imports
    before = memory.restart_peak(torch.device("cpu"))
    plan = edgefuse.load_plan(folder / plan_name)
    is_share = hasattr(plan, "input_rows")
    x = torch.from_numpy(np.load(folder / f"x-{os.environ['RANK'] if is_share else 'whole'}.npy"))
    figures = {"seconds": plan.benchmark(x, runs=_RUNS).p50, "peak": memory.peak() - before}
    sys.stdout.write(json.dumps(figures) + "\n")


def _measure(folder: Path, plan_name: str, launcher: list[str]) -> dict[str, float]:
    command = [sys.executable, *launcher, "-m", "benchmarks.sharded_plans", "--work", folder, plan_name]
    run = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True
    )
    workers = list(map(json.loads, run.stdout.splitlines()))
    return {name: max(each[name] for each in workers) for name in ("seconds", "peak")}


def _data(graph: str) -> Labelled:
    """A real graph without features gets those of arxiv-like's widths."""
    if graph not in graphs.MATRICES:
        return graphs.labelled(graph)
    if (matrix := graphs.adjacency(graph)) is None:
        raise SystemExit(f"{graph} is not under $EDGEFUSE_DATA/graphs")
    nodes = matrix.shape[0]
    return Labelled(
        torch.randn(nodes, 128), torch.from_numpy(np.stack(matrix.nonzero())).long(), torch.arange(nodes) % 40
    )


def _case(graph: str, kind: str, folder: Path) -> dict[str, Any]:
    from benchmarks import models

    data = _data(graph)
    model = models.build(kind, data.x, 128, int(data.y.max()) + 1, cached=False).eval()
    plan = edgefuse.freeze(model, data.x, data.edge_index)
    plan.save(folder / "whole")
    split = plan.split(2)
    split.save(folder / "shares")
    np.save(folder / "x-whole.npy", data.x.numpy())
    for worker in range(2):
        np.save(folder / f"x-{worker}.npy", data.x[split.input_rows(worker)].numpy())
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    rounds = [(_measure(folder, "whole", []), _measure(folder, "shares", torchrun)) for _ in range(_ROUNDS)]
    one, two = sorted(rounds, key=lambda pair: pair[0]["seconds"] / pair[1]["seconds"])[_ROUNDS // 2]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    alone = plan.estimate().seconds
    predicted = [alone / each.estimate().seconds for each in (split, plan.split(8), plan.split(64))]
    torch.set_num_threads(threads)
    return {"graph": graph, "model": kind, "one": one, "two": two, "predicted": predicted}


def main() -> None:
    parser = results.parser(__doc__, ("com-dblp", "arxiv-like"))
    parser.add_argument("--models", nargs="+", default=["gcn"], choices=["gcn", "sage", "gat"])
    options = parser.parse_args()
    results.print_heading(
        "Graph",
        "Model",
        "One, ms",
        "Two, ms",
        "Speed-up",
        "Peak MB, one / each of two",
        "Predicted for 2, 8, 64",
    )
    cases = []
    for graph in options.graphs:
        for kind in options.models:
            with tempfile.TemporaryDirectory() as folder:
                cases.append(case := _case(graph, kind, Path(folder)))
            runs = (case["one"], case["two"])
            speed_up = f"{runs[0]['seconds'] / runs[1]['seconds']:.2f}x"
            predicted = ", ".join(f"{each:.1f}x" for each in case["predicted"])
            results.print_row(
                graph, kind, *map(results.milliseconds, runs), speed_up, results.peaks(*runs), predicted
            )
    results.save(options.json, cases)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        _work(Path(sys.argv[2]), sys.argv[3])
    else:
        main()
