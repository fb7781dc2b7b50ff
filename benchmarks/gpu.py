"""GPU suite: SpMM, attention, epochs and workloads on one card, each beside its target. Exits with 1 if one is missed.

The contenders take turns in one process, since torch's allocator tells their memory apart.
"""

import contextlib
import functools
import itertools
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.utils import to_torch_csr_tensor

import edgefuse
from benchmarks import graphs, models, results, workloads
from edgefuse.cli.training.model import step
from edgefuse.core import memory
from edgefuse.graph.generators import Labelled
from edgefuse.machine.probe import own_device

_TURNS = 5
_CALLS_A_TURN = 3  # at least, after as many that are not timed
_SECONDS_A_TURN = 0.05  # at least
_SPMM_WIDTHS = (32, 47, 128)
_GRAPHS = {
    "spmm": (*graphs.MATRICES, "reddit-like"),
    "attention": ("Computers", "Tolokers", "arxiv-like"),
    "epochs": ("Computers", "Tolokers", "arxiv-like", "proteins-like"),
}
_SUITES = [*_GRAPHS, "workloads"]
_WORKLOADS = (
    *(name for group in ("links", "edge-mlps", "deep-recipes") for name in workloads.GROUPS[group]),
    *("gine-256", "schnet-256", "hetero-sage-mag", "rgcn-40"),
)
_MODELS = {
    "attention": list(itertools.product(models.ATTENTION, [64])),
    "epochs": list(itertools.product(("gcn", "sage"), (32, 128))),
}


class _Contender(NamedTuple):
    call: Callable[[], Any]
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext


