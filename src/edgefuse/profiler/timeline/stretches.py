"""`Timeline`: cuts a run into *stretches* at the boundaries that `boundaries.py` reports, and adds up their times."""

import enum
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, Protocol

from edgefuse.profiler.timeline.activities import ONE_OFF, Activity
from edgefuse.profiler.timeline.loaders import LoaderRecord

MAX_KEPT = 100_000  # stretches, steps or ops, for the trace
_LOOKS_AT_THE_LOOP = 4


class Section(enum.IntEnum):
    SCRIPT = enum.auto()  # whatever is in none of the others
    STARTING_LOADER = enum.auto()
    LOADING = enum.auto()
    BACKWARD = enum.auto()
    OPTIMISER = enum.auto()
    UPDATE = enum.auto()  # without gradients right after backward, as in an optimiser written by hand


class Evaluation(NamedTuple):
    line: str  # that began it
    is_certain: bool  # gradients are off; in eval mode alone, a program may still train


class Context(NamedTuple):
    """All that the boundaries say of a stretch."""

    section: Section
    loader: LoaderRecord | None = None
    evaluation: Evaluation | None = None
    is_early: bool = False  # nothing has been trained yet


@dataclass(slots=True)
class Samples:
    """Samples in a row that saw the same."""

    activity: Activity
    end: float
    seconds: float


@dataclass(slots=True)
class Stretch:
    context: Context
    start: float
    end: float = 0.0
    overhead: float = 0.0  # the recorder's part
    samples: list[Samples] = field(default_factory=list)

    def add(self, activity: Activity, now: float, seconds: float) -> None:
        if self.samples and self.samples[-1].activity == activity:
            self.samples[-1].end = now
            self.samples[-1].seconds += seconds
        else:
            self.samples.append(Samples(activity, now, seconds))

    @property
    def recurring_seconds(self) -> float:
        """Without the recorder's time, imports and compiling."""
        one_off = sum(each.seconds for each in self.samples if each.activity.role in ONE_OFF)
        return max(self.end - self.start - self.overhead - one_off, 0)


@dataclass
class Tally:
    seconds: float = 0.0  # exact, and without the recorder's
    overhead: float = 0.0
    samples: Counter[Activity] = field(default_factory=Counter)


class Listener(Protocol):
    def stretch_ended(self, stretch: Stretch) -> None: ...
    def stretch_began(self, stretch: Stretch) -> None: ...
    def suspend(self) -> None:
        """Leave torch's stack of modes until the next stretch begins."""


class Timeline:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.thread = threading.get_ident()
        self.tallies: defaultdict[Context, Tally] = defaultdict(Tally)
        self.stretches: list[Stretch] = []
        self.loaders: dict[object, LoaderRecord] = {}
        self.loop: frozenset[CodeType] = frozenset()  # the functions that the training loop runs in
        self.has_trained = False
        self.started = time.perf_counter()
        self.stretch = Stretch(Context(Section.SCRIPT, is_early=True), self.started)
        self._process = os.getpid()
        self._open: list[tuple[Section, LoaderRecord | None]] = []
        self._eval_mode: Evaluation | None = None
        self._no_gradients: Evaluation | None = None
        self._follows_backward = False
        self._looks_left = _LOOKS_AT_THE_LOOP

    def is_watching(self) -> bool:
        return threading.get_ident() == self.thread and os.getpid() == self._process

    @property
    def is_in_script(self) -> bool:
        return not self._open

    def begin(self, earlier: Stretch | None = None) -> None:
        """`earlier` is what the program did before it could be watched."""
        if earlier is not None:
            self.started = earlier.start
            self._file(earlier)
        else:
            self.started = time.perf_counter()
        self.note_loop()
        self.stretch = Stretch(self.stretch.context, earlier.end if earlier else self.started)
        self.listener.stretch_began(self.stretch)

    def note_loop(self) -> None:
        if self._looks_left:
            self._looks_left -= 1
            frame = sys._getframe().f_back
            codes = []
            while frame is not None:
                if not str(frame.f_globals.get("__name__")).startswith(("torch", "edgefuse", "importlib")):
                    codes.append(frame.f_code)
                frame = frame.f_back
            self.loop = self.loop.union(codes)

    def enter(self, section: Section, loader: LoaderRecord | None = None, trains: bool = False) -> None:
        """With `trains`, what led up to it was no evaluation, even if a module is in eval mode."""
        context = self.stretch.context
        if trains:
            self.has_trained = True
            self.note_loop()
        if trains and self._eval_mode and not self._no_gradients:
            self._eval_mode = None
            self.stretch.context = context._replace(evaluation=None)
        elif section is Section.OPTIMISER and self._follows_backward and not self._open:
            self.stretch.context = context._replace(section=Section.OPTIMISER)  # as in clipping gradients
        self._follows_backward = False
        self._open.append((section, loader))
        self.cut()

    def leave(self, section: Section) -> None:
        """Also of what an error left open inside it."""
        while self._open and self._open.pop()[0] is not section:
            pass
        self._follows_backward = section is Section.BACKWARD and not self._eval_mode
        self.cut()

    def set_eval_mode(self, line: str | None) -> None:
        if (line is None) != (self._eval_mode is None):
            self._eval_mode = None if line is None else Evaluation(line, False)
            self._follows_backward = False
            self.cut()

    def set_no_gradients(self, line: str | None) -> None:
        self._no_gradients = None if line is None else Evaluation(line, True)
        self._follows_backward &= line is not None
        self.cut()

    def note_step(self) -> None:
        self._follows_backward = False
        self.note_loop()

    def cut(self) -> None:
        self.end_stretch()
        self.begin_stretch()

    def end_stretch(self) -> None:
        stretch = self.stretch
        stretch.end = time.perf_counter()
        self.stretch = Stretch(self._context(), stretch.end)
        self.listener.stretch_ended(stretch)
        self._file(stretch)

    def begin_stretch(self) -> None:
        self.listener.stretch_began(self.stretch)

    def _context(self) -> Context:
        if self._follows_backward and self._no_gradients and not self._open:
            return Context(Section.UPDATE)
        section, loader = self._open[-1] if self._open else (Section.SCRIPT, None)
        evaluation = None if section is Section.OPTIMISER else self._no_gradients or self._eval_mode
        return Context(section, loader, evaluation, not self.has_trained)

    def _file(self, stretch: Stretch) -> None:
        tally = self.tallies[stretch.context]
        tally.seconds += max(stretch.end - stretch.start - stretch.overhead, 0)
        tally.overhead += stretch.overhead
        for each in stretch.samples:
            tally.samples[each.activity] += each.seconds  # type: ignore[assignment]
        if len(self.stretches) < MAX_KEPT:
            self.stretches.append(stretch)
