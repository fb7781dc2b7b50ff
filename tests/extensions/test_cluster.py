"""The stand-in for torch_cluster. `tests/graph/test_geometry.py` covers its searches and fps."""

import importlib.util

import pytest
import torch

import edgefuse
from edgefuse.extensions import cluster
from tests.gpu import devices
from tests.support import torchscript

ROW, COL = torch.tensor([0, 0, 1, 1, 1, 2, 2, 3, 3, 3]), torch.tensor([1, 2, 0, 2, 3, 0, 1, 1, 3, 4])
X = torch.rand(40, 3, generator=torch.Generator().manual_seed(0))
BATCH = torch.arange(40) // 25
CALLS = {
    "knn": (X, X[::2], 3, BATCH, BATCH[::2].clone()),
    "knn_graph": (X, 3, BATCH),
    "radius": (X[:10], X, 0.4),
    "radius_graph": (X[:10], 0.6),
    "nearest": (X, X[::4], BATCH, BATCH[::4]),
    "fps": (X, BATCH, 0.3, False),
    "grid_cluster": (X, torch.tensor([0.3, 0.2, 0.5])),
    "graclus_cluster": (ROW, COL),
    "random_walk": (ROW.flip(0), COL.flip(0), torch.arange(5), 4),
}


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def test_the_patch_answers_its_import():
    edgefuse.patch()
    import torch_cluster
    from torch_cluster.knn import knn_graph

    assert knn_graph(torch.tensor([[0.0], [1.0], [3.0]]), 1).tolist() == [[1, 0, 1], [0, 1, 2]]
    assert len(torch_cluster.__all__) == 10
    assert all(getattr(torch_cluster, name) is getattr(cluster, name) for name in torch_cluster.__all__)


@pytest.mark.skipif(importlib.util.find_spec("torch_cluster") is None, reason="needs torch-cluster")
@pytest.mark.parametrize("name", CALLS)
def test_equal_to_the_real_package(name):
    import torch_cluster

    ours, real = (seeded(getattr(package, name), *CALLS[name]) for package in (cluster, torch_cluster))
    assert torch.equal(ours, real)


@pytest.mark.cpu_tensors  # whose generator drew them
def test_answers_recorded_from_torch_cluster():
    nodes, edges = seeded(cluster.random_walk, *CALLS["random_walk"], return_edge_indices=True)
    assert nodes.tolist() == [
        [0, 2, 0, 1, 3],
        [1, 0, 2, 0, 2],
        [2, 1, 2, 1, 2],
        [3, 4, 4, 4, 4],
        [4, 4, 4, 4, 4],
    ]
    assert edges.tolist() == [[1, 5, 0, 4], [2, 1, 5, 1], [6, 3, 6, 3], [9, -1, -1, -1], [-1, -1, -1, -1]]
    assert seeded(cluster.graclus_cluster, ROW, COL).tolist() == [0, 1, 0, 1, 4]
    assert seeded(cluster.graclus_cluster, ROW, COL, 4 - torch.arange(10.0), 6).tolist() == [0, 0, 2, 3, 4, 5]
    assert cluster.fps(*CALLS["fps"]).tolist() == [0, 7, 1, 14, 12, 24, 8, 23, 25, 33, 37, 34, 38]


@pytest.mark.parametrize("name", CALLS)
def test_torchscript_and_compile(name):
    function = getattr(cluster, name)
    expected = seeded(function, *CALLS[name])
    with devices.unplaced():
        assert torch.equal(seeded(torch.compile(function, backend="eager"), *CALLS[name]), expected)
    assert torch.equal(seeded(torchscript().script(function), *CALLS[name]), expected)


@pytest.mark.cpu_tensors  # it moves them itself
@pytest.mark.parametrize("name", ["knn", "radius_graph", "nearest", "fps", "grid_cluster", "random_walk"])
def test_results_are_on_the_inputs_device(name):
    function = getattr(cluster, name)
    expected = seeded(function, *CALLS[name])
    with devices.on("simulated"):
        result = seeded(
            function, *(each.to("meta") if torch.is_tensor(each) else each for each in CALLS[name])
        )
        assert result.is_meta
        assert torch.equal(result.cpu(), expected)


@pytest.mark.parametrize("weighted", [False, True])
def test_graclus_gives_a_maximal_matching(weighted):
    ends = torch.randint(200, (2, 300))
    row, col = torch.cat([ends, ends.flip(0)], 1)
    labels = cluster.graclus_cluster(row, col, torch.rand(600) if weighted else None, 200)
    sizes, edges = labels.bincount()[labels], set(zip(row.tolist(), col.tolist(), strict=True))
    assert sizes.max() == 2
    assert all(
        label == node or (label < node and (label, node) in edges)
        for node, label in enumerate(labels.tolist())
    )
    assert not ((sizes[row] == 1) & (sizes[col] == 1) & (row != col)).any()


def test_grid_cells_count_along_the_first_axis():
    points, size = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]]), torch.tensor([5.0, 5])
    assert cluster.grid_cluster(points, size).tolist() == [0, 5, 3, 0, 1]
    bounds = torch.tensor([-1.0, -1]), torch.tensor([18.0, 14])
    assert cluster.grid_cluster(points, size, *bounds).tolist() == [0, 10, 4, 0, 1]
    assert cluster.grid_cluster(points[:, 0].long(), torch.tensor([5])).tolist() == [0, 2, 0, 0, 1]


@pytest.mark.parametrize(("size", "counts"), [(3, [3, 0, 2]), (0.5, [3, 0, 1]), (1, [5, 0, 2])])
def test_neighbor_sampler_draws_evenly_without_replacement(size, counts):
    pointers = torch.tensor([0, 2, 2, 7])
    edges = cluster.neighbor_sampler(torch.tensor([2, 1, 0]).repeat(2000), pointers, size).view(
        2000, sum(counts)
    )
    assert (edges[:, : counts[0]] >= 2).all()
    assert (edges.sort().values.diff() > 0).all()
    shares = edges.flatten().bincount() / 2000
    assert shares.tolist() == pytest.approx([counts[2] / 2] * 2 + [counts[0] / 5] * 5, abs=0.04)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cluster.random_walk(ROW, COL, ROW, 2, num_nodes=3), "row runs from 0 to 3"),
        (lambda: cluster.random_walk(ROW, COL, ROW, 2, num_nodes=4), "target node 4"),
        (lambda: cluster.random_walk(ROW, COL - 1, ROW, 2), "target node -1"),
        (lambda: cluster.random_walk(COL, ROW, ROW, 2, coalesced=False), "sorted by row"),
        (lambda: cluster.random_walk(ROW, COL[1:], ROW, 2), "one length"),
        (lambda: cluster.graclus_cluster(ROW, COL, torch.ones(3)), "weight must have shape"),
        (lambda: cluster.graclus_cluster(ROW, COL, num_nodes=4), "target node 4"),
        (lambda: cluster.grid_cluster(X, torch.ones(2)), "need 3 numbers each"),
        (lambda: cluster.grid_cluster(X, torch.zeros(3)), "must be positive"),
        (lambda: cluster.neighbor_sampler(torch.tensor([-1]), ROW, 2), "start runs from -1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()


def test_a_batch_may_hold_whole_floats():
    points = torch.tensor([[0.0], [5.0], [1.0], [6.0]])
    assert cluster.knn_graph(points, 1, torch.tensor([0.0, 0, 1, 1]))[0].tolist() == [1, 0, 3, 2]
    with pytest.raises(TypeError, match="must hold integers"):
        cluster.knn_graph(points, 1, torch.tensor([0.0, 0, 0.5, 1]))
