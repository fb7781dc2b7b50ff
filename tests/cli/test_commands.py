import json
import os
import pickle

import pytest
import torch

import edgefuse
from edgefuse.cli import demo
from edgefuse.cli.training import datasets
from tests.support import python


def command(*arguments):
    return python("-m", "edgefuse", *arguments)


@pytest.mark.slow
def test_the_demo_trains_both_sides_alike(capsys):
    run = command(
        "demo", "--epochs", 3, "--model", "sage", "--hidden", 8, "--dropout", 0.1, "--seed", 3, "--json"
    )
    result = json.loads(run.stdout)
    stock, patched = result["stock"], result["patched"]
    assert len(patched["losses"]) == 3
    assert patched["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    assert patched["accuracy"] == pytest.approx(stock["accuracy"], abs=0.002)
    assert result["speedup"] == stock["epoch_seconds"] / patched["epoch_seconds"]
    assert [(layer["kind"], layer["accelerated"]) for layer in result["report"]["layers"]] == [
        ("SAGEConv(32, 8)", True),
        ("dropout", True),
        ("SAGEConv(8, 16)", True),
        ("Adam", True),
    ]
    assert "3/3" in run.stderr

    demo._show(result | {"stock": {"error": "out of memory"}})
    shown = capsys.readouterr().out
    assert f"{patched['loss']:.5f}" in shown
    assert "Stock PyG failed: out of memory" in shown


@pytest.mark.slow
def test_the_demo_on_sampled_batches():
    run = command("demo", "--epochs", 2, "--fan-out", "15,10", "--batch-size", 2048, "--json")
    result = json.loads(run.stdout)
    assert result["patched"]["losses"] == pytest.approx(result["stock"]["losses"], rel=1e-4)
    assert {layer["kind"]: layer["calls"] for layer in result["report"]["layers"]}["NeighborSampler"] == 6
    assert "such as 15,10" in command("demo", "--fan-out", "15;10").stderr


@pytest.mark.slow
def test_the_demo_on_a_data_set(planetoid_root):
    run = command("demo", "--dataset", "cora", "--root", planetoid_root, "--epochs", 2)
    for part in ("2,708 nodes", "Epoch", "Peak memory", "Final loss", "Test accuracy"):
        assert part in run.stdout, run.stderr


def test_an_unknown_data_set_lists_the_known():
    run = command("demo", "--dataset", "Korra", "--json")
    assert (run.returncode, run.stdout, "use one of Cora" in run.stderr) == (1, "", True)


def test_a_data_file_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "Cora/raw").mkdir(parents=True)
    for part in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
        (tmp_path / f"Cora/raw/ind.cora.{part}").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        datasets.load("Cora", tmp_path)
    assert not (tmp_path / "made").exists()
    assert pickle.loads(pickle.dumps(os.getcwd)) is os.getcwd  # the guard is off again


def test_info(tmp_path):
    (tmp_path / "cache/tuning").mkdir(parents=True)
    (tmp_path / "cache/tuning/damaged.json").write_text("{")
    facts = json.loads(command("info", "--json").stdout)
    assert facts["versions"]["edgefuse"] == edgefuse.__version__
    assert (facts["cpu"]["kernels"], facts["threads"]["count"]) == ("compile", torch.get_num_threads())
    cache = facts["cache"]
    assert (cache["folder"], cache["tuning_choices"], cache["unreadable"]) == (str(tmp_path / "cache"), 0, 1)
    assert facts["cpu"]["vectors"] in command("info").stdout


@pytest.mark.slow
def test_help_and_the_ops_do_not_import_pyg():
    run = python("-X", "importtime", "-m", "edgefuse", "--help")
    assert "demo" in run.stdout
    assert "torch" not in run.stderr
    run = python("-c", "from edgefuse import *; import sys; print('torch_geometric' in sys.modules)")
    assert run.stdout == "False\n"


def test_debug_levels(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_DEBUG", "4")
    run = python("-c", "import torch, edgefuse as e; e.spmm(e.Graph([[0], [1]]), torch.ones(2, 4))")
    for part in ("called directly", "GFLOP/s", "define void @walk_edges", ".globl"):
        assert part in run.stderr
