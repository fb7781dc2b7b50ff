"""The control: fixed work that the code under test cannot change. `sweep` times it between samples."""

import ast
import gc
import hashlib
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from edgefuse.core import limits

_PROGRAM = "\n".join(f"def f{n}(a, b):\n  return [a * {n} + x for x in b if x > {n}]" for n in range(150))
_BYTES = bytes(4 << 20)


def _spin(seconds: float) -> float:
    """The share of the time for which this thread had a core."""
    started = time.perf_counter()
    used = time.thread_time()
    while time.perf_counter() < started + seconds:
        hashlib.sha256(_BYTES).digest()  # which releases the GIL
    return (time.thread_time() - used) / (time.perf_counter() - started)


def measure() -> dict[str, float]:
    """The seconds of a small compile by Python itself, and the share of the cores that we could not have."""
    gc.disable()
    started = time.perf_counter()
    for _ in range(2):
        compile(ast.unparse(ast.parse(_PROGRAM)), "control", "exec")
    seconds = time.perf_counter() - started
    gc.enable()
    with ThreadPoolExecutor(threads := min(limits.logical_cores(), 16)) as pool:
        shares = list(pool.map(_spin, [0.02] * threads))
    return {"control": seconds, "busy": min(max(1 - sum(shares) / threads, 0.0), 1.0)}


def identity() -> str:
    """The control's speed can be compared only between equals."""
    return f"{platform.python_implementation()} {platform.python_version()}, {platform.python_compiler()}"


def hardware() -> dict[str, Any]:
    name = platform.processor()
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as file:
            first = file.read().partition("\n\n")[0]
        fields = {
            key.strip(): value.strip() for key, _, value in (n.partition(":") for n in first.splitlines())
        }
        keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
        name = " / ".join(fields[key] for key in keys if key in fields)
    return {
        "cpu": name,
        "cores": limits.logical_cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "memory_gb": round(limits.total_memory() / 2**30),
    }
