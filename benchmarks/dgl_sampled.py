"""DGL's step for each case of `workloads/sampled.py`, on its blocks. It runs in DGL's own environment."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import dgl
import numpy as np
import torch
from dgl import dataloading, graphbolt
from dgl.nn import GATConv, HeteroGraphConv, SAGEConv
from torch import Tensor, nn
from torch.nn import functional

_WARM_UP_STEPS = 2
_MIN_TIMED_STEPS = 4
_MIN_TIMED_SECONDS = 2.0
_TYPES = ("user", "item")

Step = Callable[[], object]


def _sage_layers(*widths: int) -> nn.ModuleList:
    return nn.ModuleList(SAGEConv(*pair, "mean") for pair in itertools.pairwise(widths))


def _between(x: Tensor) -> Tensor:
    return functional.dropout(x.relu(), 0.5)


def _through(layers: nn.ModuleList, blocks: list[Any], x: Tensor) -> Tensor:
    for layer, block in zip(layers[:-1], blocks, strict=False):
        x = _between(layer(block, x))
    return layers[-1](blocks[-1], x)


def _batches(graph: Any, sampler: Any, items: Tensor, size: int = 1024) -> Iterator[Any]:
    return iter(dataloading.DataLoader(graph, items, sampler, batch_size=size, shuffle=True))


def _sampler(*fan_outs: int) -> Any:
    return dataloading.NeighborSampler(fan_outs[::-1])  # DGL lists the first layer first


def _training(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def _sage(graph: Any, x: Tensor, y: Tensor, *fan_outs: int) -> Step:
    layers = _sage_layers(100, *[256] * (len(fan_outs) - 1), 47)
    batches = _batches(graph, _sampler(*fan_outs), graph.nodes())

    def loss() -> Tensor:
        nodes, seeds, blocks = next(batches)
        return functional.cross_entropy(_through(layers, blocks, x.index_select(0, nodes)), y[seeds])

    return _training(layers, loss)


def _gat(graph: Any, x: Tensor, y: Tensor) -> Step:
    """Without PyG's self loops, which would be more work."""
    widths = ((100, 32), (128, 32), (128, 47))
    convs = nn.ModuleList(GATConv(*pair, 4, allow_zero_in_degree=True) for pair in widths)
    skips = nn.ModuleList(map(nn.Linear, (100, 128, 128), (128, 128, 47)))
    batches = _batches(graph, _sampler(10, 10, 10), graph.nodes(), 512)

    def loss() -> Tensor:
        nodes, seeds, blocks = next(batches)
        h = x.index_select(0, nodes)
        for conv, skip, block in zip(convs[:-1], skips, blocks, strict=False):
            h = conv(block, h).flatten(1) + skip(h[: block.num_dst_nodes()])
            h = functional.dropout(functional.elu(h), 0.5)
        out = convs[-1](blocks[-1], h).mean(1) + skips[-1](h[: len(seeds)])
        return functional.cross_entropy(out, y[seeds])

    return _training(nn.ModuleList([convs, skips]), loss)


def _links(graph: Any, x: Tensor, y: Tensor) -> Step:
    layers = _sage_layers(100, 256, 256)
    negatives = dataloading.negative_sampler.GlobalUniform(1, exclude_self_loops=False, replace=True)
    sampler = dataloading.as_edge_prediction_sampler(_sampler(10, 5), negative_sampler=negatives)
    batches = _batches(graph, sampler, torch.arange(0, graph.num_edges(), 100))

    def loss() -> Tensor:
        nodes, *pairs, blocks = next(batches)
        z = _through(layers, blocks, x.index_select(0, nodes))
        scores = [dgl.ops.u_dot_v(each, z, z).view(-1) for each in pairs]
        labels = torch.cat([torch.ones_like(scores[0]), torch.zeros_like(scores[1])])
        return functional.binary_cross_entropy_with_logits(torch.cat(scores), labels)

    return _training(layers, loss)


def _typed(graph: Any, x: Tensor, y: Tensor) -> Step:
    """Only GraphBolt samples by time."""
    sources, targets = graph.edges()
    edges = {}
    for source in range(2):
        for target in range(2):
            is_of_type = (sources % 2 == source) & (targets % 2 == target)
            kind = (_TYPES[source], f"to{source}{target}", _TYPES[target])
            edges[kind] = (sources[is_of_type] // 2, targets[is_of_type] // 2)
    users = len(x) // 2
    fused = graphbolt.from_dglgraph(dgl.heterograph(edges, dict.fromkeys(_TYPES, users)))
    fused.edge_attributes = {"time": torch.randint(1000, (graph.num_edges(),))}
    features = {name: x[at::2].contiguous() for at, name in enumerate(_TYPES)}
    items = graphbolt.ItemSet(
        (torch.arange(users), y[::2], torch.randint(500, 1000, (users,))), ("seeds", "labels", "timestamp")
    )
    seeds = graphbolt.ItemSampler(graphbolt.ItemSetDict({"user": items}), batch_size=1024, shuffle=True)
    fan_outs = [torch.full((len(edges),), each) for each in (5, 10)]
    batches = iter(seeds.temporal_sample_neighbor(fused, fan_outs, edge_timestamp_attr_name="time"))
    layers = nn.ModuleList(
        HeteroGraphConv({kind[1]: SAGEConv(*pair, "mean") for kind in edges})
        for pair in ((100, 256), (256, 47))
    )

    def loss() -> Tensor:
        batch = next(batches)
        first, second = batch.blocks
        h = {name: features[name].index_select(0, nodes) for name, nodes in batch.input_nodes.items()}
        h = {name: _between(each) for name, each in layers[0](first, h).items()}
        return functional.cross_entropy(layers[1](second, h)["user"], batch.labels["user"])

    return _training(layers, loss)


def _inference(graph: Any, x: Tensor, y: Tensor) -> Step:
    x_all = torch.randn(len(x), 256)
    conv = SAGEConv(256, 256, "mean").eval()
    batches = _batches(graph, _sampler(-1), graph.nodes(), 4096)

    @torch.no_grad()
    def step() -> float:
        nodes, _, (block,) = next(batches)
        return conv(block, x_all.index_select(0, nodes)).relu().mean().item()

    return step


CASES: dict[str, Callable[..., Step]] = {
    "sampled-sage": lambda *data: _sage(*data, 15, 10, 5),
    "sampled-gat": _gat,
    "sampled-two-hops": lambda *data: _sage(*data, 25, 10),
    "sampled-links": _links,
    "sampled-typed": _typed,
    "sampled-inference": _inference,
}


def main(path: str, case: str) -> None:
    with np.load(path) as arrays:
        x, edge_index, y = (torch.from_numpy(arrays[name]).clone() for name in ("x", "edge_index", "y"))
    graph = dgl.graph(tuple(edge_index), num_nodes=len(y))
    graph.create_formats_()
    step = CASES[case](graph, x, y)
    for _ in range(_WARM_UP_STEPS):
        step()
    timed: list[float] = []
    while len(timed) < _MIN_TIMED_STEPS or sum(timed) < _MIN_TIMED_SECONDS:
        started = time.perf_counter()
        step()
        timed.append(time.perf_counter() - started)
    print(json.dumps({"seconds": statistics.median(timed)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
