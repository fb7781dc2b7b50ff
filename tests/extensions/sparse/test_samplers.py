"""The stand-in's samplers: what they return, and how often."""

import collections

import pytest
import torch

from edgefuse.core.errors import GraphError
from edgefuse.extensions.sparse import SparseTensor
from edgefuse.extensions.sparse.samplers import ego_k_hop_sample_adj
from tests.support import random_edges

pytestmark = pytest.mark.cpu_tensors
EDGES = random_edges(30, 30, 150)
# With many nodes that have no edges, the samplers sort where they would otherwise use a table.
each_size = pytest.mark.parametrize("nodes", [30, 100_000])


def graph(nodes):
    return SparseTensor(row=EDGES[1], col=EDGES[0], value=torch.arange(150), sparse_sizes=(nodes, nodes))


def edges_among(nodes):
    return torch.isin(EDGES, nodes).all(0).nonzero().view(-1).tolist()


@each_size
@pytest.mark.parametrize(("count", "replace"), [(-1, False), (0, False), (3, False), (3, True)])
def test_sample_adj(nodes, count, replace):
    seeds = torch.tensor([4, 0, 29, 1])
    sampled, found = graph(nodes).sample_adj(seeds, count, replace)
    row, col, ids = sampled.coo()
    assert torch.equal(torch.stack([found[col], found[row]]), EDGES[:, ids])
    assert found[:4].tolist() == seeds.tolist()
    assert sorted(found.tolist()) == sorted({*seeds.tolist(), *EDGES[0, ids].tolist()})
    degrees = EDGES[1].bincount(minlength=30)[seeds]
    wanted = degrees if count < 0 else (degrees > 0) * count if replace else degrees.clamp(max=count)
    assert sampled.storage.rowcount().tolist() == wanted.tolist()
    assert replace or len(ids.unique()) == len(ids)
    assert (sampled.storage.keys().diff() >= 0).all()


def test_every_choice_of_neighbours_is_equally_likely():
    star = SparseTensor.from_dense(torch.arange(1.0, 5.0).view(1, 4))
    chosen = star.sample_adj(torch.zeros(12_000, dtype=torch.long), 2)[0].storage.value().view(-1, 2)
    counts = collections.Counter(map(frozenset, chosen.tolist()))
    assert len(counts) == 6
    assert all(abs(count - 2000) < 180 for count in counts.values()), counts


@each_size
def test_saint_subgraph(nodes):
    chosen = torch.tensor([7, 0, 1, 2, 12])
    subgraph, positions = graph(nodes).saint_subgraph(chosen)
    row, col, ids = subgraph.coo()
    assert torch.equal(torch.stack([chosen[col], chosen[row]]), EDGES[:, ids])
    assert sorted(ids.tolist()) == edges_among(chosen)
    assert torch.equal(graph(nodes).storage.value()[positions], ids)


@each_size
@pytest.mark.parametrize("count", [2, 150])
def test_ego_graphs(nodes, count):
    rowptr, col, ids = graph(nodes).csr()
    roots = torch.tensor([3, 29, 0])
    pointers, columns, found, positions, starts, places = ego_k_hop_sample_adj(
        rowptr, col, roots, 2, count, False
    )
    assert torch.equal(found[places], roots)
    assert torch.equal(
        torch.stack([found[columns], found.repeat_interleave(pointers.diff())]), EDGES[:, ids[positions]]
    )
    for root, start, end in zip(roots, starts, starts[1:], strict=False):
        reachable = root.view(1)
        for _ in range(2):
            reachable = torch.cat([reachable, EDGES[0, torch.isin(EDGES[1], reachable)]]).unique()
        block = found[start:end]
        assert (
            torch.equal(block, reachable)
            if count == 150
            else len(block) <= 7 and torch.isin(block, reachable).all()
        )
        assert sorted(ids[positions[pointers[start] : pointers[end]]].tolist()) == edges_among(block)


def test_walks_and_draws_follow_entries_and_stay_on_an_empty_row():
    chain = SparseTensor(row=torch.tensor([0, 1]), col=torch.tensor([1, 2]), sparse_sizes=(3, 3))
    assert chain.random_walk(torch.tensor([0]), 3).tolist() == [[0, 1, 2, 2]]
    assert chain.sample(2).tolist() == [[1, 1], [2, 2], [2, 2]]
    chain.storage.col()[1] = 0
    assert chain.random_walk(torch.tensor([0]), 3).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize("node", [-1, 30])
def test_a_node_out_of_range_is_named(node):
    matrix, nodes = graph(30), torch.tensor([0, node])
    for call in (matrix.sample_adj, matrix.random_walk, lambda nodes, _: matrix.saint_subgraph(nodes)):
        with pytest.raises(GraphError, match=f" {node},"):
            call(nodes, 2)
