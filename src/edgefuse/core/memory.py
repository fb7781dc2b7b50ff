"""The resident memory of this process, or what torch has allocated on a GPU."""

import contextlib
import ctypes
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch


def restart_peak(device: "torch.device | None" = None) -> int:
    """Forget earlier peaks, where the system allows it. Returns the bytes resident now."""
    if device and device.type == "cuda":
        from torch import cuda

        cuda.reset_peak_memory_stats(device)
        return cuda.memory_allocated(device)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return int(psutil.Process().memory_info().rss)


def peak(device: "torch.device | None" = None) -> int:
    if device and device.type == "cuda":
        from torch import cuda

        return cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def trim() -> None:
    """Hands the heap's free pages back to the system, where the C library can."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
