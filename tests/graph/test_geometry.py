import math

import numpy as np
import pytest
import torch

from edgefuse.core.errors import CompileError, GraphError
from edgefuse.extensions import cluster
from edgefuse.graph.geometry import neighbours, small_search
from edgefuse.jit import calls


@pytest.fixture(params=["tiles", "one launch"])
def either_search(request, monkeypatch):
    monkeypatch.setattr(small_search, "_MAX_QUERIES", 0 if request.param == "tiles" else 10**9)


def cloud(sizes, width, dtype=torch.float32):
    """On a grid, so that distances are exact, and tie often."""
    side = max(2, round(2 * max(sizes) ** (1 / width)))
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randint(side, (sum(sizes), width)).to(dtype), batch


def squared_distances(x, y, batch_x, batch_y):
    x, y = x.double(), y.double()
    distances = sum((y[:, None, axis] - x[None, :, axis]) ** 2 for axis in range(x.shape[1]))
    return distances.masked_fill(batch_y[:, None] != batch_x, math.inf).nan_to_num(math.inf, math.inf)


def dense_knn(distances, k):
    values, points = distances.sort(stable=True)
    found = values[:, :k].isfinite()
    return torch.stack([found.nonzero()[:, 0], points[:, :k][found]])


def dense_radius(distances, r, limit):
    near = distances < r * r
    return (near & (near.cumsum(1) <= limit)).nonzero().T


SHAPES = [
    ([1], 3, torch.float32),
    ([5, 0, 33, 128, 1], 3, torch.float32),  # no tree
    ([129, 0, 2, 256], 1, torch.float64),  # one level
    ([700, 31, 257], 3, torch.float32),
    ([384, 32], 8, torch.float64),
    ([300, 40], 67, torch.float32),
    ([2100, 3], 2, torch.float32),  # three
]


@pytest.mark.parametrize(("sizes", "width", "dtype"), SHAPES)
@pytest.mark.usefixtures("either_search")
def test_searches_between_two_sets_equal_brute_force(sizes, width, dtype):
    x, batch_x = cloud(sizes, width, dtype)
    y, batch_y = x[torch.randint(len(x), (150,))] + 1, torch.randint(len(sizes) + 1, (150,)).sort().values
    distances = squared_distances(x, y, batch_x, batch_y)
    for k in (0, 1, 8, 9, 140, 10**9):
        assert torch.equal(cluster.knn(x, y, k, batch_x, batch_y), dense_knn(distances, k))
        for r in (0.0, 2.0, 9.5, math.inf):
            assert torch.equal(cluster.radius(x, y, r, batch_x, batch_y, k), dense_radius(distances, r, k))


@pytest.mark.parametrize(("sizes", "width", "dtype"), SHAPES[:-1])
@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.usefixtures("either_search")
def test_graphs_equal_brute_force_on_any_threads(sizes, width, dtype, loop):
    x, batch = cloud(sizes, width, dtype)
    distances = squared_distances(x, x, batch, batch)
    if not loop:
        distances.fill_diagonal_(math.inf)
    nearest, within = dense_knn(distances, 7), dense_radius(distances, 5.5, 12)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(cluster.knn_graph(x, 7, batch, loop), nearest.flip(0))
        assert torch.equal(cluster.knn_graph(x, 7, batch, loop, "target_to_source"), nearest)
        assert torch.equal(cluster.radius_graph(x, 5.5, batch, loop, 12), within.flip(0))
        assert torch.equal(cluster.radius_graph(x, 5.5, batch, loop, 12, "target_to_source"), within)


def test_a_huge_limit_counts_before_it_reserves(monkeypatch):
    monkeypatch.setattr(neighbours, "_MAX_UNCOUNTED_SLOTS", 0)
    x, batch = cloud([5000], 2)
    distances = squared_distances(x, x[:60], batch, batch[:60])
    distances.fill_diagonal_(math.inf)
    found = cluster.radius(x, x[:60], 6.0, max_num_neighbors=10**6, ignore_same_index=True)
    assert torch.equal(found, dense_radius(distances, 6.0, 10**6))


@pytest.mark.parametrize("count", [40, 600])
@pytest.mark.usefixtures("either_search")
def test_points_that_are_not_finite_have_no_neighbours(count):
    x, batch = cloud([count], 3)
    x[::3, 0], x[1::7, 1], x[2::11] = math.nan, math.inf, -math.inf
    for points in (x, torch.full_like(x, math.nan), torch.zeros_like(x)):
        distances = squared_distances(points, points, batch, batch)
        assert torch.equal(cluster.knn(points, points, 30), dense_knn(distances, 30))
        assert torch.equal(cluster.radius(points, points, 5.0), dense_radius(distances, 5.0, 32))


def test_cosine_ranks_by_angle():
    x, y = torch.randn(300, 9).double() * torch.rand(300, 1), torch.randn(20, 9).double()
    distances = 1 - torch.cosine_similarity(y[:, None], x[None], dim=2)
    assert torch.equal(cluster.knn(x, y, 5, cosine=True), dense_knn(distances, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.float64])
