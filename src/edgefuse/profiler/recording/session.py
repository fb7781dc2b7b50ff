"""Divides a profiled run into steps, and records only as many of them as keeps the overhead low."""

import statistics
import sys
import threading
import time
from collections import deque
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from edgefuse.core import internals, watch
from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.recorder import Recorder
from edgefuse.profiler.recording.steps import Step, combined

_MAX_OVERHEAD_SHARE = 0.03
_MAX_RECORDED_STEPS = 32
_MAX_OTHER_OPTIMISER_STEPS = 8  # after so many, the optimiser that ended steps counts as stopped
_CALIBRATION_CALLS = 40
_active = threading.Lock()


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _innermost_mode() -> object:
    return next(reversed(internals.dispatch_modes()), None)


class Session:
    def __init__(self, tracks_memory: bool) -> None:
        internals.PROFILING.require()
        self._tracks_memory = tracks_memory
        self._recorder = Recorder()
        self._recorded: deque[tuple[int, Step]] = deque(maxlen=_MAX_RECORDED_STEPS)
        self._first: Step | None = None
        self._step_source: object = None  # one optimiser's id, or this session if the user calls `step()`
        self._recording = False
        self._excess_overhead = 0.0  # in seconds; steps go unrecorded until it is paid off
        self.steps = 0
        self.overhead = self.wall = self.after_steps = 0.0

    def start(self) -> None:
        if not _active.acquire(blocking=False):
            raise RuntimeError("a profile is already running; they cannot be nested")
        self._outer_mode = _innermost_mode()
        self._calibrate()
        self._hook = register_optimizer_step_post_hook(self._after_optimiser)
        self._started = time.perf_counter()
        self._begin_step(record=True)

    def stop(self) -> None:
        try:
            self._tail = self._finish_recording()
            self._hook.remove()
            self._switch(False)
            self.wall, self.after_steps = (
                time.perf_counter() - at for at in (self._started, self._step_started)
            )
        finally:
            _active.release()

    def _calibrate(self) -> None:
        """Measures what the dispatch mode adds to an op, beyond the part that it can time itself."""
        recorder = self._recorder
        trials = []
        x = torch.ones(1, device="cpu")

        def seconds_per_call() -> float:
            started = time.perf_counter()
            for _ in range(_CALIBRATION_CALLS):
                x.neg()
            return (time.perf_counter() - started) / _CALIBRATION_CALLS

        for _ in range(7):
            recorder.begin(step := Step())
            with recorder:
                watched = seconds_per_call()
            timed = step.op_seconds / _CALIBRATION_CALLS
            trials.append((watched - timed - step.overhead / _CALIBRATION_CALLS, timed, seconds_per_call()))
        outside, timed, plain = map(statistics.median, zip(*trials, strict=True))
        recorder.entry_cost = max(outside - plain / 2, 0)
        recorder.inner_cost = max(timed - plain / 2, 0)
        recorder.examples.clear()

    def _after_optimiser(self, optimiser: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        has_stopped = self._other_optimiser_steps >= _MAX_OTHER_OPTIMISER_STEPS
        if self._step_source is not self and (self._step_source in (None, id(optimiser)) or has_stopped):
            self._step_source = id(optimiser)
            self._end_step()
        else:
            self._other_optimiser_steps += 1

    def mark(self) -> None:
        if self._step_source is self or self._step_source is None:
            self._end_step()
        else:  # an optimiser has just ended this step
            self._begin_step(self._recording)
        self._step_source = self

    def _end_step(self) -> None:
        if threading.get_ident() != self._recorder.thread:
            return
        step = self._finish_recording()
        if step is not None:
            self._first = self._first or step
            self._recorded.append((self.steps, step))
            if self.steps:
                self._excess_overhead = step.overhead - step.wall * _MAX_OVERHEAD_SHARE
        else:
            self._excess_overhead -= (time.perf_counter() - self._step_started) * _MAX_OVERHEAD_SHARE
        self.steps += 1
        self._begin_step(record=self._excess_overhead <= 0)

    def _switch(self, on: bool) -> None:
        """The modes form a stack, so ours stays as it is while the program has one of its own in effect."""
        expected = self._outer_mode if on else self._recorder
        if on != self._recording and _innermost_mode() is expected:
            self._recorder.__enter__() if on else self._recorder.__exit__(None, None, None)
            self._recording = on
            watch.observer = self._recorder.observe if on else None

    def _begin_step(self, record: bool) -> None:
        self._switch(record)
        self._other_optimiser_steps = 0
        self._faults = _page_faults()
        if self._recording:
            self._recorder.begin(Step(lifetimes=Lifetimes() if self._tracks_memory else None))
        self._step_started = time.perf_counter()

    def _finish_recording(self) -> Step | None:
        if not self._recording:
            return None
        step = self._recorder.step
        now = time.perf_counter()
        self._recorder.account_for_gap(now)
        step.wall = now - self._step_started
        step.page_faults = _page_faults() - self._faults
        step.threads = torch.get_num_threads()
        self.overhead += step.overhead
        if step.lifetimes is not None:
            step.lifetimes.close()
        return step

    def typical_step(self) -> tuple[Step, int]:
        """The mean of the later steps, and their number. A run of fewer than two is taken whole, and gives 0."""
        if self.steps < 2 or len(self._recorded) < 2:
            return combined([step for step in (self._first, self._tail) if step] or [Step()], 1), 0
        later = [step for at, step in self._recorded if at and at >= self.steps // 2]
        later = later or [self._recorded[-1][1]]
        return combined(later, 1 / len(later)), len(later)
