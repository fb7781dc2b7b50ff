"""The time that a machine needs for some work. The profiler and frozen plans take their estimates from here.

Roofs use each figure's best sample, on all cores. Between two measured sizes they take the faster, so that no
real op can beat them.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable

from edgefuse.machine.bandwidth import FRESH_PAGES, PATTERNS
from edgefuse.machine.collectives import bus_factor
from edgefuse.machine.figures import SCALES, Figure
from edgefuse.machine.gathers import WIDTHS
from edgefuse.machine.stored import MachineProfile

FAMILIES = ("compute", "memory", "gather")


def link_seconds(size: float, bytes_per_second: float) -> float:
    return size / bytes_per_second


class Curve:
    """A rate as a function of the working set, smoothed so that it never rises."""

    def __init__(self, figures: Iterable[Figure]) -> None:
        points = sorted((figure.key.bytes, figure.best * SCALES[figure.unit]) for figure in figures)
        self.sizes = [size for size, _ in points]
        self.rates = [max(rate for _, rate in points[at:]) for at in range(len(points))]

    def at(self, size: float) -> float:
        at = max(bisect.bisect_right(self.sizes, size) - 1, 0)
        return self.rates[bisect.bisect_left(self.sizes, self.sizes[at])]


class Roofs:
    def __init__(self, profile: MachineProfile) -> None:
        self.profile = profile
        self._streams = {pattern: Curve(profile.named("memory", pattern)) for pattern in PATTERNS}
        rows = profile.named("gather", "rows")  # a sweep's ragged widths would be no bound on aligned ones
        self._gathers = {4 * width: Curve(f for f in rows if f.key.width == width) for width in WIDTHS}

    @functools.cached_property
    def _peaks(self) -> dict[str, float]:
        peaks: dict[str, float] = defaultdict(float)
        for figure in self.profile.named("compute", "fma", "matmul"):
            peaks[figure.key.dtype] = max(peaks[figure.key.dtype], figure.best * SCALES[figure.unit])
        return peaks

    def flops(self, dtype: str) -> float:
        """Types with no units of their own are computed in float32."""
        if dtype in ("float64", "complex128") and self._peaks["float64"]:
            return self._peaks["float64"]
        return max(self._peaks[dtype], self._peaks["float32"])

    def compute_seconds(self, flops: float, dtype: str) -> float:
        return flops / self.flops(dtype)

    @property
    def call_seconds(self) -> float:
        """The best time of a trivial op. Other work can triple the median, and the profile would keep that."""
        return self.profile.named("compute", "call")[0].least_seconds

    def streaming_seconds(self, read: float, written: float, working_set: float) -> float:
        reads, writes, copies, updates = (self._streams[pattern].at(working_set) for pattern in PATTERNS)
        both = max(copies, updates)
        return max(
            read / max(reads, both / 2),
            written / max(writes, both / 2),
            (read + written) / max(reads, writes, both),
        )

    def uncached_read_seconds(self, size: float) -> float:
        """A typical time and not a bound: it uses the slowest median of the read curve."""
        return size / (1e9 * min(figure.median for figure in self.profile.named("memory", "read")))

    def page_fault_seconds(self, size: float, huge: bool) -> float | None:
        """The time to fill memory that the system must first supply, or None if that was not measured."""
        figures = self.profile.named("memory", FRESH_PAGES[huge])
        return size / (figures[0].best * 1e9) if figures else None

    def row_seconds(self, row_bytes: float, working_set: float) -> float:
        """For one random row: no less than a narrower row takes, nor than its share of a wider one."""
        narrower = [row for row in self._gathers if row <= row_bytes][-1:]
        wider = next((row for row in self._gathers if row >= row_bytes), None)
        share = self._gathers[wider].at(working_set) if wider else self._streams["read"].at(working_set)
        return max([row_bytes / share, *(row / self._gathers[row].at(working_set) for row in narrower)])

    def network_seconds(self, name: str, size: float, workers: int, link_rate: float = 0) -> float | None:
        """At a job's own `link_rate`, or else at the best bus bandwidth that was probed. None if there is neither."""
        if link_rate:
            return link_seconds(size, link_rate)
        figures = self.profile.named("collectives")
        figures = [figure for figure in figures if figure.key.workers == workers] or figures
        rates = [figure.best * 1e9 * bus_factor(figure.key.name, figure.key.workers) for figure in figures]
        return size * bus_factor(name, workers) / max(rates) if rates else None
