"""The cuts of a batch into runs of whole graphs, on which threads rely not to write the same row."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgefuse.graph.edge_ends import edge_ends

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]


def parts_of(edges, nodes, count):
    return edge_ends(torch.tensor(edges).t(), nodes, is_reversed=False).independent_parts(count)


def test_equal_graphs_are_shared_out_evenly():
    pairs = [pair for first in range(0, 24, 3) for pair in ((first + 1, first), (first, first + 1))]
    assert parts_of(pairs, 25, 4).tolist() == [[0, 0], [4, 5], [8, 11], [12, 17], [16, 25]]


def test_one_edge_between_the_first_and_last_graph_leaves_no_cut():
    assert parts_of([*((node, node) for node in range(40)), (39, 0)], 40, 4) is None


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=1, max_size=90),
    st.sampled_from([4, 8, 32]),
)
def test_the_parts_hold_all_nodes_and_edges_and_no_edge_leaves_its_part(steps, count):
    sources = list(itertools.accumulate(step for step, _ in steps))
    edges = [(source, max(source + reach, 0)) for source, (_, reach) in zip(sources, steps, strict=True)]
    nodes = sources[-1] + 4
    bounds = (
        edge_ends(torch.tensor(edges).t(), nodes, is_reversed=False)._finest_parts[:: 32 // count].tolist()
    )
    assert (bounds[0], bounds[-1]) == ([0, 0], [len(edges), nodes])
    for (first_edge, first_node), (end_edge, end_node) in itertools.pairwise(bounds):
        assert first_edge <= end_edge and first_node <= end_node
        assert all(first_node <= node < end_node for edge in edges[first_edge:end_edge] for node in edge)
