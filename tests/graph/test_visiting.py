import numpy as np

from edgefuse import Graph
from edgefuse.graph import visiting
from edgefuse.graph.generators import communities
from edgefuse.graph.graph import topology_of


def test_planted_communities_are_visited_together():
    data = communities(20_000, 400_000, 0.8, 1, 20)
    topology = topology_of(Graph(data.edge_index))
    labels, (source, target) = visiting.communities(topology.rows()), data.edge_index.numpy()
    assert (labels[source] == labels[target]).mean() > 0.75
    assert np.bincount(labels).max() < 2500

    visit = topology.layout(False, 0, ordered=True).visit
    assert sorted(visit) == list(range(20_000))
    assert (np.diff(data.y.numpy()[visit]) == 0).mean() > 0.7  # about 0.8, as threads race; by chance, 0.05
