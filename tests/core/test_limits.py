"""A container's limits, in both versions of Linux's control groups."""

from types import SimpleNamespace

import psutil
import pytest

from edgefuse.cli.script import thread_setting
from edgefuse.core import limits, settings

GB = 10**9


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a host of 512 GB and 64 cores."""

    def make(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_MOUNTS", tmp_path)
    monkeypatch.setattr(limits, "total_memory", limits.total_memory.__wrapped__)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GB, available=400 * GB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    return make


def version_2(folder):
    return {
        f"{folder}memory.max": 8 * GB,
        f"{folder}memory.current": 3 * GB,
        f"{folder}memory.stat": f"anon {2 * GB}\ninactive_file {GB}",
        f"{folder}cpu.max": "250000 100000",
    }


def version_1(folder):
    return {
        f"memory/{folder}memory.limit_in_bytes": 8 * GB,
        f"memory/{folder}memory.usage_in_bytes": 3 * GB,
        f"memory/{folder}memory.stat": f"inactive_file 5\ntotal_inactive_file {GB}",
        f"cpu/{folder}cpu.cfs_quota_us": 250000,
        f"cpu/{folder}cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", version_2("")),
        (
            "0::/pods/a/b\n",
            version_2("pods/a/") | {"pods/a/b/memory.max": "max", "pods/a/b/cpu.max": "max 100000"},
        ),
        ("5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n", version_1("")),
        ("5:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n0::/\n", version_1("slurm/job/")),
    ],
    ids=["v2 container", "v2 enclosing group", "v1 container", "v1 host"],
)
def test_a_pod_gets_its_own_memory_and_cores(container, membership, files):
    container(membership, files)
    assert (limits.total_memory(), limits.available_memory()) == (8 * GB, 6 * GB)
    assert settings.cache_bytes() == 2 * GB
    assert (limits.logical_cores(), limits.physical_cores()) == (3, 3)
    assert thread_setting() == {"OMP_NUM_THREADS": "3"}


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"memory.max": "max", "cpu.max": "max 100000"},
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ],
)
def test_without_limits_the_host_counts(container, files):
    container("0::/\n", files)
    assert (limits.total_memory(), limits.available_memory(), limits.logical_cores()) == (
        512 * GB,
        400 * GB,
        64,
    )
    assert thread_setting() == {}