def test_types_strides_and_gradients_do_not_matter(dtype):
    x, batch = cloud([20, 30], 3)
    expected = dense_knn(squared_distances(x, x, batch, batch), 4)
    other = x.T.contiguous().to(dtype).T.requires_grad_(dtype.is_floating_point)
    assert torch.equal(cluster.knn(other, x, 4, batch.int(), batch), expected)


def test_vectors_and_empty_inputs():
    line, none = torch.tensor([0.0, 1.0, 3.0]), torch.empty(0, 3)
    assert cluster.knn_graph(line, 1).tolist() == [[1, 0, 1], [0, 1, 2]]
    for x, y in ((none, none), (none, torch.ones(2, 3)), (torch.ones(2, 3), none)):
        assert cluster.knn(x, y, 2).shape == cluster.radius(x, y, 2.0).shape == (2, 0)
    assert cluster.fps(none).shape == cluster.nearest(none, none).shape == (0,)


def test_nearest_is_the_first_of_the_nearest():
    (x, batch_x), (y, batch_y) = cloud([50, 0, 200], 3), cloud([200, 4, 7], 3)
    expected = squared_distances(y, x, batch_y, batch_x).argmin(1)
    assert torch.equal(cluster.nearest(x, y, batch_x, batch_y), expected)


@pytest.mark.parametrize(("sizes", "width", "dtype"), SHAPES[:-1])
@pytest.mark.parametrize("random_start", [False, True])
def test_fps_takes_the_first_of_the_farthest(sizes, width, dtype, random_start):
    x, batch = cloud(sizes, width, dtype)
    taken = cluster.fps(x, batch, 0.75, random_start)
    assert batch[taken].tolist() == [
        at for at, size in enumerate(sizes) for _ in range(math.ceil(size * 0.75))
    ]
    distances = squared_distances(x, x, batch, batch).nan_to_num(posinf=-1).numpy()
    for points in taken.split_with_sizes(batch[taken].unique(return_counts=True)[1].tolist()):
        assert random_start or points[0] == (batch < batch[points[0]]).sum()
        assert points[1:].tolist() == np.minimum.accumulate(distances[points.numpy()])[:-1].argmax(1).tolist()


def test_fps_ratios_pointers_and_starts():
    x, batch = cloud([30, 10], 3)
    assert len(cluster.fps(x, batch, 0.1)) == 4
    assert batch[cluster.fps(x, batch, torch.tensor([0.0, 0.5]))].tolist() == [1] * 5
    expected = cluster.fps(x, batch, 0.5, False)
    assert torch.equal(cluster.fps(x, ptr=[0, 30, 40], random_start=False), expected)
    assert torch.equal(cluster.fps(x, ptr=torch.tensor([0, 30, 40]), random_start=False), expected)

    def starts(seed):
        torch.manual_seed(seed)
        return cluster.fps(torch.rand(4000, 3), torch.arange(4000) // 4, 0.25) % 4

    assert torch.equal(starts(1), starts(1))
    assert not torch.equal(starts(1), starts(2))
    assert starts(1).bincount().tolist() == pytest.approx([250] * 4, abs=50)


X, BATCH = torch.ones(3, 2), torch.tensor([0, 0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cluster.knn_graph(X, 1, BATCH.flip(0)), GraphError, "not sorted"),
        (lambda: cluster.knn_graph(X, 1, BATCH[:2]), GraphError, "3 points, but its batch has 2"),
        (lambda: cluster.knn_graph(X, 1, BATCH - 1), GraphError, "from -1 to 0"),
        (lambda: cluster.knn_graph(X, 1, BATCH, batch_size=1), GraphError, "there are 1 clouds"),
        (lambda: cluster.knn_graph(X, 1, BATCH + 0.5), TypeError, "must hold integers"),
        (lambda: cluster.knn_graph(X, -1), GraphError, "k must not be negative"),
        (lambda: cluster.knn_graph(X, 1, flow="up"), ValueError, "flow must be"),
        (lambda: cluster.knn(X, X.T, 1), ValueError, "x has 2 coordinates a point, but y has 3"),
        (lambda: cluster.knn(X, X, 1, BATCH), ValueError, "both batch_x and batch_y"),
        (lambda: cluster.knn_graph(X[:, :0], 1), ValueError, "no coordinates"),
        (lambda: cluster.radius_graph(X, math.nan), ValueError, "r must not be"),
        (lambda: cluster.nearest(X, X, BATCH, BATCH * 0), ValueError, "point 2 of x has no nearest"),
        (lambda: cluster.fps(X, ratio=1.5), ValueError, "between 0 and 1"),
        (lambda: cluster.fps(X, ratio=torch.ones(2)), ValueError, "one for each of 1 clouds"),
        (lambda: cluster.fps(X, ptr=[0, 4]), GraphError, "from 0 to 3"),
        (lambda: cluster.fps(X / 0), ValueError, "finite coordinates"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_failed_compile_is_named(monkeypatch):
    def refuse(*_):
        raise CompileError("no LLVM")

    monkeypatch.setattr(calls, "compiled", refuse)
    with pytest.raises(CompileError, match="need compiled kernels: no LLVM"):
        cluster.knn_graph(X, 1)
