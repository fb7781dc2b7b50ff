import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgefuse.core.errors import CompileError, EdgefuseWarning, GraphError
from edgefuse.graph.generators import communities
from edgefuse.graph.partitioning.parts import partition
from edgefuse.jit import calls

pytestmark = pytest.mark.cpu_tensors
both_methods = pytest.mark.parametrize("metis", [False, True])


def grid(side):
    """With shuffled ids, and each edge one way only."""
    ids = torch.randperm(side * side).view(side, side)
    return torch.cat([ids[:-1].flatten(), ids[:, :-1].flatten()]), torch.cat(
        [ids[1:].flatten(), ids[:, 1:].flatten()]
    )


def cut(labels, sources, targets):
    return int((labels[sources] != labels[targets]).sum())


def assert_balanced(labels, parts):
    sizes, mean = labels.bincount(minlength=parts), len(labels) / parts
    assert len(sizes) == parts
    assert min(0.97 * mean, math.floor(mean)) <= sizes.min()
    assert sizes.max() <= max(1.03 * mean, math.ceil(mean))


@given(
    st.integers(1, 3000),
    st.integers(1, 400),
    st.integers(0, 8),
    st.sampled_from([1, 4, 40]),
    st.integers(0, 99),
)
def test_parts_are_balanced_whatever_the_graph(nodes, parts, degree, skew, seed):
    random = np.random.default_rng(seed)
    sources = torch.from_numpy(random.integers(0, nodes, nodes * degree // 2))
    targets = torch.from_numpy(random.random(len(sources)) ** skew * nodes).long()
    assert_balanced(partition(sources, targets, nodes, parts, metis=False), parts)


@both_methods
@pytest.mark.parametrize("recursive", [False, True])
def test_a_grid_is_cut_nearly_as_well_as_by_squares(metis, recursive):
    ends = grid(100)
    labels = partition(*ends, 10_000, 100, recursive, metis=metis)
    assert cut(labels, *ends) < 1.25 * (2 * 9 * 100)
    assert labels.bincount().max() <= 103


def test_planted_communities_are_found():
    data = communities(6000, 120_000, 0.9, 1, 12)
    labels = partition(*data.edge_index, 6000, 12, metis=False)
    assert cut(labels, *data.edge_index) < 1.1 * cut(data.y, *data.edge_index)


def test_threads_and_seeds_do_not_matter_and_the_generator_is_untouched():
    ends, results = grid(150), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        state = torch.manual_seed(threads).get_state()
        results.append(partition(*ends, 150 * 150, 37, metis=False))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*results)


@both_methods
@pytest.mark.parametrize("light", [0.01, 1])
def test_light_edges_are_the_ones_cut(metis, light):
    ring, weights = torch.arange(200), torch.full((200,), 100.0 * light)
    weights[[36, 136]] = light
    labels = partition(ring, ring.roll(-1), 200, 2, edge_weight=weights, metis=metis)
    assert (labels != labels.roll(-1)).nonzero().flatten().tolist() == [36, 136]


@both_methods
def test_node_weights_are_what_is_balanced(metis):
    path, weights = torch.arange(4000), torch.linspace(0, 1, 4000)
    labels = partition(path[:-1], path[1:], 4000, 5, node_weight=weights, metis=metis)
    assert labels.bincount(weights).max() < 1.04 * weights.sum() / 5


def test_one_node_may_outweigh_all_others():
    weights = torch.ones(900).index_fill(0, torch.tensor([5]), 1e6)
    labels = partition(*grid(30), 900, 16, node_weight=weights, metis=False)
    assert labels.min() >= 0
    assert labels.max() < 16


def test_without_kernels_parts_are_still_balanced_and_local(monkeypatch):
    def refuse(*_):
        raise CompileError("no LLVM")

    monkeypatch.setattr(calls, "compiled", refuse)
    ends = grid(40)
    with pytest.warns(EdgefuseWarning, match="no LLVM"):
        labels = partition(*ends, 1600, 4, metis=False)
    assert_balanced(labels, 4)
    assert cut(labels, *ends) < 250


@both_methods
def test_bad_input_is_named(metis):
    sources, targets = torch.tensor([0, 1, 2]), torch.tensor([1, 2, 3])
    with pytest.raises(GraphError, match="target node 3"):
        partition(sources, targets, 3, 2, metis=metis)
    with pytest.raises(GraphError, match="source node -1"):
        partition(sources - 1, targets, 4, 2, metis=metis)
    with pytest.raises(ValueError, match="at least 1"):
        partition(sources, targets, 4, 0, metis=metis)
    with pytest.raises(ValueError, match="edge 1 has weight nan"):
        partition(sources, targets, 4, 2, edge_weight=torch.tensor([1, math.nan, 1]), metis=metis)
    with pytest.raises(ValueError, match="3 node weights for 4 nodes"):
        partition(sources, targets, 4, 2, node_weight=torch.ones(3), metis=metis)
