"""A run's step times and peak memory, without the check's own work."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from edgefuse.check.records import Run
from edgefuse.core import memory, process, step_clock


def _now() -> float:
    if process.uses_gpu():
        sys.modules["torch.cuda"].synchronize()
    return time.perf_counter()


class Meter:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._resident: int | None = None
        self._started = 0.0
        self._paused_seconds = 0.0
        self._step_ends: list[float] = []
        self._first_calls: list[float] = []
        self._later_calls: list[float] = []

    def start(self) -> None:
        """At the first call of a model, when the imports and the data are in memory. Later calls do nothing."""
        if self._resident is None:
            memory.trim()
            self._resident = memory.restart_peak()
            self._started = _now()

    def seconds(self) -> float:
        return _now() - self._started - self._paused_seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.start()
        paused_at = _now()
        self._note_peak()
        try:
            with step_clock.leaving_out():
                yield
        finally:
            memory.restart_peak()
            self._paused_seconds += _now() - paused_at

    def end_step(self) -> None:
        self.start()
        self._step_ends.append(self.seconds())

    def add_call(self, seconds: float, is_first: bool) -> None:
        (self._first_calls if is_first else self._later_calls).append(seconds)

    def finish(self) -> None:
        if self._resident is not None:
            self._note_peak()
        ends = self._step_ends
        steps = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        self._run.seconds = steps or self._first_calls + self._later_calls
        self._run.first_calls = len(self._first_calls)

    def _note_peak(self) -> None:
        run = self._run
        run.process_memory_bytes = max(run.process_memory_bytes, memory.peak())
        run.peak_memory_bytes = max(run.process_memory_bytes - (self._resident or 0), 0)
