"""The CPU's data caches as the system lists them, and the rate at which the probe read from each."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from edgefuse.core.units import parse_bytes
from edgefuse.machine.figures import Figure

_CPUS = Path("/sys/devices/system/cpu")
_MIN_POINTS = 8


def capacities(cores: int) -> dict[int, int]:
    """The bytes of each level, over the caches that so many of this process's cores use. Only Linux lists them."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    caches: defaultdict[int, dict[str, int]] = defaultdict(dict)  # by level, and by the CPUs that share one
    for folder in (each for cpu in sorted(allowed) for each in _CPUS.glob(f"cpu{cpu}/cache/index*")):
        try:
            kind, level, size, users = (
                (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_list")
            )
            if kind != "Instruction":
                caches[int(level)][users] = parse_bytes(size, "a cache's size")
        except (OSError, ValueError):  # some firmware gives no sizes
            continue
    return {level: sum(list(caches[level].values())[:cores]) for level in sorted(caches)}


def levels(figures: Iterable[Figure], machine: dict[str, Any]) -> list[dict[str, Any]]:
    """A level's `bytes` are those of all cores together, and None for the memory.

    Its rate comes from working sets well inside it, since the edges are blurred and a shared cache is not all ours.
    """
    curve = sorted((figure.key.bytes, figure.best) for figure in figures if figure.key.name == "read")
    if len(curve) < _MIN_POINTS:
        return []
    found: list[dict[str, Any]] = []
    below = 0
    for level, size in capacities(machine["cores"]).items() if machine.get("device") == "cpu" else ():
        inside = [rate for at, rate in curve if 2 * below <= at <= size / 2]
        if rates := inside or [rate for at, rate in curve if below < at <= size]:
            found.append({"name": f"L{level}", "bytes": size, "bandwidth": statistics.median(rates)})
        below = max(below, size)
    if curve[-1][0] > below:
        beyond = [rate for at, rate in curve if below and at >= 2 * below] or [curve[-1][1]]
        found.append({"name": "memory", "bytes": None, "bandwidth": statistics.median(beyond)})
    return found
