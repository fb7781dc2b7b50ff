"""Geometry suite: knn_graph, radius_graph, fps and random_walk, beside torch-cluster and SciPy's k-d tree."""

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from benchmarks import results
from edgefuse.extensions import cluster
from edgefuse.graph.walks import WalkGraph

_SECONDS_PER_CONTENDER = 0.4


@dataclass(frozen=True)
class Shape:
    name: str
    clouds: int
    points: int  # in each
    width: int
    k: int
    radius: float  # the points are uniform in the unit cube


SHAPES = (
    Shape("one molecule", 1, 20, 3, 6, 0.6),
    Shape("one cloud of 110", 1, 110, 3, 6, 0.3),
    Shape("128 molecules", 128, 18, 3, 6, 0.6),
    Shape("1,000 clouds of 64", 1000, 64, 3, 16, 0.35),
    Shape("32 clouds of 1,024", 32, 1024, 3, 20, 0.15),
    Shape("one cloud of 1,024", 1, 1024, 3, 20, 0.15),
    Shape("one cloud of 200,000", 1, 200_000, 3, 16, 0.027),
    Shape("200,000 in a plane", 1, 200_000, 2, 4, 0.003),
    Shape("8 clouds of 1,024 in 64 dimensions", 8, 1024, 64, 20, 2.75),
    Shape("10,000 in 16 dimensions", 1, 10_000, 16, 10, 0.9),
    Shape("3,000 in 512 dimensions", 1, 3000, 512, 10, 8.6),
)


@dataclass(frozen=True)
class Case:
    op: str
    input: str
    call: Callable[[Any], object]  # takes torch_cluster or its stand-in
    in_scipy: Callable[[], object] | None = None


def _cloud_cases(op: str) -> Iterator[Case]:
    for shape in SHAPES:
        x = torch.rand(shape.clouds * shape.points, shape.width)
        batch = torch.arange(shape.clouds).repeat_interleave(shape.points) if shape.clouds > 1 else None
        if op == "fps" and shape.width == 3:
            options = {"ratio": min(0.25, 1000 / shape.points)}
        elif op != "fps":
            options = {"k": shape.k} if op == "knn_graph" else {"r": shape.radius}
        else:
            continue
        in_scipy = partial(_scipy_search, op, x, shape) if op != "fps" and shape.width <= 16 else None
        yield Case(op, shape.name, partial(_call, op, x, batch=batch, **options), in_scipy)


def _call(op: str, *arguments: object, **options: object) -> object:
    *arguments, package = arguments
    return getattr(package, op)(*arguments, **options)


def _scipy_search(op: str, x: torch.Tensor, shape: Shape) -> object:
    """One tree for the batch, with the clouds set apart. Making an edge_index of its answer is not counted."""
    points = x.double().numpy()
    points[:, 0] += np.arange(len(points)) // shape.points * 10
    tree = KDTree(points, balanced_tree=False)
    if op == "knn_graph":
        return tree.query(points, shape.k + 1, workers=torch.get_num_threads() if len(points) > 500 else 1)
    return tree.query_pairs(shape.radius, output_type="ndarray")


def _walk_cases() -> Iterator[Case]:
    nodes = 200_000
    ends = torch.randint(nodes, (2, 2_000_000))
    keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).unique()
    row = keys // nodes
    col = keys % nodes
    pointers = torch.searchsorted(row, torch.arange(nodes + 1))
    graph = WalkGraph(pointers, col)

    def on_csr(starts: torch.Tensor, p: float, q: float, package: Any) -> object:
        if package is cluster:
            return graph.walk(starts, 40, p, q)
        return torch.ops.torch_cluster.random_walk(pointers, col, starts, 40, p, q)

    for p, q in ((1.0, 1.0), (0.5, 2.0)):
        starts = torch.randint(nodes, (20_000,))
        bias = f"of 40 steps on 4M edges, p={p:g}, q={q:g}"
        yield Case(
            "random_walk", f"20,000 walks {bias}", partial(_call, "random_walk", row, col, starts, 40, p, q)
        )
        yield Case("Node2Vec's walks", f"1,280 walks {bias}", partial(on_csr, starts[:1280], p, q))


def median_seconds(call: Callable[[], object]) -> float:
    """After a first call, which counts only if it is too slow to repeat."""
    times: list[float] = []
    while sum(times[1:]) < _SECONDS_PER_CONTENDER and sum(times[:1]) < 5 * _SECONDS_PER_CONTENDER:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    ops = ("knn_graph", "radius_graph", "fps", "random_walk")
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops)
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    figures = []
    real = importlib.import_module("torch_cluster") if importlib.util.find_spec("torch_cluster") else None
    torch.manual_seed(0)
    results.print_heading(
        "Op", "Input", "torch-cluster, ms", "SciPy, ms", "edgefuse, ms", "Over torch-cluster"
    )
    for op in options.ops:
        for case in _walk_cases() if op == "random_walk" else _cloud_cases(op):
            calls = (real and partial(case.call, real), case.in_scipy, partial(case.call, cluster))
            theirs, scipy, ours = (call and median_seconds(call) for call in calls)
            figures.append(
                {"op": case.op, "input": case.input, "torch_cluster": theirs, "scipy": scipy, "ours": ours}
            )
            cells = (
                f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 1}f}" if seconds else ""
                for seconds in (theirs, scipy, ours)
            )
            results.print_row(case.op, case.input, *cells, f"{theirs / ours:.1f}x" if theirs else "")
            results.save(options.json, figures)


if __name__ == "__main__":
    main()
