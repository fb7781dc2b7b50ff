"""Kernel suite: weighted float32 SpMM against the faster of torch's two CSR products."""

import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import torch

import edgefuse
from benchmarks import graphs, results
from edgefuse.machine import probe, roofs
from edgefuse.machine.sweep import Sweep

_SECONDS_PER_CASE = 3.0
_MIN_ROUNDS = 4


def _seconds(call: Callable[[], torch.Tensor]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _case(by_source: scipy.sparse.csr_array, width: int, mkl: bool) -> dict[str, Any]:
    matrix = by_source.T.tocsr()
    pointers, columns = (torch.from_numpy(array).int() for array in (matrix.indptr, matrix.indices))
    csr = torch.sparse_csr_tensor(pointers, columns, torch.from_numpy(matrix.data), matrix.shape)
    x = torch.randn(matrix.shape[1], width)

    started = time.perf_counter()
    graph = edgefuse.Graph.from_sparse(csr)
    out = edgefuse.spmm(graph, x)
    first = time.perf_counter() - started

    # The same product as a PyG program holds it: edges sorted by source, and weights passed at each call.
    listed = edgefuse.Graph(torch.from_numpy(np.stack(by_source.tocoo().coords)), matrix.shape[0])
    weight = torch.from_numpy(by_source.data)
    exact = torch.from_numpy(matrix.astype(np.float64) @ x[:, -4:].double().numpy())
    expected = torch.sparse.mm(csr, x, "sum")
    assert (out[:, -4:] - exact).abs().max() <= 2 * (expected[:, -4:] - exact).abs().max() + 1e-5
    assert torch.allclose(out, expected, rtol=1e-4, atol=1e-3)
    assert torch.equal(edgefuse.spmm(listed, x, weight), out)
    for reduce, name in (("mean", "mean"), ("max", "amax")):
        expected = torch.sparse.mm(csr, x, name)
        assert torch.allclose(edgefuse.spmm(graph, x, reduce=reduce), expected, atol=1e-4)
    del out, expected

    calls: dict[str, Callable[[], torch.Tensor]] = {
        "mean": lambda: edgefuse.spmm(graph, x, reduce="mean"),
        "max": lambda: edgefuse.spmm(graph, x, reduce="max"),
        "sum": lambda: edgefuse.spmm(graph, x),
        "weight argument": lambda: edgefuse.spmm(listed, x, weight),
    }
    for call in calls.values():
        results.until_tuned(call)
    schedule = edgefuse.report().layers[0].kernels[0].schedule
    assert schedule != "reference", edgefuse.report()
    calls["csr @ x"] = lambda: csr @ x
    calls["sparse.mm"] = lambda: torch.sparse.mm(csr, x, "sum")
    if mkl:
        from sparse_dot_mkl import dot_product_mkl

        stored = scipy.sparse.csr_matrix((matrix.data, columns.numpy(), pointers.numpy()), matrix.shape)
        array = x.numpy()
        calls["mkl"] = lambda: dot_product_mkl(stored, array)
        assert np.allclose(calls["mkl"](), calls["sum"](), rtol=1e-4, atol=1e-3)

    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    while len(times["sum"]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for name, call in calls.items():
            call()  # so that no contender inherits another's cache or heap
            times[name].append(_seconds(call))
    seconds = {name: statistics.median(taken) for name, taken in times.items()}
    seconds["torch"] = min(seconds["csr @ x"], seconds["sparse.mm"])
    with edgefuse.profile() as profile:
        calls["sum"]()
    seconds["limit"] = sum(op.least_seconds or 0 for op in profile.ops)
    return {"seconds": seconds, "first": first, "schedule": schedule}


def main() -> None:
    parser = results.parser(__doc__, (*graphs.MATRICES, "reddit-like"))
    parser.add_argument("--widths", nargs="+", type=int, default=[32, 47, 128])
    parser.add_argument("--mkl", action="store_true", help="also time sparse-dot-mkl; set MKL_RT")
    options = parser.parse_args()
    cases = []
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    results.print_heading(
        "Graph", "Width", "Torch", "MKL", "Ours", "Speed-up", "Share of the roof", "First call"
    )
    with tempfile.TemporaryDirectory() as os.environ["EDGEFUSE_CACHE_DIR"]:
        probe.store(probe.probe(Sweep(roofs.FAMILIES), torch.device("cpu")))
        for name in options.graphs:
            matrix = graphs.adjacency(name)
            if matrix is None:
                results.print_row(name, "left out: no such file under $EDGEFUSE_DATA/graphs")
                continue
            matrix.data = np.random.default_rng(0).random(matrix.nnz, np.float32)
            for width in options.widths:
                cases.append({"graph": name, "width": width, **_case(matrix, width, options.mkl)})
                seconds = cases[-1]["seconds"]
                times = (
                    f"{seconds[who] * 1e3:.{1 if seconds['sum'] > 1e-3 else 3}f}" if who in seconds else ""
                    for who in ("torch", "mkl", "sum")
                )
                ratios = (
                    f"{seconds['torch'] / seconds['sum']:.1f}x",
                    f"{seconds['limit'] / seconds['sum']:.0%}",
                )
                results.print_row(name, width, *times, *ratios, f"{cases[-1]['first'] * 1e3:.0f}")
    print()
    for title, slow, fast in (
        ("Speed-up over torch's best", "torch", "sum"),
        ("The same with weight= and edges sorted by source", "torch", "weight argument"),
        ("Speed-up over MKL", "mkl", "sum"),
        ("Share of the roof", "limit", "sum"),
        ("Mean's time over sum's", "mean", "sum"),
        ("Max's time over sum's", "max", "sum"),
    ):
        results.summarise(
            title,
            (case["seconds"][slow] / case["seconds"][fast] for case in cases if slow in case["seconds"]),
        )
    results.save(options.json, cases)


if __name__ == "__main__":
    main()
