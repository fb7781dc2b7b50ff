import numpy as np
import pytest
import torch

from edgefuse import Graph
from edgefuse.graph import row_order
from edgefuse.graph.generators import communities
from edgefuse.graph.graph import topology_of


def test_planted_communities_are_visited_together():
    data = communities(20_000, 400_000, 0.8, 1, 20)
    topology = topology_of(Graph(data.edge_index))
    labels, (source, target) = row_order.Communities(topology.rows()).labels(), data.edge_index.numpy()
    assert (labels[source] == labels[target]).mean() > 0.75
    assert np.bincount(labels).max() < 2500

    visit = topology.layout(False, 0, ordered=True).visit
    assert sorted(visit) == list(range(20_000))
    assert (np.diff(data.y.numpy()[visit]) == 0).mean() > 0.7  # about 0.8, as threads race; by chance, 0.05


@pytest.mark.parametrize("reverse", [False, True])
def test_a_shuffled_mesh_is_visited_front_by_front(reverse):
    side, nodes = 150, 150 * 150 + 9  # some nodes have no edge
    grid = torch.randperm(nodes)[: side * side].view(side, side)
    pairs = torch.cat([torch.stack([each[1:], each[:-1]]).flatten(1) for each in (grid, grid.t())], 1)
    layout = topology_of(Graph(torch.cat([pairs, pairs.flip(0)], 1), nodes)).layout(reverse, 0, ordered=True)
    assert sorted(layout.visit) == list(range(nodes))
    source, target = np.argsort(layout.visit)[pairs.numpy()]
    assert abs(source - target).max() <= 4 * side
