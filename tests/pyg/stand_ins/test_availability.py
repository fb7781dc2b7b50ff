"""Programs that check PyG's flags for the extensions."""

import runpy
from types import ModuleType

import pytest
import torch
import torch_geometric.typing
from torch_geometric.utils import scatter

import edgefuse

IMPORTS = "import sys, torch_geometric\nfrom torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    for flag in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(torch_geometric.typing, flag, False)

    def run(source):
        (tmp_path / "script.py").write_text(IMPORTS + source)
        return runpy.run_path(str(tmp_path / "script.py"))

    return run


@pytest.mark.parametrize(
    "check",
    [
        "if not WITH_PYG_LIB: sys.exit('needs pyg-lib')",
        "if not (WITH_PYG_LIB or WITH_TORCH_SPARSE): raise ImportError",
        "if not WITH_PYG_LIB or not WITH_TORCH_SPARSE:\n  print('install them')\n  sys.exit(1)",
        "assert torch_geometric.typing.WITH_TORCH_SPARSE",
    ],
)
def test_a_program_that_would_stop_goes_on(run, check):
    with edgefuse.patch():
        assert run(f"{check}\nwent_on = True")["went_on"]
    assert type(torch_geometric.typing) is ModuleType
    with pytest.raises((SystemExit, ImportError, AssertionError)):
        run(check)


@pytest.mark.parametrize(
    "source",
    [
        "",
        "way = 'extension' if WITH_PYG_LIB else 'plain'",
        "if WITH_PYG_LIB: raise RuntimeError('not with pyg-lib')",
        "def sample():\n  assert WITH_PYG_LIB\nif WITH_PYG_LIB: sample()",
    ],
)
def test_a_program_that_runs_without_the_extension_still_sees_none(run, source):
    edgefuse.patch()
    assert run(source)["WITH_PYG_LIB"] is False


def test_pygs_own_reads_of_the_flags_still_compile():
    edgefuse.patch()
    values, groups = torch.tensor([1.0, 3.0, 2.0]), torch.tensor([0, 0, 1])
    compiled = torch.compile(scatter, backend="eager", fullgraph=True)
    assert compiled(values, groups, 0, 2, "max").tolist() == [3, 2]
