"""Sharded training follows plain training, whatever the mesh."""

import copy
import os

import pytest
import torch
from torch.nn import functional
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv, GraphSAGE, to_hetero

import edgefuse
from edgefuse.backends.cpu import keyed_masks
from edgefuse.cli.training import datasets
from edgefuse.distributed import shard
from tests.distributed import every_layer
from tests.distributed.models import KINDS, build, graph, loss_of, plain_losses, rank, sharded_losses
from tests.distributed.workers import on_workers
from tests.pyg import catalogue
from tests.support import edges, random_edges

MAIN = ("gcn", "sage", "gat")


def cora(root):
    problem, masks = datasets.load("Cora", root)
    return Data(problem.x, problem.edge_index, y=problem.y, train_mask=masks[0])


def both_ways(root, meshes):
    data, found = cora(root), {}
    for dropout in (0.0, 0.5):
        os.environ["ATTENTION_DROPOUT"] = str(dropout)
        found |= {
            (m, kind, dropout): sharded_losses(kind, data, 50, dropout, mesh=m)
            for m in meshes
            for kind in MAIN
        }
    return found


@pytest.mark.long
def test_fifty_steps_on_cora(planetoid_root):
    plain = {kind: plain_losses(kind, cora(planetoid_root), 50) for kind in MAIN}
    (single,) = on_workers(1, both_ways, planetoid_root, ["1x1"])
    for workers, meshes in ((2, ["2x1", "1x2"]), (3, ["3x1"]), (4, ["2x2"])):
        for (mesh, kind, dropout), losses in on_workers(workers, both_ways, planetoid_root, meshes)[
            0
        ].items():
            expected = single["1x1", kind, dropout] if dropout else plain[kind]
            print(mesh, kind, dropout, max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
            assert losses == pytest.approx(expected, abs=1e-4), (mesh, kind, dropout)


def briefly(kinds):
    found = {kind: sharded_losses(kind, graph(), 3, mesh="2x2") for kind in kinds}
    os.environ["ATTENTION_DROPOUT"] = "0.3"
    return found, {kind: sharded_losses(kind, graph(), 3, 0.5, mesh="2x2") for kind in kinds[-1:]}


@pytest.mark.parametrize(
    "kinds", [MAIN, pytest.param([kind for kind in KINDS if kind not in MAIN], marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_both_axes_of_the_mesh(kinds, monkeypatch):
    results = on_workers(4, briefly, kinds)
    assert results == results[:1] * 4
    for kind, losses in results[0][0].items():
        assert losses == pytest.approx(plain_losses(kind, graph(), 3), abs=1e-5), kind
    monkeypatch.setenv("ATTENTION_DROPOUT", "0.3")
    for kind, losses in results[0][1].items():
        assert losses == pytest.approx(sharded_losses(kind, graph(), 3, 0.5), abs=1e-5), kind
        assert losses != pytest.approx(sharded_losses(kind, graph(), 3, 0.5, seed=1), abs=1e-4)


@pytest.mark.slow
def test_every_layer_of_pyg():
    found = on_workers(2, every_layer.outcomes, list(catalogue.CASES))[0]
    kind, reason = found.pop("GPSConv")
    assert kind == "CannotShard" and "multi_head_attention_forward" in reason
    assert {name: outcome for name, outcome in found.items() if outcome[0] != "equal"} == {}
    assert sum(accelerated for _, accelerated in found.values()) >= 45


def tiny(text, nodes):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(nodes, 3, generator=generator), torch.arange(nodes) % 2
    return Data(x, edges(text), y=y, train_mask=torch.ones(nodes, dtype=torch.bool))


TINY = [("0>1 1>0", 2), ("", 5), ("0>1", 4), ("0>1 2>1 3>1 1>1 0>1", 7)]


def typed():
    torch.manual_seed(0)
    data = HeteroData()
    data["paper"].x, data["paper"].y, data["author"].x = (
        torch.randn(50, 4),
        torch.randint(3, (50,)),
        torch.randn(20, 5),
    )
    data["author", "writes", "paper"].edge_index = random_edges(20, 50, 200)
    data["paper", "by", "author"].edge_index = data["author", "writes", "paper"].edge_index.flip(0)
    model = to_hetero(GraphSAGE((-1, -1), 8, 2, 3), data.metadata())

    def loss(data):
        return functional.cross_entropy(model(data.x_dict, data.edge_index_dict)["paper"], data["paper"].y)

    with shard(
        data, model, torch.optim.SGD(model.parameters(), 0.1), mesh=f"{os.environ.get('WORLD_SIZE', 1)}x1"
    ) as job:
        losses = [job.step(loss) for _ in range(3)]
        assert job.evaluate(loss).item() == pytest.approx(loss(data).item(), abs=1e-6)
    return losses


def corners():
    small = {
        (kind, *case): sharded_losses(kind, tiny(*case), 2, mesh="3x1")
        for kind, case in zip((*MAIN, "gcn"), TINY, strict=True)
    }
    data = graph()
    model, optimiser = build("gin", data)
    with shard(data, model, optimiser, mesh="1x3") as job:
        job.step(loss_of(model))
        model.eval()
        out, top = job.evaluate(lambda data: (out := model(data.x, data.edge_index), out.max().item()))
        torch.testing.assert_close(out, model(data.x, data.edge_index).detach())
        assert top == out.max() and type(out) is torch.Tensor

        def fails_on_one(data):
            if rank() == 1:
                raise KeyError("no such thing")
            return data.x.sum()

        with pytest.raises(KeyError, match="no such thing"):
            job.evaluate(fails_on_one)
        with pytest.raises(RuntimeError, match="not running the same code"):
            job.evaluate(lambda data: data.x.sum() if rank() else None)
        outside = torch.arange(600) % 3 == rank()
        with pytest.raises(ValueError, match="differs between the workers"):
            job.evaluate(lambda data: data.x[outside].sum())
        kept = []
        assert job.evaluate(lambda data: kept.append(data.x) or data.y.sum()) == data.y.sum()
        with pytest.raises(RuntimeError, match="kept from a closure"):
            kept[0].mean()
    data.train_ids = torch.tensor([rank()])
    with pytest.raises(ValueError, match="different data"):
        shard(data, model)
    return small, typed()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_empty_parts_typed_graphs_and_errors():
    small, typed_losses = on_workers(3, corners)[0]
    for (kind, *case), losses in small.items():
        assert losses == pytest.approx(plain_losses(kind, tiny(*case), 2), abs=1e-5), (kind, case)
    assert typed_losses == pytest.approx(typed(), abs=1e-5)


def traffic():
    from edgefuse.machine import probe
    from edgefuse.machine.figures import Figure
    from tests import machines

    machines.install()
    probe.figures_for = lambda _, __, *cases, **___: [Figure.of(c.key, c.unit, c.work, [1e-4]) for c in cases]
    found = {}
    for kind, mesh, features in [
        ("gcn", "2x1", 6),
        ("gcn", "2x1", 40),
        ("sage", "1x2", 6),
        ("gat", "2x1", 6),
        ("gat", "1x2", 40),
    ]:
        data = graph(features=features)
        model, optimiser = build(kind, data)
        with shard(data, model, optimiser, mesh=mesh) as job:
            sent = [(job.step(loss_of(model)), job.traffic)[1] for _ in range(2)]
            predicted = next(each.sent_bytes for each in job.predict().candidates if each.mesh == mesh)
            found[kind, mesh, features] = sent, predicted
    with shard(data, model, optimiser) as job, edgefuse.profile() as profile:
        for _ in range(3):
            job.step(loss_of(model))
    return found, [(op.op, op.roof, op.least_seconds) for op in profile.ops if op.bound == "network"]


def test_what_travels_is_what_the_model_counts():
    found, ops = on_workers(2, traffic)[0]
    for (_, second), predicted in found.values():
        assert sum(second.values()) == pytest.approx(predicted, abs=1)
    # Narrow features travel once, with their scales. Then 4 classes go each way, and from wide features 16 more.
    (first, narrow), (_, wide) = (found["gcn", "2x1", features][0] for features in (6, 40))
    far_rows = narrow["rows"] / (2 * 4 * 4)
    assert 0 < far_rows < 600
    assert (first["rows"] - narrow["rows"], wide["rows"]) == (
        far_rows * 4 * (6 + 1),
        far_rows * 4 * 2 * (16 + 4),
    )
    assert any(op == "edgefuse exchange of rows" and roof == "network" and least for op, roof, least in ops)


def test_one_process_predicts_for_many():
    data = graph()
    model, optimiser = build("sage", data)
    with shard(data, model, optimiser) as job:
        with pytest.raises(RuntimeError, match="take 2 first"):
            job.predict(4, "1Gbit/s")
        for _ in job.steps(2):
            job.step(loss_of(model))
        slow, fast = (job.predict(64, bandwidth) for bandwidth in ("1Mbit/s", "25 Gbit/s"))
        with pytest.raises(ValueError, match="such as"):
            job.predict(64, 25)
    assert "Predicted for 64 workers on links of 25 Gbit/s" in str(fast) and "not measured" in str(fast)
    assert {each.mesh for each in fast.candidates} == {"64x1", "32x2", "16x4"}
    assert slow.candidates[0].network_seconds > fast.candidates[0].network_seconds


def test_a_cached_layer_is_left_as_stock_would_use_it():
    data, conv = graph(), GCNConv(6, 4, cached=True)
    with shard(data, conv) as job:
        outs = [job.evaluate(lambda data: conv(data.x, data.edge_index)) for _ in range(2)]
        outs.append(copy.deepcopy(conv)(data.x, data.edge_index).detach())
    torch.testing.assert_close(outs, [conv(data.x, data.edge_index).detach()] * 3)


@pytest.mark.parametrize(
    ("closure", "message"),
    [
        (lambda m, d: m(d.x, d.edge_index), "one number, but returned a tensor of shape"),
        (lambda m, d: (loss := loss_of(m)(d), loss.backward())[0], "must not call backward"),
    ],
)
def test_a_closure_that_does_something_else(closure, message):
    model, optimiser = build("gcn", graph())
    with shard(graph(), model, optimiser) as job, pytest.raises((TypeError, RuntimeError), match=message):
        job.step(lambda data: closure(model, data))


@pytest.mark.parametrize("mesh", ["2x1", "2", (2, 1)])
def test_a_mesh_that_does_not_fit(mesh):
    with pytest.raises(ValueError, match=r"needs 2 workers, but there are 1|such as"):
        shard(graph(), *build("gcn", graph()), mesh=mesh)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1, 4, 32, 37])
def test_keyed_masks_are_the_same_in_the_kernel_and_in_torch(width, dtype, monkeypatch):
    monkeypatch.setattr(keyed_masks.memory, "_MIN_STREAMED_BYTES", 0)  # which only the width of 32 allows
    x, keys = torch.randn(500, width).to(dtype), torch.randint(2**40, (500,))
    assert torch.equal(
        keyed_masks.dropped(x, keys, 2**61 + 5, 0.7), keyed_masks.in_torch(x, keys, 2**61 + 5, 0.7)
    )


def test_keyed_masks_are_independent():
    kept = [
        keyed_masks.dropped(torch.ones(20_000, 32), torch.arange(20_000), seed, 0.3) > 0 for seed in (0, 1)
    ]
    assert kept[0].double().mean() == pytest.approx(0.3, abs=0.002)
    pairs = [
        kept,
        (kept[0][1:], kept[0][:-1]),
        (kept[0][:, 1:], kept[0][:, :-1]),
        (kept[0][1:, 1:], kept[0][:-1, :-1]),
    ]
    assert [(one & other).double().mean().item() for one, other in pairs] == pytest.approx(
        [0.09] * 4, abs=0.002
    )
