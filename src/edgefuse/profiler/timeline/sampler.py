"""A thread that notes what the profiled thread is doing, in the stretch that is under way."""

import threading
import time

from edgefuse.core.call_sites import innermost_frames
from edgefuse.core.jitter import uneven_factors
from edgefuse.profiler.timeline.activities import Role, activity_of
from edgefuse.profiler.timeline.stretches import Timeline

PERIOD_SECONDS = 0.004


class Sampler:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._is_stopping = False
        self._has_seen_model = False
        self._thread = threading.Thread(
            target=self._sample_until_stopped, name="edgefuse profile", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        if self._thread.is_alive():  # it is not in a forked child
            self._thread.join()

    def _sample_until_stopped(self) -> None:
        sampled_at = time.perf_counter()
        jitter = uneven_factors()
        while not self._is_stopping:
            time.sleep(PERIOD_SECONDS * next(jitter))
            now = time.perf_counter()
            self._sample(now, now - sampled_at)
            sampled_at = now

    def _sample(self, now: float, seconds: float) -> None:
        """A sample stands for the time since the last, which is long if a call held the GIL."""
        stretch = self._timeline.stretch
        activity = activity_of(innermost_frames().get(self._timeline.thread), self._timeline.loop)
        self._has_seen_model |= activity.role is Role.MODULE
        if stretch is self._timeline.stretch:
            weight = min(seconds, max(now - stretch.start, 0) + PERIOD_SECONDS)
            stretch.add(activity._replace(precedes_model=not self._has_seen_model), now, weight)
