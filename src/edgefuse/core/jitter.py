"""Varies the pauses of the threads that sample a program, since a fixed period could fall into step with it."""

import itertools
from collections.abc import Iterator

_GOLDEN_RATIO = 0.6180339887


def uneven_factors() -> Iterator[float]:
    """They spread evenly from 0.5 to 1.5, and draw nothing from the program's random numbers."""
    return (0.5 + count * _GOLDEN_RATIO % 1 for count in itertools.count(1))
