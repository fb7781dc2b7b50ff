import pytest
import torch
import torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData, ClusterLoader

import edgefuse
from edgefuse.core.errors import GraphError
from edgefuse.graph.generators import communities
from edgefuse.graph.partitioning import parts

pytestmark = pytest.mark.cpu_tensors


@pytest.fixture(params=["ours", "pymetis"])
def data(request, monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_METIS", False)
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SPARSE", False)
    if request.param == "ours":
        monkeypatch.setattr(parts, "has_metis", lambda: False)
    edges = communities(600, 8000, 0.9, 1, 6).edge_index
    edgefuse.patch()
    return Data(edge_index=edges, n_id=torch.arange(600), e_id=torch.arange(8000), num_nodes=600)


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_batches_are_the_subgraphs_of_good_parts(data, recursive, sparse_format):
    clusters = ClusterData(data, 6, recursive, log=False, sparse_format=sparse_format)
    assert sum(part.num_edges for part in clusters) > 0.85 * data.num_edges
    batches = list(ClusterLoader(clusters, batch_size=2, shuffle=True))
    assert torch.equal(torch.cat([batch.n_id for batch in batches]).sort().values, data.n_id)
    for batch in batches:
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert batch.num_edges == torch.isin(data.edge_index, batch.n_id).all(0).sum()


def test_edges_between_clusters_can_be_kept(data):
    clusters = ClusterData(data, 6, log=False, keep_inter_cluster_edges=True)
    assert sum(part.num_edges for part in clusters) == data.num_edges


def test_a_saved_partition_opens_without_the_patch(data, tmp_path):
    first = ClusterData(data, 6, save_dir=tmp_path, log=False)
    edgefuse.unpatch()
    again = ClusterData(data, 6, save_dir=tmp_path, log=False)
    assert torch.equal(again.partition.node_perm, first.partition.node_perm)
    with pytest.raises(ImportError, match="requires either"):
        ClusterData(data, 6, log=False)


def test_an_edge_out_of_range_is_named(data):
    data.edge_index[1, 7] = 600
    with pytest.raises(GraphError, match="edge 7 has target node 600"):
        ClusterData(data, 6, log=False)
