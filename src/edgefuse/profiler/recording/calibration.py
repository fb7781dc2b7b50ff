"""Measures what the dispatch mode adds to an op, beyond the part that the recorder can time itself."""

import statistics
import time

import torch

from edgefuse.profiler.recording.recorder import Recorder
from edgefuse.profiler.recording.steps import Step

_CALLS = 40


def calibrate(recorder: Recorder) -> None:
    trials = []
    x = torch.ones(1, device="cpu")

    def seconds_per_call() -> float:
        started = time.perf_counter()
        for _ in range(_CALLS):
            x.neg()
        return (time.perf_counter() - started) / _CALLS

    for _ in range(7):
        recorder.begin(step := Step())
        with recorder:
            watched = seconds_per_call()
        timed = step.op_seconds / _CALLS
        trials.append((watched - timed - step.overhead / _CALLS, timed, seconds_per_call()))
    outside, timed, plain = map(statistics.median, zip(*trials, strict=True))
    recorder.entry_cost = max(outside - plain / 2, 0)
    recorder.inner_cost = max(timed - plain / 2, 0)
    recorder.examples.clear()
    recorder.events.clear()
