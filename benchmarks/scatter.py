"""Our torch_scatter, HGT sampler and partitioner, beside torch-scatter, torch-sparse and METIS if installed."""

import argparse
import copy
import functools
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.sampler import HGTSampler, NodeSamplerInput

import edgefuse
from benchmarks import graphs, results
from edgefuse.extensions import scatter as stand_in
from edgefuse.graph.partitioning.metis import has_metis
from edgefuse.graph.partitioning.parts import partition
from edgefuse.pyg.loaders.hgt import StandaloneHGTSampler

Case = dict[str, Any]

# elements, groups, width
SIZES = {
    "molecule-scalars": (1_200, 580, 1),
    "molecule-pooling": (580, 32, 64),
    "molecule-edges": (1_200, 580, 64),
    "molecule-positions": (20_000, 2_300, 3),
    "molecule-radius": (20_000, 2_300, 128),
    "large-scalars": (5_000_000, 200_000, 1),
    "large-heads": (2_300_000, 170_000, 8),
    "large-features": (2_000_000, 170_000, 64),
}
OPERATIONS = [("scatter", reduce) for reduce in ("sum", "mean", "min", "max", "mul")] + [
    ("segment_csr", reduce) for reduce in ("sum", "mean", "min", "max")
]
PARTITIONS = (
    "reddit-like:1500",
    "products-quarter:3750",
    "arxiv-like:1500",
    "com-dblp:1500",
    "cnr-2000:1500",
    "road-NE:1500",
)
_SECONDS_PER_CASE = 0.15
_MIN_ROUNDS = 3


def _medians(calls: dict[str, Callable[[], object]]) -> dict[str, dict[str, float]]:
    """The contenders take turns, after one call each that is not timed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    while len(times["ours"]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - started)
    return {name: {"seconds": statistics.median(each)} for name, each in times.items()}


def _reduce(
    package: Any, function: str, reduce: str, src: Tensor, indices: Iterator[Tensor], gradient: Tensor
) -> None:
    options = {"dim": 0, "dim_size": len(gradient)} if function == "scatter" else {}
    out = getattr(package, function)(src, next(indices), reduce=reduce, **options)
    if src.requires_grad:
        torch.autograd.grad(out, src, gradient)


def reductions(names: list[str]) -> Iterator[Case]:
    """Each call gets a different index from the one before."""
    packages = {"ours": stand_in}
    if importlib.util.find_spec("torch_scatter"):
        packages["original"] = importlib.import_module("torch_scatter")
    results.print_heading("Size", "Function", "Forward, µs: original / ours", "With backward")
    for name in names or SIZES:
        length, groups, width = SIZES[name]
        row = (width,) if width > 1 else ()
        src = torch.rand(length, *row) + 0.5
        gradient = torch.randn(groups, *row)
        drawn = [torch.randint(groups, (length,)) for _ in range(4)]
        pointers = [torch.searchsorted(index.sort().values, torch.arange(groups + 1)) for index in drawn]
        for function, reduce in OPERATIONS:
            cells = []
            for backward in (False, True):
                indices = itertools.cycle(drawn if function == "scatter" else pointers)
                arguments = function, reduce, src.requires_grad_(backward), indices, gradient
                runs = _medians(
                    {
                        who: functools.partial(_reduce, package, *arguments)
                        for who, package in packages.items()
                    }
                )
                cells.append(" / ".join(f"{run['seconds'] * 1e6:,.0f}" for run in reversed(runs.values())))
                yield {
                    "size": name,
                    "function": function,
                    "reduce": reduce,
                    "backward": backward,
                    "runs": runs,
                }
            results.print_row(name, f"{function} {reduce}", *cells)


def partitions(names: list[str]) -> Iterator[Case]:
    results.print_heading(
        "Graph", "Parts", "Method", "Seconds", "Edges cut", "Smallest / mean / largest part"
    )
    for name, count in (each.split(":") for each in names or PARTITIONS):
        if (matrix := graphs.adjacency(name)) is None:
            continue
        nodes = matrix.shape[0]
        parts = int(count)
        runs = {}
        sources, targets = map(torch.from_numpy, matrix.nonzero())
        del matrix
        for method in ("ours", "original") if has_metis() else ("ours",):
            started = time.perf_counter()
            labels = partition(sources, targets, nodes, parts, metis=method == "original").int()
            seconds = time.perf_counter() - started
            sizes = labels.bincount(minlength=parts)
            cut = int((labels[sources] != labels[targets]).sum()) / len(sources)
            runs[method] = {"seconds": seconds, "cut": cut}
            spread = f"{sizes.min()} / {nodes / parts:.0f} / {sizes.max()}"
            results.print_row(
                name, parts, method.replace("original", "METIS"), f"{seconds:.1f}", f"{cut:.2%}", spread
            )
        yield {"graph": name, "parts": parts, "runs": runs}


def _academic(papers: int) -> HeteroData:
    """In the proportions of ogbn-mag, with heavy-tailed degrees and every edge type both ways."""
    data = HeteroData()
    counts = {"paper": papers, "author": papers * 3 // 2, "field": papers // 12}
    for kind, count in counts.items():
        data[kind].num_nodes = count
    for kind, edges_per_paper in (("paper", 7), ("author", 10), ("field", 10)):
        ends = [(torch.rand(papers * edges_per_paper) ** 2 * counts[end]).long() for end in (kind, "paper")]
        data[kind, "to", "paper"].edge_index = torch.stack(ends)
        data["paper", "from", kind].edge_index = torch.stack(ends[::-1])
    return data


def _draw(sampler: Any, papers: int) -> None:
    sampler.sample_from_nodes(NodeSamplerInput(None, torch.randint(papers, (1024,)), input_type="paper"))


def hgt_batches(names: list[str]) -> Iterator[Case]:
    """1,024 seeds and four hops of 1,024 nodes a type, as in PyG's example for ogbn-mag."""
    edgefuse.patch()
    results.print_heading("Papers", "A batch, ms: torch-sparse / ours")
    for papers in map(int, names or (70_000, 700_000)):
        sampler = HGTSampler(_academic(papers), [1024] * 4)
        samplers = {"ours": sampler}
        if not isinstance(sampler, StandaloneHGTSampler):  # the real package wins under the patch
            samplers = {"ours": copy.copy(sampler), "original": sampler}
            samplers["ours"].__class__ = StandaloneHGTSampler
            samplers["ours"].node_counts = {"paper": papers}
        runs = _medians({who: functools.partial(_draw, each, papers) for who, each in samplers.items()})
        results.print_row(papers, " / ".join(map(results.milliseconds, reversed(runs.values()))))
        yield {"papers": papers, "runs": runs}


SUITES = {"reductions": reductions, "hgt": hgt_batches, "partitions": partitions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("cases", nargs="*", help="names of sizes, GRAPH:PARTS, or numbers of papers")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()
    torch.manual_seed(0)
    cases = list(SUITES[options.suite](options.cases))
    results.save(options.json, cases)
    print()
    results.summarise("Speed-up over the original", results.speed_ups(cases, "original", "ours"))


if __name__ == "__main__":
    main()
