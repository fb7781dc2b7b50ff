"""DGL's loader and GraphBolt. It runs in DGL's own environment, so it imports nothing of ours."""

import json
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import dgl
import numpy as np
import torch
from dgl import graphbolt

_WARM_UP_BATCHES = 4
_TIMED_BATCHES = 16


def _median_seconds(loader: Iterable[Any]) -> float:
    items = iter(loader)
    seconds = []
    for _ in range(_WARM_UP_BATCHES + _TIMED_BATCHES):
        started = time.perf_counter()
        _held = next(items)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[_WARM_UP_BATCHES:])


def _classic(graph: Any, x: torch.Tensor, y: torch.Tensor, fan_outs: list[int], seeds: int) -> dict[str, Any]:
    sampler = dgl.dataloading.NeighborSampler(fan_outs[::-1])  # DGL lists the first layer first
    loader = dgl.dataloading.DataLoader(graph, torch.arange(len(x)), sampler, batch_size=seeds, shuffle=True)
    nodes, _, blocks = next(iter(loader))
    return {
        "sampling": _median_seconds(loader),
        "batch": _median_seconds((x.index_select(0, found), y[own], each) for found, own, each in loader),
        "size": [len(nodes), sum(block.num_edges() for block in blocks)],
    }


def _graphbolt(
    graph: Any, x: torch.Tensor, y: torch.Tensor, fan_outs: list[int], seeds: int
) -> dict[str, Any]:
    items = graphbolt.ItemSet((torch.arange(len(x)), y), names=("seeds", "labels"))
    features = graphbolt.BasicFeatureStore({("node", None, "x"): graphbolt.TorchBasedFeature(x)})
    sampled = graphbolt.ItemSampler(items, batch_size=seeds, shuffle=True).sample_neighbor(
        graphbolt.from_dglgraph(graph, is_homogeneous=True), fan_outs[::-1]
    )
    batch = next(iter(sampled))
    return {
        "sampling": _median_seconds(sampled),
        "batch": _median_seconds(sampled.fetch_feature(features, node_feature_keys=["x"])),
        "size": [len(batch.input_nodes), sum(block.num_edges() for block in batch.blocks)],
    }


def main(path: str, fan_outs: list[int], seeds: int) -> None:
    with np.load(path) as arrays:
        x, edge_index, y = (torch.from_numpy(arrays[name]).clone() for name in ("x", "edge_index", "y"))
    graph = dgl.graph(tuple(edge_index), num_nodes=len(y))
    graph.create_formats_()
    arguments = (graph, x, y, fan_outs, seeds)
    print(json.dumps({"DGL": _classic(*arguments), "GraphBolt": _graphbolt(*arguments)}))


if __name__ == "__main__":
    main(sys.argv[1], [int(each) for each in sys.argv[2].split(",")], int(sys.argv[3]))
