"""Divides a profiled run into steps, and records the ops of only as many of them as keeps the overhead low."""

import statistics
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

import torch

from edgefuse.core import internals, watch
from edgefuse.profiler.recording.calibration import calibrate
from edgefuse.profiler.recording.interludes import Interlude, source_of
from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.recorder import Recorder
from edgefuse.profiler.recording.steps import Step, combined
from edgefuse.profiler.timeline.activities import Activity, Role
from edgefuse.profiler.timeline.boundaries import Boundaries
from edgefuse.profiler.timeline.sampler import Sampler
from edgefuse.profiler.timeline.stretches import MAX_KEPT, Stretch, Timeline
from edgefuse.pyg import checkpoints

_MAX_OVERHEAD_SHARE = 0.03
_MAX_RECORDED_STEPS = 32
_MAX_OTHER_OPTIMISER_STEPS = 8  # after so many, the optimiser that ended steps counts as stopped
_MIN_OVERHEAD_TO_CORRECT = 0.1  # of a step; any less, and a difference from unrecorded steps is noise
_MAX_OVERHEAD_FACTOR = 3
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
        self.recorder = Recorder()
        self.steps = 0
        self.step_ends: list[float] = []
        self.wall = 0.0
        self.after_steps = 0.0  # the seconds since the last step, without loading and evaluation
        self._tracks_memory = tracks_memory
        self._recorded: deque[tuple[int, Step]] = deque(maxlen=_MAX_RECORDED_STEPS)
        self._unrecorded_seconds: deque[float] = deque(maxlen=_MAX_RECORDED_STEPS)
        self._first: Step | None = None
        self._step: Step | None = None  # the present one, if it is being recorded
        self._target: Step | None = None  # what the present stretch is recorded into
        self._overhead_before = 0.0  # of the target, when the stretch began
        self._interludes: dict[object, Interlude] = {}
        self._step_source: object = None  # one optimiser's id, or this session if the user calls `step()`
        self._other_optimiser_steps = 0
        self._recording = False
        self._excess_overhead = 0.0  # in seconds; steps go unrecorded until it is paid off

    def start(self, importing_since: float | None = None) -> None:
        if not _active.acquire(blocking=False):
            raise RuntimeError("a profile is already running; they cannot be nested")
        with ExitStack() as undo:
            undo.callback(_active.release)
            self._outer_mode = _innermost_mode()
            self.recorder.thread = threading.get_ident()
            calibrate(self.recorder)
            self.timeline = Timeline(self)
            Boundaries(self.timeline, self._after_optimiser).install(undo)
            sampler = Sampler(self.timeline)
            sampler.start()
            undo.callback(sampler.stop)
            undo.callback(self.suspend)
            self._begin_step(record=True)
            self.timeline.begin(None if importing_since is None else self._imports(importing_since))
            self._undo = undo.pop_all()

    def _imports(self, since: float) -> Stretch:
        stretch = Stretch(self.timeline.stretch.context._replace(is_early=False), since, time.perf_counter())
        stretch.add(Activity(Role.IMPORTING), stretch.end, stretch.end - since)
        return stretch

    def stop(self) -> None:
        with self._undo:
            self.timeline.end_stretch()
            self.wall = self.timeline.stretch.start - self.timeline.started
            self._tail = self._finish_recording()

    def stretch_began(self, stretch: Stretch) -> None:
        source = source_of(stretch.context)
        self._switch(self._step is not None if source is None else self._wants(source, stretch))
        self._target = None
        if self._recording:
            lifetimes = self._step.lifetimes if self._step else None
            self._target = self._step if source is None and self._step else Step(lifetimes=lifetimes)
            self._overhead_before = self._target.overhead
            self._faults_before = _page_faults()
            self.recorder.resume(self._target)

    def _wants(self, source: object, stretch: Stretch) -> bool:
        """Whether to record a stretch of an interlude. One in eval mode may turn out to be the step's forward."""
        evaluation = stretch.context.evaluation
        if self._step and (self.steps < 2 or not (evaluation and evaluation.is_certain)):
            return True
        interlude = self._interludes.get(source)
        return interlude is None or interlude.recorded.overhead <= _MAX_OVERHEAD_SHARE * interlude.seconds

    def stretch_ended(self, stretch: Stretch) -> None:
        target = self._target
        if target is not None:
            self.recorder.account_for_gap(stretch.end)
            target.wall += stretch.end - stretch.start
            target.page_faults += _page_faults() - self._faults_before
            stretch.overhead = min(target.overhead - self._overhead_before, stretch.end - stretch.start)
        if (source := source_of(stretch.context)) is not None:
            interlude = self._interludes.get(source) or self._interludes.setdefault(source, Interlude(source))
            interlude.seconds += stretch.recurring_seconds
            if target is not None:
                interlude.add(target)
            return
        self.after_steps += stretch.end - stretch.start - stretch.overhead
        if target is None:
            self._step = None  # a part of it was missed
        elif self._step is not None and target is not self._step:
            self._step.add(target)

    def suspend(self) -> None:
        self._switch(False)

    def _switch(self, on: bool) -> None:
        """The modes form a stack, so ours stays as it is while the program has one of its own in effect."""
        if on != self._recording and _innermost_mode() is (self._outer_mode if on else self.recorder):
            self.recorder.__enter__() if on else self.recorder.__exit__(None, None, None)
            self._recording = on
            watch.observer = self.recorder.observe if on else None

    def _after_optimiser(self, optimiser: Any) -> None:
        has_stopped = self._other_optimiser_steps >= _MAX_OTHER_OPTIMISER_STEPS
        if self._step_source is not self and (self._step_source in (None, id(optimiser)) or has_stopped):
            self._step_source = id(optimiser)
            self._end_step()
        else:
            self._other_optimiser_steps += 1

    def mark(self) -> None:
        if not self.timeline.is_watching():
            return
        self.timeline.note_step()
        if self._step_source is self or self._step_source is None:
            self._end_step()
        else:  # an optimiser has just ended this step
            self.timeline.end_stretch()
            self._begin_step(self._step is not None)
            self.timeline.begin_stretch()
        self._step_source = self

    def _end_step(self) -> None:
        self.timeline.end_stretch()
        if (step := self._finish_recording()) is not None:
            self._first = self._first or step
            self._recorded.append((self.steps, step))
            if self.steps:
                self._excess_overhead = step.overhead - step.wall * _MAX_OVERHEAD_SHARE
        else:
            self._unrecorded_seconds.append(self.after_steps)
            self._excess_overhead -= self.after_steps * _MAX_OVERHEAD_SHARE
        self.steps += 1
        if len(self.step_ends) < MAX_KEPT:
            self.step_ends.append(self.timeline.stretch.start)
        self._begin_step(record=self._excess_overhead <= 0)
        self.timeline.begin_stretch()

    def _begin_step(self, record: bool) -> None:
        self._other_optimiser_steps = 0
        self.after_steps = 0.0
        self._step = Step(lifetimes=Lifetimes() if self._tracks_memory else None) if record else None
        if self._step is not None:
            self.recorder.begin(self._step)

    def _finish_recording(self) -> Step | None:
        if (step := self._step) is not None:
            step.threads = torch.get_num_threads()
            step.is_patched = bool(checkpoints.open_patches)
            if step.lifetimes is not None:
                step.lifetimes.close()
        return step

    def _later_steps(self) -> list[Step]:
        if self.steps < 2 or len(self._recorded) < 2:
            return []
        return [step for at, step in self._recorded if at and at >= self.steps // 2] or [
            self._recorded[-1][1]
        ]

    def hidden_overhead(self) -> float:
        """What recording costs beyond what it can time, as a share of that. Steps that went unrecorded show it."""
        later = self._later_steps()
        overhead = sum(step.overhead for step in later)
        if not self._unrecorded_seconds or overhead <= _MIN_OVERHEAD_TO_CORRECT * sum(
            step.wall for step in later
        ):
            return 0
        excess = sum(step.seconds - statistics.median(self._unrecorded_seconds) for step in later)
        return min(max(excess / overhead, 0), _MAX_OVERHEAD_FACTOR - 1)

    def typical_step(self) -> tuple[Step, int]:
        """The mean of the later steps with their share of the interludes, and the number of those steps.

        A run of fewer than two is taken whole, and gives 0.
        """
        if later := self._later_steps():
            typical = combined(later, 1 / len(later))
            typical.hide_overhead(typical.overhead * self.hidden_overhead())
        else:
            typical = combined([step for step in (self._first, self._tail) if step] or [Step()], 1)
        for interlude in self._interludes.values():
            typical.add(interlude.share(self.steps if later else 0))
        return typical, len(later)
