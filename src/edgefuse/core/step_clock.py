"""Measures how much of a patched program's time our kernels take, and on which lines the rest goes, for `report()`.

Kernels and compiles are timed exactly. The rest is shared out by a thread that notes the program's line now and then,
and ever less often as the run goes on. The clock runs from the first call that is logged until the patch ends.
"""

import _thread
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter, sleep

from edgefuse.core import call_sites, process, user_code
from edgefuse.core.garbage import collector_paused
from edgefuse.core.jitter import uneven_factors
from edgefuse.core.user_code import Line

_MIN_INTERVAL_SECONDS = 0.004
_MAX_INTERVAL_SECONDS = 0.1
_INTERVALS_IN_RUN = 25
_LINGER_SECONDS = 1.0  # so that a patch around each step does not start a thread each time
_MIN_CALLS_OF_A_LOOP = 10
_KERNEL_MODULES = ("edgefuse.jit.launch", "edgefuse.jit.threads")
# The functions under which a process does what it will not do again, by module.
_ONE_OFF_WORK = {
    ("importlib._bootstrap", "_find_and_load"),
    ("torch._dynamo.convert_frame", "_compile"),
}

# `jit/launch.py` sets these two, whether or not the clock runs.
kernel_seconds = 0.0
last_activity = 0.0  # when a kernel or a logged call last ended

_is_patched = False
_left_out_seconds = 0.0
_left_out_blocks = 0  # that are open


@dataclass
class Times:
    seconds: float = 0.0
    in_kernels: float = 0.0
    left_out: float = 0.0
    # The seconds that were sampled outside those. None stands for imports, and for a prompt that waits for input.
    samples: dict[Line | None, float] = field(default_factory=dict)

    def __add__(self, other: "Times") -> "Times":
        return Times(
            self.seconds + other.seconds,
            self.in_kernels + other.in_kernels,
            self.left_out + other.left_out,
            _merged(self.samples, other.samples),
        )


def _merged(first: dict[Line | None, float], second: dict[Line | None, float]) -> dict[Line | None, float]:
    """It works on copies, since the sampler may add to either meanwhile."""
    total = first.copy()
    for line, seconds in second.copy().items():
        total[line] = total.get(line, 0) + seconds
    return total


class _Clock:
    def __init__(self) -> None:
        self.thread = 0  # the program's, which made the latest call
        self.most_calls = 0  # of any one layer or function
        self.started: Times | None = None  # the totals when it was last started, while it runs
        self._stopped_at = 0.0
        self._earlier = Times()
        self._tail: dict[Line | None, float] = {}  # the samples since the last activity
        self._sampled_at = 0.0
        self._counted_seconds = 0.0  # roughly, by the samples
        self._longest_gap = 0.0
        self._has_sampler = False

    def start(self) -> None:
        self._sampled_at = perf_counter()
        self.started = Times(self._sampled_at, kernel_seconds, _left_out_seconds)
        if not (self._has_sampler or process.uses_gpu()):
            with contextlib.suppress(RuntimeError):  # the interpreter is ending, or can start no thread
                _thread.start_new_thread(self._sample_until_stopped, ())  # which `threading` does not list
                self._has_sampler = True

    def stop(self) -> None:
        self._earlier = self.times()
        self.started = None
        self._tail = {}
        self._stopped_at = perf_counter()
        self._longest_gap = max(self._longest_gap, self._stopped_at - last_activity)

    def times(self) -> Times:
        """What follows the last step of a loop, such as drawing a plot, is left out."""
        if (started := self.started) is None:
            return self._earlier
        now = perf_counter()
        is_past_loop = self.most_calls >= _MIN_CALLS_OF_A_LOOP and now - last_activity > 2 * self._longest_gap
        has_tail = not is_past_loop or last_activity >= self._sampled_at
        samples = _merged(started.samples, self._tail if has_tail else {})
        now = last_activity if is_past_loop else now
        in_kernels = kernel_seconds - started.in_kernels
        left_out = _left_out_seconds - started.left_out
        return self._earlier + Times(now - started.seconds, in_kernels, left_out, samples)

    def _sample_until_stopped(self) -> None:
        jitter = uneven_factors()
        try:
            while self is _clock and (self.started or perf_counter() - self._stopped_at < _LINGER_SECONDS):
                if process.uses_gpu():  # no share is reported then, and the program's speed is its Python's
                    return
                interval = self._counted_seconds / _INTERVALS_IN_RUN
                interval = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
                sleep(interval * next(jitter))
                with collector_paused():  # a collection would run the program's finalisers on this thread
                    self._sample()
        finally:
            self._has_sampler = False

    def _sample(self) -> None:
        if (started := self.started) is None:
            return
        now = perf_counter()
        if last_activity >= self._sampled_at:
            started.samples = _merged(started.samples, self._tail)
            self._longest_gap = max(self._longest_gap, sum(self._tail.values()))
            self._tail = {}
        weight = now - self._sampled_at
        self._sampled_at = now
        if _left_out_blocks:
            return
        self._counted_seconds += weight
        stack = call_sites.stack_of(self.thread)
        if stack and stack[0].module in _KERNEL_MODULES:
            return
        is_one_off = any((site.module, site.code.co_name) in _ONE_OFF_WORK for site in stack)
        line = None if is_one_off else user_code.line_in(stack)
        self._tail[line] = self._tail.get(line, 0) + weight


_clock = _Clock()


def set_patched(is_patched: bool) -> None:
    global _is_patched
    _is_patched = is_patched
    if not is_patched and _clock.started:
        _clock.stop()


def note_call(calls: int) -> None:
    """A layer or a function has been logged, for the `calls`th time."""
    global last_activity
    if not _is_patched or process.is_forked():
        return
    clock = _clock
    clock.thread = _thread.get_ident()
    clock.most_calls = max(clock.most_calls, calls)
    if clock.started is None:
        clock.start()
    last_activity = perf_counter()


@contextlib.contextmanager
def leaving_out() -> Iterator[None]:
    """For our own work that is no part of a step, such as compiling."""
    global _left_out_blocks, _left_out_seconds, last_activity
    started = perf_counter() - kernel_seconds
    _left_out_blocks += 1
    try:
        yield
    finally:
        _left_out_blocks -= 1
        if not _left_out_blocks:
            last_activity = perf_counter()
            _left_out_seconds += last_activity - kernel_seconds - started


def times() -> Times:
    return _clock.times()


def clear() -> None:
    global _clock
    _clock = _Clock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)