def _seconds(call: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - started


def _medians(contenders: dict[str, _Contender]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, (call, context)) in itertools.product(range(_TURNS), contenders.items()):
        with context():
            once = min(_seconds(call) for _ in range(_CALLS_A_TURN))
            times[name] += [_seconds(call) for _ in range(max(_CALLS_A_TURN, int(_SECONDS_A_TURN / once)))]
    return {name: statistics.median(taken) for name, taken in times.items()}


def _product(csr: torch.Tensor, graph: edgefuse.Graph, width: int) -> dict[str, float]:
    x = torch.randn(csr.shape[1], width, device=csr.device)
    torch.testing.assert_close(edgefuse.spmm(graph, x), csr @ x, rtol=1e-4, atol=1e-3)
    results.until_tuned(lambda: edgefuse.spmm(graph, x))
    return _medians({"csr": _Contender(lambda: csr @ x), "ours": _Contender(lambda: edgefuse.spmm(graph, x))})


def _spmm(names: list[str], device: torch.device) -> Iterator[dict[str, Any]]:
    results.print_heading("Graph", "Width", "cuSPARSE", "Ours", "Speed-up")
    for name in names:
        if (by_source := graphs.adjacency(name)) is None:
            results.print_row(name, "left out: no such file under $EDGEFUSE_DATA/graphs")
            continue
        matrix = by_source.T.tocsr()
        indices = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
        weights = torch.from_numpy(np.random.default_rng(0).random(matrix.nnz, np.float32))
        csr = torch.sparse_csr_tensor(*indices, weights, matrix.shape).to(device)
        graph = edgefuse.Graph.from_sparse(csr)
        for width in _SPMM_WIDTHS:
            seconds = _product(csr, graph, width)
            times = (f"{each * 1e3:.3f}" for each in seconds.values())
            results.print_row(name, width, *times, f"{seconds['csr'] / seconds['ours']:.2f}x")
            yield {"suite": "spmm", "graph": name, "width": width, "seconds": seconds}


def _trainers(data: Labelled, kind: str, hidden: int) -> dict[str, _Contender]:
    """From the same weights. As on the CPU, "csr" is stock with a CSR `adj_t`, and GCN's `cached=True`."""
    inputs = {"stock": data.edge_index, "ours": data.edge_index}
    if kind not in models.ATTENTION:
        inputs["csr"] = to_torch_csr_tensor(data.edge_index.flip(0), size=len(data.y))
    trainers = {}
    for name, edges in inputs.items():
        torch.manual_seed(0)
        model = models.build(kind, data.x, hidden, int(data.y.max()) + 1, cached=name == "csr")
        optimiser = torch.optim.Adam(model.to(data.x.device).parameters(), lr=0.01)
        train = functools.partial(step, model, optimiser, data.x, edges, data.y)
        trainers[name] = _Contender(train, edgefuse.patch) if name == "ours" else _Contender(train)
    return trainers


def _training(data: Labelled, kind: str, hidden: int) -> dict[str, Any]:
    edgefuse.unpatch()  # which forgets the graph, so that preparing it counts in each case's peak
    trainers = _trainers(data, kind, hidden)
    losses = {}
    peaks = {}
    for name, (train, context) in list(trainers.items()):
        torch.manual_seed(0)
        before = memory.restart_peak(data.x.device)
        try:
            with context():
                edgefuse.report(reset=True)
                losses[name] = [train() for _ in range(3)]
                peaks[name] = memory.peak(data.x.device) - before
                if name == "ours":
                    results.until_tuned(train)
                    report = edgefuse.report()
        except torch.OutOfMemoryError:
            if name == "ours":
                raise
            del trainers[name]
    for at_step in zip(*losses.values(), strict=True):
        assert math.isclose(min(at_step), max(at_step), rel_tol=1e-3), f"the losses differ: {losses}"
    return {"seconds": _medians(trainers), "peaks": peaks, "report": str(report)}


def _epochs(suite: str, names: list[str], device: torch.device) -> Iterator[dict[str, Any]]:
    results.print_heading("Graph", "Model", "Stock", "Stock CSR", "Ours", "Peak MB, stock / ours")
    for name in names:
        data = graphs.labelled(name).to(device)
        for kind, hidden in _MODELS[suite]:
            case = _training(data, kind, hidden)
            seconds = case["seconds"]
            times = (
                f"{seconds[who] * 1e3:.2f}" if who in seconds else "" for who in ("stock", "csr", "ours")
            )
            peaks = (f"{case['peaks'].get(who, math.nan) / 1e6:,.0f}" for who in ("stock", "ours"))
            results.print_row(name, f"{kind} {hidden}", *times, " / ".join(peaks))
            yield {"suite": suite, "graph": name, "model": kind, "hidden": hidden, **case}


def _workloads(names: list[str], device: torch.device) -> Iterator[dict[str, Any]]:
    results.print_heading("Workload", "Stock", "Ours", "Speed-up")
    for name in names:
        edgefuse.unpatch()
        contenders = {}
        losses = []
        for who, context in (("stock", contextlib.nullcontext), ("ours", edgefuse.patch)):
            train, _ = workloads.build(name, device)
            contenders[who] = _Contender(train, context)
            with context():
                edgefuse.report(reset=True)
                losses.append(train())
                for _ in range(_CALLS_A_TURN):
                    train()
                report = edgefuse.report()
        assert math.isclose(*losses, rel_tol=1e-3), f"the first losses of {name} differ: {losses}"
        seconds = _medians(contenders)
        times = (f"{each * 1e3:.2f}" for each in seconds.values())
        results.print_row(name, *times, f"{seconds['stock'] / seconds['ours']:.2f}x")
        yield {"suite": "workloads", "case": name, "seconds": seconds, "report": str(report)}


def _meets_targets(cases: list[dict[str, Any]]) -> bool:
    results.print_heading("Ratio", "Geometric mean", "Least", "Target")
    is_met = True
    for title, suite, figure, peer, target in (
        ("SpMM over cuSPARSE", "spmm", "seconds", "csr", 1),
        ("Attention over stock", "attention", "seconds", "stock", 3),
        ("Attention, stock's memory over ours", "attention", "peaks", "stock", 5),
        ("Epochs over stock", "epochs", "seconds", "stock", 2),
        ("Epochs over stock CSR", "epochs", "seconds", "csr", 1),
        ("Workloads over stock", "workloads", "seconds", "stock", 1),
    ):
        figures = [case[figure] for case in cases if case["suite"] == suite]
        if ratios := [each[peer] / each["ours"] for each in figures if peer in each]:
            mean = statistics.geometric_mean(ratios)
            is_met &= mean >= target
            verdict = f"{target}x" if mean >= target else f"{target}x, missed"
            results.print_row(title, f"{mean:.2f}x", f"{min(ratios):.2f}x", verdict)
    return is_met


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--suites", nargs="+", default=_SUITES, choices=_SUITES)
    parser.add_argument("--cases", nargs="+", default=list(_WORKLOADS), help="the workloads")
    parser.add_argument("--device", default="cuda", help="with cpu, it rehearses on the CPU's kernels")
    options = parser.parse_args()
    try:
        device = own_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    card = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
    print(f"On {card}, with torch {torch.__version__}. Times are in milliseconds.\n")
    cases: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as os.environ["EDGEFUSE_CACHE_DIR"]:
        for suite in options.suites:
            if suite == "workloads":
                cases += _workloads(options.cases, device)
            else:
                names = options.graphs or list(_GRAPHS[suite])
                cases += _spmm(names, device) if suite == "spmm" else _epochs(suite, names, device)
            results.save(options.json, cases)
            print()
    sys.exit(not _meets_targets(cases))


if __name__ == "__main__":
    main()
