"""Cuts a run into steps, and records as many of them as costs little."""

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

_BUDGET = 0.03  # of the time, for recording
_MOST_KEPT = 32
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
        self._tracks_memory, self._recorder = tracks_memory, Recorder()
        self._recorded: deque[tuple[int, Step]] = deque(maxlen=_MOST_KEPT)
        self._first: Step | None = None
        self._pacer: object = None  # whose steps count: the user's marks, or else one optimiser's
        self._recording, self._debt = False, 0.0
        self.steps, self.own_cost, self.wall, self.after_steps = 0, 0.0, 0.0, 0.0

    def start(self) -> None:
        if not _active.acquire(blocking=False):
            raise RuntimeError("a profile is already running; they cannot be nested")
        self._below = _innermost_mode()
        self._calibrate()
        self._hook = register_optimizer_step_post_hook(self._after_optimiser)
        self._started = time.perf_counter()
        self._open(record=True)

    def stop(self) -> None:
        try:
            self._tail = self._close()
            self._hook.remove()
            self._switch(False)
            self.wall, self.after_steps = (time.perf_counter() - at for at in (self._started, self._opened))
        finally:
            _active.release()

    def _calibrate(self) -> None:
        """What the mode adds to an op, beyond what it can time itself."""
        recorder, x, trials = self._recorder, torch.ones(1, device="cpu"), []

        def seconds_a_call() -> float:
            started = time.perf_counter()
            for _ in range(40):
                x.neg()
            return (time.perf_counter() - started) / 40

        for _ in range(7):
            recorder.begin(step := Step())
            with recorder:
                watched = seconds_a_call()
            timed = sum(tally.seconds for tally in step.tallies.values()) / 40
            trials.append((watched - timed - step.own_cost / 40, timed, seconds_a_call()))
        outside, timed, plain = map(statistics.median, zip(*trials, strict=True))
        recorder.entry_cost, recorder.inner_cost = max(outside - plain / 2, 0), max(timed - plain / 2, 0)
        recorder.examples.clear()

    def _after_optimiser(self, optimiser: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        # An optimiser that has stopped stepping hands over to the next.
        if self._pacer is not self and (self._pacer in (None, id(optimiser)) or self._others >= 8):
            self._pacer = id(optimiser)
            self._end_step()
        else:
            self._others += 1

    def mark(self) -> None:
        if self._pacer is self or self._pacer is None:
            self._end_step()
        else:  # an optimiser has just ended this step
            self._open(self._recording)
        self._pacer = self

    def _end_step(self) -> None:
        if threading.get_ident() != self._recorder.thread:
            return
        step = self._close()
        if step is not None:
            self._first = self._first or step
            self._recorded.append((self.steps, step))
        else:
            self._debt -= (time.perf_counter() - self._opened) * _BUDGET
        self.steps += 1
        if step is not None and self.steps > 1:
            self._debt = step.own_cost - step.wall * _BUDGET
        self._open(record=self._debt <= 0)

    def _switch(self, on: bool) -> None:
        """The modes form a stack, so ours stays as it is while the program has one of its own in effect."""
        expected = self._below if on else self._recorder
        if on != self._recording and _innermost_mode() is expected:
            self._recorder.__enter__() if on else self._recorder.__exit__(None, None, None)
            self._recording, watch.observer = on, self._recorder.observe if on else None

    def _open(self, record: bool) -> None:
        self._switch(record)
        self._others, self._faults = 0, _page_faults()
        if self._recording:
            self._recorder.begin(Step(lifetimes=Lifetimes() if self._tracks_memory else None))
        self._opened = time.perf_counter()

    def _close(self) -> Step | None:
        if not self._recording:
            return None
        step, now = self._recorder.step, time.perf_counter()
        self._recorder.settle(now)
        step.wall, step.page_faults, step.threads = (
            now - self._opened,
            _page_faults() - self._faults,
            torch.get_num_threads(),
        )
        self.own_cost += step.own_cost
        if step.lifetimes is not None:
            step.lifetimes.close()
        return step

    def typical_step(self) -> tuple[Step, int]:
        """The mean of the later steps, and their number. A run of fewer than two is taken whole, and gives 0."""
        if self.steps < 2 or len(self._recorded) < 2:
            return combined([step for step in (self._first, self._tail) if step] or [Step()], 1), 0
        later = [step for at, step in self._recorded if at and at >= self.steps // 2] or [
            self._recorded[-1][1]
        ]
        return combined(later, 1 / len(later)), len(later)
