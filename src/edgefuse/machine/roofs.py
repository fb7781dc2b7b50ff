"""The least time in which a machine could do some work.

Roofs use each figure's best sample, on all cores. Between two measured sizes they take the faster, so that they
stay above anything real.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterable

from edgefuse.machine.bandwidth import PATTERNS
from edgefuse.machine.collectives import bus_factor
from edgefuse.machine.figures import SCALES, Figure
from edgefuse.machine.gathers import WIDTHS
from edgefuse.machine.stored import MachineProfile

FAMILIES = ("compute", "memory", "gather")


class Curve:
    """A rate by working set, which never rises."""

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

    @property
    def call_seconds(self) -> float:
        return self.profile.named("compute", "call")[0].seconds

    def streaming_seconds(self, read: float, written: float, working_set: float) -> float:
        reads, writes, copies, updates = (self._streams[pattern].at(working_set) for pattern in PATTERNS)
        both = max(copies, updates)
        return max(
            read / max(reads, both / 2),
            written / max(writes, both / 2),
            (read + written) / max(reads, writes, both),
        )

    def row_seconds(self, row_bytes: float, working_set: float) -> float:
        """For one random row: no less than a narrower row takes, nor than its share of a wider one."""
        narrower = [row for row in self._gathers if row <= row_bytes][-1:]
        wider = next((row for row in self._gathers if row >= row_bytes), None)
        share = self._gathers[wider].at(working_set) if wider else self._streams["read"].at(working_set)
        return max([row_bytes / share, *(row / self._gathers[row].at(working_set) for row in narrower)])

    def network_seconds(self, name: str, size: float, workers: int) -> float | None:
        """At the best bus bandwidth that any collective reached; None if none was measured."""
        figures = self.profile.named("collectives")
        figures = [figure for figure in figures if figure.key.workers == workers] or figures
        rates = [figure.best * 1e9 * bus_factor(figure.key.name, figure.key.workers) for figure in figures]
        return size * bus_factor(name, workers) / max(rates) if rates else None
