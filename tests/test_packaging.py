import os
import sys
from pathlib import Path

import pytest

from tests.support import python

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_built_wheel_runs_outside_the_checkout(tmp_path):
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # by way of the sdist
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    site = tmp_path / "site"
    installed = python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert installed.returncode == 0, installed.stderr
    (tmp_path / "train.py").write_text(
        "import edgefuse, torch, torch_geometric\n"
        "torch_geometric.nn.GCNConv(2, 2)(torch.ones(2, 2), torch.tensor([[0], [1]]))\n"
        "print(edgefuse.__file__)\n"
    )
    command = site / ("Scripts" if sys.platform == "win32" else "bin") / "edgefuse"
    run = python(command, "run", "train.py", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert run.stdout.startswith(str(site)), run.stderr
    assert "1 of 1 accelerated" in run.stderr
