"""Partitions and checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data
from typer.testing import CliRunner

from edgefuse.cli.app import app
from edgefuse.core.errors import CompileError
from edgefuse.distributed import partition, shard
from edgefuse.distributed.data import pieces
from edgefuse.distributed.data.folder import Folder
from edgefuse.graph.partitioning import coarsening
from tests.distributed.models import build, graph, loss_of
from tests.distributed.workers import on_workers

VERSION_1 = Path(__file__).parents[1] / "version_1"


def reassembled(folder, shares):
    """Each table's columns, in the order of their ids."""
    parts = [pieces.load(Folder(folder), shares, rank) for rank in range(len(shares))]
    tables = [
        {name: torch.cat([part[at][name] for part in parts]) for name in own}
        for at, own in enumerate(parts[0])
    ]
    assert all(torch.isin(edges["edge_index"][:, 1], nodes["_ids"]).all() for nodes, edges in parts)
    return [
        {name: column[table["_ids"].argsort()] for name, column in table.items()} for table in tables
    ], parts


@pytest.mark.parametrize("metis", [False, True])
def test_any_number_of_workers_reads_all_of_it_in_equal_parts(metis, tmp_path):
    data = graph(3000, 40_000)
    data.edge_weight, data.name = torch.rand(40_000), "toy"
    summary = partition(data, tmp_path / "pieces", 16, metis=metis)
    assert summary.cut[4] < 0.25 and summary.largest_piece < 1.1  # a fifth of the edges join two communities
    for workers in (1, 3, 20):
        (nodes, edges), parts = reassembled(tmp_path / "pieces", [1.0] * workers)
        found = nodes["x"], nodes["train_mask"], edges["edge_index"].t(), edges["edge_weight"]
        torch.testing.assert_close(found, (data.x, data.train_mask, data.edge_index, data.edge_weight))
        assert max(len(edges["_ids"]) for _, edges in parts) < 1.15 * 40_000 / workers


@pytest.mark.parametrize("metis", [False, True])
@pytest.mark.filterwarnings("ignore:.*breadth-first order")
def test_pieces_are_balanced_where_no_kernel_compiles(metis, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise CompileError("there is no compiler")

    monkeypatch.setattr(coarsening, "run", refuse)
    assert partition(graph(3000, 40_000), tmp_path / "pieces", 8, metis=metis).largest_piece < 1.1


def test_a_worker_opens_only_its_own_pieces_and_checks_them(tmp_path):
    partition(graph(), tmp_path, 8)
    content = bytearray((tmp_path / "piece-0007.safetensors").read_bytes())
    content[-50] ^= 1
    (tmp_path / "piece-0007.safetensors").write_bytes(content)
    assert len(pieces.load(Folder(tmp_path), [1, 1], 0)[0]["x"]) > 0
    with pytest.raises(ValueError, match=r"piece-0007\.safetensors does not match its digest"):
        pieces.load(Folder(tmp_path), [1, 1], 1)
    with pytest.raises(FileExistsError):
        partition(graph(), tmp_path)


def test_bad_data_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="holds node 7, but there are 3 nodes"):
        partition(Data(torch.ones(3, 1), torch.tensor([[0], [7]])), tmp_path / "out")
    with pytest.raises(TypeError, match="which is a function"):
        partition(Data(torch.ones(3, 1), torch.tensor([[0], [1]]), code=graph), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_the_command(tmp_path):
    (tmp_path / "edges.txt").write_text("0 1 0.5\n4 1 2\n1 4 1\n")
    np.save(tmp_path / "x.npy", np.arange(12.0).reshape(6, 2))
    np.save(tmp_path / "short.npy", np.arange(2))
    np.save(tmp_path / "objects.npy", np.array([{}] * 6))

    def run(out, *options):
        return CliRunner().invoke(
            app, ["partition", *map(str, (tmp_path / "edges.txt", tmp_path / out, *options))]
        )

    assert (
        json.loads(run("out", "--features", tmp_path / "x.npy", "--pieces", 2, "--json").stdout)["nodes"] == 6
    )
    (nodes, edges), _ = reassembled(tmp_path / "out", [1, 1])
    assert (nodes["x"][4].tolist(), edges["edge_index"].tolist()) == ([8, 9], [[0, 1], [4, 1], [1, 4]])
    assert edges["edge_weight"].tolist() == [0.5, 2, 1]
    assert (
        "short.npy has 2 rows"
        in run("b", "--features", tmp_path / "x.npy", "--labels", tmp_path / "short.npy").output
    )
    assert "file of numbers" in run("c", "--labels", tmp_path / "objects.npy").output


def train(source, folder, steps, kind="gin"):
    model, optimiser = build(kind, graph(60, 300), 0.5, hidden=4)
    scheduler, losses = torch.optim.lr_scheduler.MultiStepLR(optimiser, [3, 5], 0.3), {}
    with shard(
        source, model, optimiser, checkpoints=folder, checkpoint_every=2, also=[scheduler], mesh=_mesh()
    ) as job:
        for step in job.steps(steps):
            losses[step] = job.step(loss_of(model)) + torch.rand(()).item()
            scheduler.step()
    return losses


def _mesh():
    import os

    return f"{os.environ.get('WORLD_SIZE', 1)}x1"


def test_resuming_on_another_number_of_workers(tmp_path):
    partition(graph(60, 300), tmp_path / "pieces", 5)
    expected = train(graph(60, 300), None, 8)
    first = on_workers(2, train, tmp_path / "pieces", tmp_path / "saved", 4)[0]
    assert list(first) == [0, 1, 2, 3]
    assert first | train(tmp_path / "pieces", tmp_path / "saved", 8) == pytest.approx(expected, abs=1e-4)
    assert sorted(path.name for path in (tmp_path / "saved").glob("step-*")) == [
        f"step-0000000{n}.safetensors" for n in (4, 6, 8)
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9] + bytes([b[-9] ^ 4]) + b[-8:],
        lambda b: b[: len(b) // 2],
        lambda b: b.replace(b"0.01", b"0.02", 1),
        lambda b: b"",
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_one_before_used(damage, tmp_path):
    data, (newest, older) = graph(60, 300), (tmp_path / f"step-0000000{n}.safetensors" for n in (4, 2))
    expected = train(data, tmp_path, 4)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(RuntimeWarning, match="refusing the checkpoint .*step-00000004"):
        assert train(data, tmp_path, 4) == {step: expected[step] for step in (2, 3)}
    for path in (newest, older):
        path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="no checkpoint is sound"):
        train(data, tmp_path, 4)


def test_a_checkpoint_of_another_model(tmp_path):
    train(graph(60, 300), tmp_path, 1)
    with pytest.raises(ValueError, match=r"checkpoint of step 1: its conv1\.bias is missing"):
        train(graph(60, 300), tmp_path, 2, "gcn")


def test_version_1_files_keep_working(tmp_path):
    shutil.copytree(VERSION_1 / "checkpoints", tmp_path / "saved")
    expected = json.loads((VERSION_1 / "losses.json").read_text())
    losses = train(VERSION_1 / "pieces", tmp_path / "saved", 7)
    assert list(losses) == [4, 5, 6] and list(losses.values()) == pytest.approx(expected, abs=1e-4)
