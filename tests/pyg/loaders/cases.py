"""Loaders with every option, and a digest of all that each yields.

`python -m tests.pyg.loaders.cases` records pyg-lib's digests, in an environment that has it.
"""

import hashlib
import itertools
import json
from pathlib import Path

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from tests.support import random_edges

RECORDED = Path(__file__).with_name("pyg_lib_digests.json")
CITES, WRITES, WRITTEN = ("paper", "cites", "paper"), ("author", "writes", "paper"), ("paper", "by", "author")


def graph(nodes=3000, edges=60_000):
    return Data(
        x=torch.randint(100, (nodes, 100)).float(),
        edge_index=random_edges(nodes, nodes, edges),
        edge_attr=torch.randint(100, (edges, 3)).float(),
        time=torch.randint(50, (nodes,)),
        edge_time=torch.randint(50, (edges,)),
    )


def hub_graph():
    """Draws take 32 bits from degree 65,536 on, and some of these nodes' draws are on either side of that."""
    degrees = torch.tensor([7, 65_535, 65_536, 9, 65_538, 3, 70_000, 11])
    targets = torch.arange(8).repeat_interleave(degrees)
    return Data(edge_index=torch.stack([torch.randint(40, (len(targets),)), targets]), num_nodes=40)


def typed_graph():
    data = HeteroData()
    for kind, count in (("paper", 900), ("author", 400), ("venue", 5)):
        data[kind].x, data[kind].time = torch.randint(100, (count, 4)).float(), torch.randint(50, (count,))
    for seed, kind in enumerate((CITES, WRITES, WRITTEN)):
        edges = 40_000 if kind == CITES else 9000  # pyg-lib sorts few edges in another way
        data[kind].edge_index = random_edges(data[kind[0]].num_nodes, data[kind[2]].num_nodes, edges, seed)
        data[kind].edge_time = torch.randint(50, (edges,))
    return data


def partly_timed_graph():
    data = typed_graph()
    del data["author"].time, data[WRITES].edge_time
    return data


def narrow_graph():
    data = graph()
    data.edge_index = data.edge_index.int()
    return data


def sorted_graph():
    data = graph()
    return Data(x=data.x, edge_index=data.edge_index[:, data.edge_index[1].argsort(stable=True)])


def nodes(make, fan_outs=(5, 3), kind=None, timed=False, **options):
    def loader(**more):
        data, seeds = make(), torch.randperm(40)
        seeds = seeds if kind is None else (kind, seeds)
        times = torch.randint(10, 60, (40,)) if timed else None
        fans = list(fan_outs) if isinstance(fan_outs, tuple) else fan_outs
        return NeighborLoader(data, fans, seeds, times, batch_size=25, shuffle=True, **options, **more)

    return loader


def links(make, kind=None, timed=False, **options):
    def loader(**more):
        data = make()
        pairs = (data[kind] if kind else data).edge_index[:, :60]
        pairs = (kind, pairs) if kind else pairs
        times = torch.randint(10, 60, (60,)) if timed else None
        return LinkNeighborLoader(
            data, [4, 3], pairs, None, times, batch_size=32, shuffle=True, **options, **more
        )

    return loader


def _cases():
    for replace, disjoint, fan_outs in itertools.product(
        (False, True), (False, True), ((15, 10, 5), (-1, 2), (3, 0, 3), (200,), ())
    ):
        yield (
            f"{fan_outs}, {replace=}, {disjoint=}",
            nodes(graph, fan_outs, replace=replace, disjoint=disjoint),
        )
    for replace in (False, True):
        yield f"hubs, {replace=}", nodes(hub_graph, (5, 4), replace=replace)
        yield f"typed, {replace=}", nodes(typed_graph, (4, 3, 2), "paper", replace=replace)
    yield "few edges", nodes(lambda: graph(300, 5000))
    yield "32-bit indices", nodes(narrow_graph, disjoint=True)
    yield "sorted", nodes(sorted_graph, is_sorted=True)
    yield "bidirectional", nodes(graph, subgraph_type="bidirectional")
    yield "typed, bidirectional", nodes(typed_graph, kind="paper", subgraph_type="bidirectional")
    yield "typed, disjoint", nodes(typed_graph, kind="author", disjoint=True)
    yield (
        "typed, by edge type",
        nodes(typed_graph, {CITES: [3, 0], WRITES: [-1, 2], WRITTEN: [1, 4]}, "paper"),
    )
    yield "the seeds' own times", nodes(graph, time_attr="time")
    yield "typed, the seeds' own times", nodes(typed_graph, kind="paper", time_attr="time")
    for time, strategy in itertools.product(("time", "edge_time"), ("uniform", "last")):
        options = {"timed": True, "time_attr": time, "temporal_strategy": strategy}
        yield f"{time}, {strategy}", nodes(graph, (5, -1), **options)
        yield f"typed, {time}, {strategy}", nodes(typed_graph, kind="paper", **options)
        yield f"partly timed, {time}, {strategy}", nodes(partly_timed_graph, kind="paper", **options)
        yield f"links, {time}, {strategy}", links(graph, neg_sampling="binary", **options)
        yield (
            f"typed links, {time}, {strategy}",
            links(typed_graph, WRITES, neg_sampling="triplet", **options),
        )
    for negatives, disjoint in itertools.product((None, "binary", "triplet"), (False, True)):
        options = {"neg_sampling": negatives, "disjoint": disjoint}
        yield f"links, {negatives}, {disjoint=}", links(graph, **options)
        for kind in (CITES, WRITES):
            yield f"{kind[1]} links, {negatives}, {disjoint=}", links(typed_graph, kind, **options)


CASES = dict(_cases())


def contents(batch):
    """Of the attributes that every supported release of PyG gives."""
    for store in batch.stores:
        for name, value in sorted(store.items()):
            if isinstance(value, torch.Tensor) and not name.startswith("_"):
                yield repr((name, value.dtype, value.shape)).encode() + value.contiguous().numpy().tobytes()
            elif name.startswith("num_sampled"):
                yield repr(value).encode()


def digest(name, **options):
    """Of one epoch, and of the generator's next draw."""
    torch.manual_seed(0)
    parts = [part for batch in CASES[name](**options) for part in contents(batch)]
    return hashlib.sha256(b"".join([*parts, torch.randint(2**62, (1,)).numpy().tobytes()])).hexdigest()[:16]


if __name__ == "__main__":
    import pyg_lib  # noqa: F401

    torch.set_num_threads(1)  # on more, its edge types race for one stream of bits
    digests = {name: digest(name) for name in CASES}
    digests["two workers"] = digest("the seeds' own times", num_workers=2)
    RECORDED.write_text(json.dumps(digests, indent=0) + "\n")
