"""DGL's epoch. It runs in DGL's own environment, so it imports nothing of edgefuse."""

import json
import statistics
import sys
import time

import dgl
import numpy as np
import torch
from dgl.nn import GATConv, GATv2Conv, GraphConv, SAGEConv
from torch.nn import functional

from benchmarks.turns import time_in_turns, wait_for_turn


def _layers(model: str, features: int, hidden: int, classes: int, heads: int) -> list[torch.nn.Module]:
    if model == "gcn":
        return [GraphConv(features, hidden), GraphConv(hidden, classes)]
    if model == "sage":
        return [SAGEConv(features, hidden, "mean"), SAGEConv(hidden, classes, "mean")]
    kind = {"gat": GATConv, "gatv2": GATv2Conv}[model]
    return [kind(features, hidden // heads, heads), kind(hidden, classes, 1)]


def main(path: str, model: str, hidden: int, heads: int) -> None:
    with np.load(path) as arrays:
        x, edge_index, y = (torch.from_numpy(arrays[name]).clone() for name in ("x", "edge_index", "y"))
    graph = dgl.graph(tuple(edge_index), num_nodes=len(y))
    if model != "sage":
        graph = dgl.add_self_loop(dgl.remove_self_loop(graph))
    graph.create_formats_()
    layers = torch.nn.ModuleList(_layers(model, x.shape[1], hidden, int(y.max()) + 1, heads))
    optimiser = torch.optim.Adam(layers.parameters(), lr=0.01)

    def epoch() -> float:
        started = time.perf_counter()
        optimiser.zero_grad()
        between = functional.dropout(layers[0](graph, x).flatten(1).relu(), 0.5)
        functional.cross_entropy(layers[1](graph, between).flatten(1), y).backward()
        optimiser.step()
        return time.perf_counter() - started

    wait_for_turn()
    epoch()
    timed = time_in_turns(epoch)
    print(json.dumps({"seconds": statistics.median(timed), "threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
