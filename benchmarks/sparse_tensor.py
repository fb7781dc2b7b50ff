"""The stand-in for torch-sparse beside the real package, if that imports: products, conversions and samplers.

python benchmarks/sparse_tensor.py [products|structure|samplers] [--large]

Each figure is the best of several rounds, in which the two take turns.
"""

import argparse
import functools
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from edgefuse.extensions import sparse
from edgefuse.extensions.sparse.operators import OPERATORS

Cases = Iterator[tuple[str, Callable[[], object]]]
SMALL = (
    (30, 100, 16),
    (2_700, 10_000, 16),
    (2_700, 10_000, 64),
    (20_000, 200_000, 64),
)  # nodes, entries, width
LARGE = ((170_000, 2_300_000, 128),)


def random_entries(nodes: int, entries: int) -> Tensor:
    """A few nodes have most of the entries."""
    return (torch.rand(2, entries, generator=torch.Generator().manual_seed(0)) ** 2 * nodes).long()


def random_matrix(library: ModuleType, nodes: int, entries: int) -> Any:
    return library.SparseTensor.from_edge_index(
        random_entries(nodes, entries), torch.rand(entries), (nodes, nodes)
    )


def train(matrix: Any, x: Tensor, reduce: str, gradient: Tensor) -> None:
    torch.autograd.grad(matrix.matmul(x, reduce), x, gradient)


def build_and_train(library: ModuleType, index: Tensor, x: Tensor, gradient: Tensor) -> None:
    train(library.SparseTensor.from_edge_index(index, None, (len(x), len(x))), x, "sum", gradient)


def products(library: ModuleType, nodes: int, entries: int, width: int) -> Cases:
    matrix = random_matrix(library, nodes, entries)
    x = torch.randn(nodes, width)
    learned = x.clone().requires_grad_()
    for reduce in ("sum", "mean", "max"):
        yield f"matmul {reduce}", functools.partial(matrix.matmul, x, reduce)
        yield f"matmul {reduce} with backward", functools.partial(train, matrix, learned, reduce, x)
    index = random_entries(nodes, entries)
    yield "new matrix, sum with backward", functools.partial(build_and_train, library, index, learned, x)


def structure(library: ModuleType, nodes: int, entries: int, width: int) -> Cases:
    matrix = random_matrix(library, nodes, entries)
    scale = torch.rand(nodes, 1)
    some = torch.arange(0, nodes, 9)
    yield "to_symmetric", matrix.to_symmetric
    yield "set_diag", matrix.set_diag
    yield "sum of rows", lambda: matrix.sum(1)
    yield "scale rows", lambda: scale * matrix
    yield "select rows", lambda: matrix[some]


def samplers(library: ModuleType, nodes: int, entries: int, width: int) -> Cases:
    matrix = random_matrix(library, nodes, entries).set_diag()
    seeds = torch.arange(0, nodes, 1 + nodes // 1024)
    ego = (
        OPERATORS["ego_k_hop_sample_adj"]
        if library is sparse
        else torch.ops.torch_sparse.ego_k_hop_sample_adj
    )
    yield "sample_adj 15", lambda: matrix.sample_adj(seeds, 15)
    yield "sample_adj all", lambda: matrix.sample_adj(seeds, -1)
    yield "GraphSAINT walks", lambda: matrix.saint_subgraph(matrix.random_walk(seeds, 2).unique())
    yield "ShaDow 2 hops of 5", lambda: ego(*matrix.csr()[:2], seeds, 2, 5, False)


def seconds_per_call(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    calls = 0
    while (elapsed := time.perf_counter() - started) < 0.04:
        function()
        calls += 1
    return elapsed / calls


def main() -> None:
    suites = {suite.__name__: suite for suite in (products, structure, samplers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites, default="products")
    parser.add_argument("--large", action="store_true", help="a graph of the size of ogbn-arxiv")
    options = parser.parse_args()
    libraries = [
        sparse,
        *([importlib.import_module("torch_sparse")] if importlib.util.find_spec("torch_sparse") else []),
    ]
    for size in LARGE if options.large else SMALL:
        print("{:,} nodes, {:,} entries, width {}".format(*size))
        for cases in zip(*(suites[options.suite](library, *size) for library in libraries), strict=True):
            rounds = [[seconds_per_call(function) for _, function in cases] for _ in range(5)]
            ours, *original = map(min, zip(*rounds, strict=True))
            beside = (
                f"  torch-sparse {original[0] * 1e3:9.3f} ms  {original[0] / ours:5.2f}x" if original else ""
            )
            print(f"  {cases[0][0]:32}{ours * 1e3:9.3f} ms{beside}", flush=True)


if __name__ == "__main__":
    main()
