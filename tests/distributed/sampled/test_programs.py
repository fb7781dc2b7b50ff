"""The demo, and the script that the sample job files run."""

import contextlib
import io
import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from edgefuse.cli import demo
from edgefuse.distributed import partition
from tests.distributed.sampled import problems
from tests.distributed.scripts import names_in
from tests.distributed.workers import on_workers
from tests.support import python

SCRIPT = Path(__file__).parents[3] / "examples/cluster/train.py"


@pytest.mark.long
def test_the_demo_gives_one_workers_losses_after_losing_one_of_three(capsys):
    def run(*options):
        sampling = ("--fan-out", "6,4", "--batch-size", 512, "--epochs", 3, "--model", "gin", "--json")
        ran = python("-m", "edgefuse", "demo", *sampling, *options, env=os.environ | {"OMP_NUM_THREADS": "1"})
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    one = run("--workers", 1)
    three = run("--workers", 3, "--drill", "kill worker=0 step=14")
    assert three["losses"] == one["losses"] and three["accuracy"] == one["accuracy"]
    assert ("dead worker", [0]) in [(each.get("fault"), each.get("ranks")) for each in three["events"]]
    demo._show_sharded(three)
    assert "each in 4 parts, on 3 workers" in capsys.readouterr().out


def printed(*arguments):
    sys.argv = list(map(str, (SCRIPT, *arguments)))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(SCRIPT))
    return output.getvalue()


@pytest.mark.slow
def test_the_cluster_script_resumes_on_other_workers(tmp_path):
    data = problems.graph(3000)
    data.val_mask = ~data.train_mask
    partition(data, pieces := tmp_path / "pieces", 4)
    (whole,) = on_workers(1, printed, pieces, tmp_path / "whole", "--epochs", 3)
    (begun,) = on_workers(1, printed, pieces, tmp_path / "run", "--epochs", 1)
    resumed, silent = on_workers(2, printed, pieces, tmp_path / "run", "--epochs", 3)
    assert begun + resumed == whole and "epoch 2" in whole and not silent
    assert names_in(tmp_path / "run") == ["best", "step-00000002", "step-00000006"]
