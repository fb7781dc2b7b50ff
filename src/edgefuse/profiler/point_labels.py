"""Places the numbers of a plot's points, so that none covers another number or another point."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LABEL_RADIUS = 6.0  # in typographic points, like all lengths here; it holds two digits
_DIRECTIONS = 16
_RING_WIDTH = 5.0


class Disc(NamedTuple):
    x: float
    y: float
    radius: float

    def touches(self, other: "Disc") -> bool:
        return math.hypot(self.x - other.x, self.y - other.y) < self.radius + other.radius


def _around(point: Disc) -> Iterator[Disc]:
    """Nearest first."""
    for ring in itertools.count():
        distance = point.radius + LABEL_RADIUS + 1 + ring * _RING_WIDTH
        for turn in range(_DIRECTIONS):
            angle = 2 * math.pi * turn / _DIRECTIONS
            yield Disc(
                point.x + distance * math.cos(angle), point.y + distance * math.sin(angle), LABEL_RADIUS
            )


def place(points: Sequence[Disc], width: float, height: float) -> list[Disc]:
    """For each point of a frame of that size, its own centre if that is clear, or else the nearest free place."""
    labels: list[Disc] = []
    for at, point in enumerate(points):
        others = [*points[:at], *points[at + 1 :], *labels]
        centre = point._replace(radius=LABEL_RADIUS)
        if not any(map(centre.touches, others)):
            labels.append(centre)
            continue
        for label in _around(point):
            is_inside = min(label.x, width - label.x, label.y, height - label.y) >= LABEL_RADIUS
            is_frame_full = math.hypot(label.x - point.x, label.y - point.y) > width + height
            if (is_inside or is_frame_full) and not any(map(label.touches, others)):
                labels.append(label)
                break
    return labels
