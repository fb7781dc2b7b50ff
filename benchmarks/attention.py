"""Attention suite: 4 heads of 16 and then one head, patched against stock PyG and, if given, DGL."""

import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import graphs, results
from benchmarks.contender import check_losses, measure
from benchmarks.models import ATTENTION, HEADS

_HIDDEN = 64


def _dgl(python: str, graph: str, model: str) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.npz"
        np.savez(path, **{name: tensor.numpy() for name, tensor in vars(graphs.labelled(graph)).items()})
        command = [python, Path(__file__).with_name("dgl_peer.py"), path, model, str(_HIDDEN), str(HEADS)]
        environment = os.environ | {"DGLBACKEND": "pytorch", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = results.parser(__doc__, ("Computers", "Tolokers", "arxiv-like"))
    parser.add_argument(
        "--models", nargs="+", default=list(ATTENTION), help="also gated, appnp, appnp-layer and lightgcn"
    )
    parser.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment with DGL")
    options, cases = parser.parse_args(), []
    for name in options.graphs:
        graphs.labelled(name)
    results.print_heading(
        "Graph", "Model", "Stock ms", "DGL ms", "Ours ms", "vs stock", "vs DGL", "Peak MB, stock / ours"
    )
    for graph, model in itertools.product(options.graphs, options.models):
        runs = {name: measure(name, graph, model, _HIDDEN) for name in ("stock", "edgefuse")}
        check_losses(runs)
        peaks = " / ".join(f"{run['peak'] / 1e6:,.0f}" if run else "out of memory" for run in runs.values())
        runs["dgl"] = _dgl(options.dgl, graph, model) if options.dgl and model in ("gat", "gatv2") else None
        seconds = {name: run and run["seconds"] for name, run in runs.items()}
        ratios = {name: seconds[name] and seconds[name] / seconds["edgefuse"] for name in ("stock", "dgl")}
        cases.append({"graph": graph, "model": model, "runs": runs, "ratios": ratios})
        times = (
            f"{seconds[name] * 1e3:,.0f}" if seconds[name] else "" for name in ("stock", "dgl", "edgefuse")
        )
        results.print_row(
            graph, model, *times, *(f"{ratio:.1f}x" if ratio else "" for ratio in ratios.values()), peaks
        )
    print()
    results.summarise("Speed-up over stock", (case["ratios"]["stock"] for case in cases))
    results.summarise("Speed-up over DGL", (case["ratios"]["dgl"] for case in cases))
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
