import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

import edgefuse
from edgefuse.core import errors, settings

BACKEND = "triton" if os.environ.get("EDGEFUSE_BACKEND") == "triton" else "cpu"

hypothesis_settings.register_profile(
    "quick",
    max_examples=40 if BACKEND == "cpu" else 8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _clean_state(tmp_path, monkeypatch):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("EDGEFUSE_BACKEND", BACKEND)  # so that a kernel that fails to compile fails its test
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    edgefuse.report(reset=True)
    yield
    edgefuse.unpatch()
    settings.configured.clear()
    errors._warned.clear()
    torch.set_num_threads(threads)


@pytest.fixture
def planetoid_root(tmp_path):
    raw = Path(os.environ.get("EDGEFUSE_DATA", "data")) / "planetoid/Cora/raw"
    if not raw.is_dir():
        pytest.skip("needs planetoid/Cora/raw under $EDGEFUSE_DATA")
    shutil.copytree(raw, tmp_path / "Cora/raw", copy_function=shutil.copyfile)
    return tmp_path
