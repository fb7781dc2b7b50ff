"""Which imports get a stand-in, and which keep failing."""

import importlib
import importlib.util
import sys
import textwrap

import pytest
import torch_geometric.typing
from torch_geometric.testing import has_package

import edgefuse
from edgefuse.core.errors import EdgefuseWarning
from edgefuse.extensions import sparse
from tests.support import python

pytestmark = pytest.mark.skipif(
    bool(importlib.util.find_spec("torch_sparse")), reason="torch-sparse is installed"
)


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules that can be imported, and forgets them afterwards."""
    names = []
    monkeypatch.syspath_prepend(tmp_path)

    def write(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        names.extend(sources)
        importlib.invalidate_caches()

    yield write
    for name in names:
        sys.modules.pop(name, None)


def test_the_package_and_its_submodules_last_as_long_as_the_patch():
    with edgefuse.patch():
        import torch_sparse.matmul
        from torch_sparse.matmul import spmm, spmm_max
        from torch_sparse.tensor import SparseTensor

        assert (torch_sparse.matmul, torch_sparse.spmm, SparseTensor) == (
            sparse.matmul,
            sparse.spmm,
            sparse.SparseTensor,
        )
        assert spmm.__module__ == spmm_max.__module__ != sparse.spmm.__module__
        assert not torch_geometric.typing.WITH_TORCH_SPARSE
    with pytest.raises(ModuleNotFoundError):
        import torch_sparse


def test_what_is_not_covered_is_named():
    edgefuse.patch()
    import torch_sparse

    with pytest.raises(
        AttributeError, match="stand-in for torch_sparse does not cover torch_sparse.padded_index"
    ):
        _ = torch_sparse.padded_index
    with pytest.raises(ImportError, match="padded_index"):
        from torch_sparse import padded_index  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match="no module torch_sparse.padding"):
        import torch_sparse.padding


FALLBACKS = {
    "try": "try:\n import torch_sparse\nexcept ImportError:\n pass",
    "catch-all": "try:\n from torch_sparse.tensor import SparseTensor\nexcept Exception:\n pass",
    "suppress": "import contextlib\nwith contextlib.suppress(ModuleNotFoundError):\n import torch_sparse",
    "through a module": "try:\n import needy\nexcept:\n pass",
    "through a call": "def fast():\n import torch_sparse\ntry:\n fast()\nexcept (OSError, ImportError):\n pass",
    "by name": "import importlib\ntry:\n importlib.import_module('torch_sparse')\nexcept ImportError:\n pass",
    "probe": "import importlib.util\nif importlib.util.find_spec('torch_sparse'):\n import torch_sparse",
    "no source": "exec('try:\\n import torch_sparse\\nexcept ImportError:\\n pass')",
}
NEEDS = {
    "through a module": "import needy",
    "advice": "try:\n import torch_sparse\nexcept ImportError:\n raise SystemExit('install it')",
    "exit": "import sys\ntry:\n import torch_sparse\nexcept ImportError:\n print('install it')\n sys.exit(1)",
    "another error": "try:\n import torch_sparse\nexcept KeyError:\n pass",
    "after a try": "try:\n import absent\nexcept ImportError:\n pass\nimport torch_sparse",
    "main loop": "def main():\n import torch_sparse\ntry:\n main()\nexcept Exception:\n pass",
}


@pytest.mark.parametrize(
    ("source", "is_needed"),
    [pytest.param(source, False, id=f"falls back: {name}") for name, source in FALLBACKS.items()]
    + [pytest.param(source, True, id=f"needs: {name}") for name, source in NEEDS.items()],
)
def test_only_a_program_that_needs_the_package_gets_the_stand_in(modules, source, is_needed):
    modules(program=source, needy="import torch_sparse")
    edgefuse.patch()
    assert not has_package("torch_sparse")
    importlib.import_module("program")
    assert ("torch_sparse" in sys.modules) == is_needed


def test_a_real_package_wins(modules):
    modules(torch_sparse="is_real = True")
    with edgefuse.patch():
        import torch_sparse
    assert torch_sparse.is_real
    assert sys.modules["torch_sparse"] is torch_sparse


def test_a_real_package_that_fails_gives_way(modules):
    modules(torch_sparse="raise OSError('undefined symbol')")
    edgefuse.patch()
    with pytest.warns(EdgefuseWarning, match="undefined symbol"):
        import torch_sparse
    assert torch_sparse.SparseTensor is sparse.SparseTensor


SCRIPT = """
import sys
assert "torch" not in sys.modules
from torch_sparse import SparseTensor
import torch, torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.loader import ShaDowKHopSampler

assert not torch_geometric.typing.WITH_TORCH_SPARSE
if __name__ == "__main__":
    data = Data(adj_t=SparseTensor.from_dense(torch.ones(3, 3).tril()), num_nodes=3)
    loader = ShaDowKHopSampler(data, 1, 5, num_workers=1, multiprocessing_context="spawn")
    print([batch.adj_t.nnz() for batch in loader])
"""


@pytest.mark.long
def test_under_run_before_torch_and_in_a_spawned_worker(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = python("-m", "edgefuse", "run", tmp_path / "script.py")
    assert run.stdout == "[1, 3, 6]\n", run.stderr
