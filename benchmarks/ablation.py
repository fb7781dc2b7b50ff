"""What each optimisation contributes: patched epochs, with one turned off at a time.

A machine's speed drifts by more than most of them gain, so epochs with and without one take turns in one process.
"""

import contextlib
import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

import edgefuse
from benchmarks import graphs, models, results
from edgefuse.cli.training.model import step

Switch = Callable[[], AbstractContextManager[Any]]

_CASES = (
    "Cora:gcn:32",
    "Computers:sage:128",
    "Tolokers:gcn:128",
    "arxiv-like:gcn:32",
    "proteins-like:sage:32",
)


def _disabled_by(threshold: str) -> Switch:
    """Turns an optimisation off by raising the size at which it starts to infinity."""
    return functools.partial(mock.patch, f"edgefuse.{threshold}", math.inf)


def _cleared(flag: str) -> Switch:
    return functools.partial(mock.patch, f"edgefuse.{flag}", False)


_OPTIMISATIONS: dict[str, Switch] = {
    "dropout kernel": _cleared("pyg.dropout._active"),
    "stages between the layers": _cleared("frontend.lazy.deferral.is_patched"),
    "our matrix products": _disabled_by("runtime.matmul.MIN_MULTIPLY_ADDS"),
    "skipping zeros": _disabled_by("runtime.matmul.MIN_SPARSE_FEATURES"),
    "parallel content check": _disabled_by("graph.digest.MIN_PARALLEL_BYTES"),
    "reusing results' memory": _disabled_by("backends.cpu.memory.MIN_RECYCLED_BYTES"),
    "keeping the input's aggregate": _disabled_by("pyg.blocks.input_cache.MIN_EDGES_A_NODE"),
    "tuning": lambda: edgefuse.configure(tune=False),
    "nothing, as a control": contextlib.nullcontext,
}


def _ratios(graph: str, kind: str, hidden: str, rounds: int) -> dict[str, float]:
    data = graphs.labelled(graph)
    torch.manual_seed(0)
    model = models.build(kind, data.x, int(hidden), int(data.y.max()) + 1, cached=False)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    def last_of(epochs: int, switch: Switch = contextlib.nullcontext) -> float:
        """Runs so many epochs, and returns the seconds of the last."""
        with switch():
            for _ in range(epochs):
                started = time.perf_counter()
                step(model, optimiser, data.x, data.edge_index, data.y)
        return time.perf_counter() - started

    edgefuse.patch()
    results.until_tuned(lambda: last_of(1))
    for switch in _OPTIMISATIONS.values():  # which may compile, or prepare the graph anew
        last_of(4, switch)
    ratios: dict[str, list[float]] = {name: [] for name in _OPTIMISATIONS}
    for _ in range(rounds):
        for name, switch in _OPTIMISATIONS.items():
            ratios[name].append(last_of(2, switch) / last_of(2))
    edgefuse.unpatch()
    return {name: statistics.median(each) for name, each in ratios.items()}


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--cases", nargs="+", default=list(_CASES), metavar="GRAPH:MODEL:HIDDEN")
    parser.add_argument("--rounds", type=int, default=15, help="of which each figure is the median")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["EDGEFUSE_CACHE_DIR"]:
        cases = {case: _ratios(*case.split(":"), options.rounds) for case in options.cases}
    results.print_heading("Epoch time without", *(case.replace(":", " ") for case in cases), "Geometric mean")
    for name in _OPTIMISATIONS:
        ratios = [case[name] for case in cases.values()]
        results.print_row(name, *(f"{ratio:.2f}x" for ratio in (*ratios, statistics.geometric_mean(ratios))))
    results.save(options.json, [cases])


if __name__ == "__main__":
    main()
