"""Neighbour sampling beside pyg-lib, DGL's loader and GraphBolt: sampling alone, and a whole batch with its features.

Run it in an environment that has pyg-lib, for that column. Each contender has a process of its own.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch_geometric.typing
from torch_geometric.loader import NeighborLoader

import edgefuse
from benchmarks import results
from benchmarks.contender import in_dgl
from benchmarks.workloads.sampled import SEEDS, link_loader, one_type, timed_loader, typed

_WARM_UP_BATCHES = 4
_TIMED_BATCHES = 16


CASES: dict[str, Callable[..., Any]] = {
    "15,10,5": lambda graph, **options: NeighborLoader(one_type(graph), [15, 10, 5], **options),
    "25,10": lambda graph, **options: NeighborLoader(one_type(graph), [25, 10], **options),
    "links": lambda graph, **options: link_loader(one_type(graph), **options),
    "typed,timed": lambda graph, **options: timed_loader(typed(graph), **options),
}


def _median_seconds(items: Iterator[Any]) -> float:
    seconds = []
    for _ in range(_WARM_UP_BATCHES + _TIMED_BATCHES):
        started = time.perf_counter()
        _held = next(items)  # kept alive until the next batch arrives, as in a training loop
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[_WARM_UP_BATCHES:])


def _measure(graph: str, case: str, patched: bool) -> dict[str, Any]:
    if patched:
        edgefuse.patch()
    torch.manual_seed(0)
    loader = CASES[case](graph, batch_size=SEEDS, shuffle=True)
    batch = next(iter(loader))
    sampler = getattr(loader, "node_sampler", None) or loader.link_sampler
    sample = sampler.sample_from_edges if case == "links" else sampler.sample_from_nodes
    more = (loader.neg_sampling,) if case == "links" else ()
    inputs = [loader.input_data[each] for each in torch.randperm(len(loader.dataset)).split(SEEDS)[:64]]
    return {
        "sampling": _median_seconds(sample(each, *more) for each in inputs),
        "batch": _median_seconds(iter(loader)),
        "size": [batch.num_nodes, batch.num_edges],
    }


def _in_own_process(*arguments: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, *arguments).result()


def main() -> None:
    options = results.parser(__doc__, ["products-like"])
    options.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    options.add_argument("--dgl", metavar="PYTHON", help="the interpreter of an environment that has DGL")
    arguments = options.parse_args()
    cases = []
    results.print_heading(
        "Graph", "Case", "Nodes, edges", "Contender", "Sampling, ms", "Batch, ms", "Ours is faster by"
    )
    for graph in arguments.graphs:
        for case in arguments.cases:
            ours = _in_own_process(graph, case, True)
            runs = {"edgefuse": ours}
            if torch_geometric.typing.WITH_PYG_LIB:
                runs["pyg-lib"] = _in_own_process(graph, case, False)
                # On several threads pyg-lib's typed batches vary from run to run.
                assert case == "typed,timed" or runs["pyg-lib"]["size"] == ours["size"]
            if arguments.dgl and case[0].isdigit():
                runs |= in_dgl(arguments.dgl, "dgl_loaders.py", graph, case, str(SEEDS))
            for name, run in runs.items():
                times = (f"{run[part] * 1e3:.1f}" for part in ("sampling", "batch"))
                ratios = ", ".join(f"{run[part] / ours[part]:.1f}x" for part in ("sampling", "batch"))
                size = ", ".join(f"{count:,}" for count in run["size"])
                results.print_row(graph, case, size, name, *times, ratios if run is not ours else "")
            cases.append({"graph": graph, "case": case, "runs": runs})
    results.save(arguments.json, cases)


if __name__ == "__main__":
    main()
