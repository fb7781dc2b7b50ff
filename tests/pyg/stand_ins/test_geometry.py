"""PyG's geometric functions, layers and walks under the patch, on whichever ops its release calls."""

import copy
import functools
import pickle

import pytest
import torch
import torch_geometric.typing as flags
from torch.utils.data import DataLoader
from torch_geometric import nn, transforms
from torch_geometric.data import Data
from torch_geometric.utils import dropout_path, to_undirected

import edgefuse
from edgefuse.extensions.cluster import sampling
from edgefuse.graph import walks

POINTS = torch.rand(60, 3, generator=torch.Generator().manual_seed(0))
BATCH = torch.arange(60) // 35
RING = to_undirected(torch.stack([torch.arange(30), torch.arange(30).roll(1)]))
HAS_REAL_WALKS = flags.WITH_PYG_LIB or getattr(flags, "WITH_TORCH_CLUSTER", False)


def distances(x, loops=True):
    apart = (BATCH[:, None] != BATCH) | (torch.eye(60, dtype=torch.bool) & (not loops))
    return torch.cdist(x.detach().double(), x.detach().double()).masked_fill(apart, torch.inf)


def dense_knn_graph(x, k, loops):
    return torch.stack(
        [distances(x, loops).argsort()[:, :k].flatten(), torch.arange(60).repeat_interleave(k)]
    )


def pairs(edge_index):
    return sorted(edge_index.T.tolist())


def test_functions_and_transforms():
    edgefuse.patch()
    nearest, within = dense_knn_graph(POINTS, 4, False), (distances(POINTS, False) < 0.3).nonzero().T
    assert torch.equal(nn.knn_graph(POINTS, 4, BATCH), nearest)
    assert torch.equal(nn.knn(POINTS, POINTS, 4, BATCH, BATCH), dense_knn_graph(POINTS, 4, True).flip(0))
    assert pairs(nn.radius_graph(POINTS, 0.3, BATCH)) == pairs(within)
    assert pairs(nn.radius(POINTS, POINTS, 0.3, BATCH, BATCH)) == pairs((distances(POINTS) < 0.3).nonzero().T)
    assert torch.equal(
        nn.nearest(POINTS, POINTS[::5], BATCH, BATCH[::5]), distances(POINTS)[:, ::5].argmin(1)
    )
    farthest = [0, int(distances(POINTS)[0, :35].argmax()), 35, 35 + int(distances(POINTS)[35, 35:].argmax())]
    assert nn.fps(POINTS, BATCH, 0.05, random_start=False).tolist() == farthest
    assert nn.graclus(torch.tensor([[0, 2], [2, 0]])).tolist() == [0, 1, 0]
    cells = (POINTS * 2).long() @ torch.tensor([1, 2, 4])
    assert torch.equal(nn.voxel_grid(POINTS, 0.5, BATCH, 0.0, 0.99), cells + 8 * BATCH)
    data = Data(pos=POINTS, batch=BATCH)
    assert torch.equal(transforms.KNNGraph(4)(data).edge_index, nearest)
    assert pairs(transforms.RadiusGraph(0.3)(data).edge_index) == pairs(within)
    means = torch.stack([POINTS[cells == cell].mean(0) for cell in cells.unique()])
    torch.testing.assert_close(transforms.GridSampling(0.5, 0.0, 0.99)(Data(pos=POINTS)).pos, means)


@pytest.mark.skipif(getattr(flags, "WITH_KNN", flags.__dict__.get("WITH_TORCH_CLUSTER")), reason="a real op")
def test_an_unsorted_batch_is_refused():
    edgefuse.patch()
    for call in (
        functools.partial(nn.knn_graph, POINTS, 2),
        functools.partial(nn.GravNetConv(3, 4, 2, 4, k=2), POINTS),
    ):
        with pytest.raises(ValueError, match="not sorted"):
            call(BATCH.flip(0))


def test_dynamic_edge_conv_equals_edge_conv_on_the_nearest():
    x, network = torch.randn(60, 64, requires_grad=True), torch.nn.Linear(128, 8)
    static = nn.EdgeConv(network)
    with edgefuse.patch():
        out = nn.DynamicEdgeConv(network, 5)(x, BATCH)
        (gradient,) = torch.autograd.grad(out.sum(), x)
    expected = static(x, dense_knn_graph(x, 5, True))
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), x)[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda: functools.partial(nn.GravNetConv(3, 4, 2, 4, k=5).eval(), POINTS),
        lambda: functools.partial(nn.XConv(3, 4, 3, kernel_size=4, hidden_channels=2).eval(), POINTS, POINTS),
        lambda: functools.partial(nn.SchNet(8, 8, 2, 8, cutoff=0.4), torch.arange(60) % 5 + 1, POINTS),
    ],
    ids=["GravNetConv", "XConv", "SchNet"],
)
def test_a_batch_gives_what_its_clouds_give_alone(build):
    edgefuse.patch()
    model = build()
    alone = [model.func(*(each[cloud == BATCH] for each in model.args)) for cloud in (0, 1)]
    out = model(BATCH)
    torch.testing.assert_close(out, torch.cat(alone))
    out.sum().backward()
    assert any(each.grad is not None and each.grad.any() for each in model.func.parameters())


