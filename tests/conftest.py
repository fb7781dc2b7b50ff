import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase
from hypothesis import settings as hypothesis_settings

import edgefuse
from edgefuse.core import errors, settings
from edgefuse.graph import resident
from tests.gpu import devices
from tests.support import BACKEND, stages_at_any_size

NEED_POSIX = ("test_stopping.py", "test_investigating.py")  # its signals, and fork

hypothesis_settings.register_profile(
    "quick",
    max_examples=40 if BACKEND == "cpu" else 8,
    derandomize=True,
    deadline=None,
    database=None,
    phases=list(Phase) if BACKEND == "cpu" else [Phase.generate],
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda", "simulated"], default="cpu", help="for tensors")


def _keep_out_of_user_folders(config):
    """For what runs outside a test's own folders, such as a module's fixtures."""
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setenv("EDGEFUSE_CACHE_DIR", str(folder / "cache"))
    patch.setenv("EDGEFUSE_DATA_DIR", str(folder / "user-data"))


def pytest_configure(config):
    _keep_out_of_user_folders(config)
    if BACKEND == "triton":
        resident.PIECE = 8  # so that small graphs have cut rows, and the interpreter short loops
    if config.option.device != "cpu":
        if BACKEND != "triton":
            raise pytest.UsageError("--device needs EDGEFUSE_BACKEND=triton; scripts/test-triton sets it")
        stack = contextlib.ExitStack()
        stack.enter_context(devices.on(config.option.device))
        config.add_cleanup(stack.close)


def pytest_ignore_collect(collection_path):
    if sys.platform == "win32" and collection_path.name in NEED_POSIX:
        return True
    return (collection_path.name == "gpu" and BACKEND != "triton") or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_tensors") and item.config.option.device != "cpu":
        pytest.skip("for tensors on the CPU")
    if item.get_closest_marker("cpu_kernels") and BACKEND == "triton":
        pytest.skip("for the CPU's kernels")


@pytest.fixture(autouse=True)
def _clean_state(tmp_path, monkeypatch):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("EDGEFUSE_DATA_DIR", str(tmp_path / "user-data"))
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
def small_stages():
    with stages_at_any_size():
        yield


@pytest.fixture
def planetoid_root(tmp_path):
    raw = Path(os.environ.get("EDGEFUSE_DATA", "data")) / "planetoid/Cora/raw"
    if not raw.is_dir():
        pytest.skip("needs planetoid/Cora/raw under $EDGEFUSE_DATA")
    shutil.copytree(raw, tmp_path / "Cora/raw", copy_function=shutil.copyfile)
    return tmp_path
