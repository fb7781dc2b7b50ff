"""The memory and cores that this process may use: the machine's, or less where a container or Slurm limits it.

Linux enforces such limits through control groups, in version 1 or 2. Those of every enclosing group apply too.
"""

import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class _MemoryFiles:
    limit: str
    usage: str
    reclaimable: str  # a line of memory.stat: file cache that counts as usage, but can be reclaimed


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", "inactive_file"),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@functools.cache
def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _, _ in _memory_limits())])


def available_memory() -> int:
    """The bytes that could be allocated now."""
    room = [psutil.virtual_memory().available]
    for limit, group, files in _memory_limits():
        statistics = _words(group / "memory.stat")
        cache = dict(zip(statistics[::2], statistics[1::2], strict=False)).get(files.reclaimable, "0")
        room.append(limit - sum(map(int, _words(group / files.usage))) + int(cache))
    return max(min(room), 0)


def logical_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cpu_quota() or allowed)


def physical_cores() -> int:
    return min(logical_cores(), psutil.cpu_count(logical=False) or logical_cores())


def cpu_quota() -> int | None:
    """How many cores' worth of time the process gets, rounded up. It may still see, and run on, all the others."""
    quotas = []
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # no limit reads "max" or "-1"
                quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, Path, _MemoryFiles]]:
    for group in _groups("memory"):
        for files in _MEMORY_FILES:
            match _words(group / files.limit):
                case [limit] if limit.isdigit():  # no limit reads "max", or is beyond any machine's memory
                    yield int(limit), group, files


def _groups(controller: str) -> Iterator[Path]:
    """The folders that may hold a limit. In a container the mount is itself the group, and deeper ones are absent."""
    paths = dict.fromkeys((_MOUNTS, _MOUNTS / controller), PurePosixPath("/"))
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths[_MOUNTS] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths[_MOUNTS / controller] = PurePosixPath(path)
    for mount, own in paths.items():
        yield from (mount / group.relative_to("/") for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # no such control group, or not Linux
        return ""
