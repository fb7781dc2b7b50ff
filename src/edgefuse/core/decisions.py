"""The log behind `report()`: what each caller ran, and why."""

import enum
import functools
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.core import settings, step_clock

_MAX_CALLERS = 4096
_MAX_REASONS = 16


class Cause(enum.Enum):
    """The kinds of fallback that a user can remove. The profiler has advice for each."""

    HOOKS = enum.auto()
    EXPLAINER = enum.auto()
    BACKEND_SETTING = enum.auto()
    COMPILE_FAILURE = enum.auto()
    SPARSE_MATRIX = enum.auto()


class KernelKey(NamedTuple):
    op: str
    width: int
    dtype: str
    threads: int


@dataclass
class Choice:
    """The schedule that one kernel uses on one graph. The tuner updates it in place."""

    schedule: str
    origin: str
    beat: dict[str, float] = field(default_factory=dict)  # schedule -> its time over the winner's


@dataclass(eq=False)
class Caller:
    """A layer, or a function that the user calls directly."""

    name: str
    kind: str
    accelerated: int = 0
    method: str = ""
    fallbacks: Counter[str] = field(default_factory=Counter)
    causes: dict[str, Cause] = field(default_factory=dict)  # of those fallbacks that have one, by reason
    materialised: Counter[str] = field(default_factory=Counter)  # lazy tensors, by the op that did it
    choices: dict[KernelKey, Choice] = field(default_factory=dict)
    detour: str = ""  # why the reference back end ran in the current call, if it did
    detour_cause: Cause | None = None
    compile_failure: str = ""  # why one of its kernels cannot run
    listed: bool = False
    fused_reductions: int = 0  # of lazy messages, ever
    clock: int = 0  # its calls, which no reset clears

    def ran(self, method: str) -> None:
        if _unlogged.get():
            return
        if self.detour:
            self.fell_back(f"the reference back end ran, as {self.detour}", self.detour_cause)
            return
        if method != self.method:
            settings.debug(settings.DECISIONS, f"{self.name}: {method}")
        self.accelerated += 1
        self.clock += 1
        self.method = method
        self._list()
        step_clock.note_call(self.accelerated)

    def fell_back(self, reason: str, cause: Cause | None = None) -> None:
        if _unlogged.get():
            return
        self.clock += 1
        if self.listed and reason in self.fallbacks:
            self.fallbacks[reason] += 1
        else:
            self._count(self.fallbacks, reason, "not accelerated")
        if cause and reason in self.fallbacks:
            self.causes[reason] = cause
        step_clock.note_call(self.fallbacks[reason])

    def note_materialised(self, cause: str) -> None:
        if not _unlogged.get():
            self._count(self.materialised, cause, "materialised an edge tensor")

    def _count(self, counts: Counter[str], reason: str, what: str) -> None:
        if reason not in counts:
            settings.debug(settings.DECISIONS, f"{self.name}: {what}: {reason}")
            if len(counts) >= _MAX_REASONS:
                reason = "other reasons"
        counts[reason] += 1
        self._list()

    def _list(self) -> None:
        if not self.listed:
            if len(callers) >= _MAX_CALLERS:
                callers.popleft().listed = False
            self.listed = True
            callers.append(self)


callers: deque[Caller] = deque()
_current: ContextVar[Caller | None] = ContextVar("edgefuse caller", default=None)
_unlogged = ContextVar("edgefuse unlogged", default=False)


@functools.cache
def named(name: str) -> Caller:
    return Caller(name, name)


def current() -> Caller | None:
    return None if _unlogged.get() else _current.get()


@contextmanager
def unlogged() -> Iterator[None]:
    """For kernels that we run for our own ends."""
    token = _unlogged.set(True)
    try:
        yield
    finally:
        _unlogged.reset(token)


@contextmanager
def calling(caller: Caller | None) -> Iterator[None]:
    """Credit the kernels that run inside the block to `caller`."""
    if caller is not None and caller is not current():
        caller.detour = ""
        step_clock.note_call(caller.accelerated)  # so that the first layer's own time counts
    token = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(token)


def clear() -> None:
    step_clock.clear()
    while callers:
        caller = callers.pop()
        caller.accelerated = 0
        caller.method = ""
        caller.listed = False
        caller.fallbacks.clear()
        caller.materialised.clear()
        caller.choices.clear()
