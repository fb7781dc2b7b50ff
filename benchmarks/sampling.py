"""Neighbour sampling beside pyg-lib, DGL's loader and GraphBolt: sampling alone, and a whole batch with its features.

Run it in an environment that has pyg-lib, for that column. Each contender has a process of its own.
"""

import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_geometric.typing
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

import edgefuse
from benchmarks import graphs, results

SEEDS = 1024
_WARM_UP_BATCHES = 4
_TIMED_BATCHES = 16


def _one_type(graph: str) -> Data:
    return Data(**vars(graphs.labelled(graph)))


def _typed(graph: str) -> HeteroData:
    """The even nodes are users and the odd ones items. Each edge has a time."""
    whole = _one_type(graph)
    data = HeteroData()
    names = ("user", "item")
    for source in range(2):
        data[names[source]].x = whole.x[source::2].contiguous()
        for target in range(2):
            edges = whole.edge_index[
                :, (whole.edge_index[0] % 2 == source) & (whole.edge_index[1] % 2 == target)
            ]
            store = data[names[source], "to", names[target]]
            store.edge_index = edges // 2
            store.time = torch.randint(1000, (edges.shape[1],))
    return data


def _timed_loader(graph: str, **options: Any) -> NeighborLoader:
    data = _typed(graph)
    times = torch.randint(500, 1000, (data["user"].num_nodes,))
    return NeighborLoader(data, [10, 5], "user", times, time_attr="time", **options)


def _link_loader(graph: str, **options: Any) -> LinkNeighborLoader:
    data = _one_type(graph)
    return LinkNeighborLoader(data, [10, 5], data.edge_index[:, ::100], neg_sampling="binary", **options)


CASES: dict[str, Callable[..., Any]] = {
    "15,10,5": lambda graph, **options: NeighborLoader(_one_type(graph), [15, 10, 5], **options),
    "25,10": lambda graph, **options: NeighborLoader(_one_type(graph), [25, 10], **options),
    "links": _link_loader,
    "typed,timed": _timed_loader,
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


def _dgl(python: str, graph: str, fan_outs: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.npz"
        np.savez(path, **vars(graphs.labelled(graph)))
        script = Path(__file__).with_name("dgl_loaders.py")
        command = [python, script, path, fan_outs, str(SEEDS)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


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
                runs |= _dgl(arguments.dgl, graph, case)
            for name, run in runs.items():
                times = (f"{run[part] * 1e3:.1f}" for part in ("sampling", "batch"))
                ratios = ", ".join(f"{run[part] / ours[part]:.1f}x" for part in ("sampling", "batch"))
                size = ", ".join(f"{count:,}" for count in run["size"])
                results.print_row(graph, case, size, name, *times, ratios if run is not ours else "")
            cases.append({"graph": graph, "case": case, "runs": runs})
    results.save(arguments.json, cases)


if __name__ == "__main__":
    main()