def test_spline_conv_interpolates_its_matrices():
    edgefuse.patch()
    conv, pseudo = nn.SplineConv(3, 2, dim=1, kernel_size=2, root_weight=False, bias=False), torch.rand(60, 1)
    out = conv(POINTS, torch.arange(60).expand(2, 60), pseudo)
    torch.testing.assert_close(out, torch.lerp(POINTS @ conv.weight[0], POINTS @ conv.weight[1], pseudo))


def test_unpatch_leaves_nothing_behind():
    def state():
        named = {name: value for name, value in vars(flags).items() if name.startswith("WITH_")}
        ops = [hasattr(torch.ops.pyg, name) for name in ("knn", "random_walk")]
        return named, ops, hasattr(torch.ops.torch_cluster, "random_walk"), nn.Node2Vec.__init__

    before = state()
    with edgefuse.patch():
        assert before[0]["WITH_PYG_LIB"] == flags.WITH_PYG_LIB
        assert state() != before
    assert state() == before


def test_dropout_path_drops_whole_walks():
    edgefuse.patch()
    chain = torch.stack([torch.arange(300), torch.arange(300) + 1])
    torch.manual_seed(1)
    starts = (torch.rand(300) <= 0.1).nonzero()
    torch.manual_seed(1)
    kept, mask = dropout_path(chain, 0.1, walk_length=3)
    assert torch.equal(mask, ~torch.isin(torch.arange(300), starts + torch.arange(3)))
    assert torch.equal(kept, chain[:, mask])


def test_torch_clusters_walk_can_be_called_as_an_op():
    edgefuse.patch()
    import torch_cluster  # noqa: F401

    ring = torch.arange(4), torch.tensor([1, 2, 0])
    nodes, edges = torch.ops.torch_cluster.random_walk(*ring, torch.tensor([1]), 3, 1.0, 1.0)
    assert (nodes.tolist(), edges.tolist()) == ([[1, 2, 0, 1]], [[1, 2, 0]])


def node2vec(p, q):
    return nn.Node2Vec(RING, 4, walk_length=3, context_size=3, walks_per_node=200, p=p, q=q)


def share_going_back(positive):
    assert torch.isin(positive.diff() % 30, torch.tensor([1, 29])).all()
    return float((positive[:, 0] == positive[:, 2]).float().mean())


@pytest.mark.parametrize(("p", "q"), [(1.0, 1.0), (0.25, 1.0), (2.0, 4.0)])
def test_node2vec_takes_any_p_and_q(p, q):
    edgefuse.patch()
    positive, _ = node2vec(p, q).sample(torch.arange(30))
    assert share_going_back(positive) == pytest.approx(q / (p + q), abs=0.03)


@pytest.mark.skipif(HAS_REAL_WALKS, reason="a real package walks")
def test_node2vec_validates_its_graph_once_and_survives_copies(monkeypatch):
    with edgefuse.patch():
        model = node2vec(0.25, 1.0)
    scripted = [torch.jit.script(model)] if hasattr(torch.jit, "script") else []
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), *scripted):
        assert share_going_back(each.sample(torch.arange(30))[0]) == pytest.approx(0.8, abs=0.03)
    built = []
    monkeypatch.setattr(sampling, "WalkGraph", lambda *graph: built.append(graph) or walks.WalkGraph(*graph))
    model.sample([0, 1])
    assert not built
    model.col.zero_()
    assert not model.sample([0, 1])[0][:, 1:].any()
    assert len(built) == 1


@pytest.mark.skipif(HAS_REAL_WALKS, reason="a real package walks")
@pytest.mark.slow
def test_forked_and_spawned_workers_walk_alike():
    edgefuse.patch()
    model, batches = node2vec(0.25, 1.0), []
    for context in ("fork", "spawn"):
        torch.manual_seed(0)
        loader = model.loader(batch_size=15, num_workers=1, multiprocessing_context=context, timeout=120)
        batches.append(torch.cat([positive for positive, _ in loader]))
    assert torch.equal(*batches)
    assert share_going_back(batches[0]) == pytest.approx(0.8, abs=0.03)


@pytest.mark.slow
def test_a_spawned_worker_runs_transforms():
    edgefuse.patch()
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "timeout": 120}
    (data,) = DataLoader([Data(pos=POINTS, batch=BATCH)], None, collate_fn=transforms.KNNGraph(4), **options)
    assert torch.equal(data.edge_index, dense_knn_graph(POINTS, 4, False))
