import pytest
import torch_geometric.typing


@pytest.fixture(autouse=True)
def _no_extensions(monkeypatch):
    """So that our sampler runs even where an installed extension would."""
    for flag in ("WITH_PYG_LIB", "WITH_TORCH_SPARSE"):
        monkeypatch.setattr(torch_geometric.typing, flag, False)
