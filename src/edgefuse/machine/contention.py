"""How much of this process's cores other processes, or other virtual machines, took while it measured something."""

import os
import time

import psutil

_NOT_WORK = ("idle", "iowait", "guest", "guest_nice")  # a guest's time is also counted as the user's


def _busy_seconds() -> list[float]:
    """Of each core that this process may run on."""
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return [
        sum(seconds for name, seconds in times._asdict().items() if name not in _NOT_WORK)
        for core, times in enumerate(cores)
        if core in allowed
    ]


class Contention:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._by_others = sum(_busy_seconds()) - time.process_time()

    def share(self) -> float:
        """Of the cores' time since it was made."""
        busy = _busy_seconds()
        by_others = sum(busy) - time.process_time() - self._by_others
        return max(0.0, by_others / max(len(busy) * (time.perf_counter() - self._started), 1e-9))
