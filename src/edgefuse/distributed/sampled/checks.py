"""Looks for silent corruption in a sampled step.

A batch's graph is used once, which does not repay the checksums of `health/auditor.py`, and its small layers run no
kernel of ours. So a part is judged by its results, and the worker by a known answer.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from edgefuse.distributed.health import known_answer
from edgefuse.distributed.health.auditor import WrongResult

_KEPT_PARTS = 64
_LEAP_FACTOR = 10  # over the largest of those
_MAX_RATIO_OF_REPEATS = 4  # a closure with a generator of its own does not repeat exactly
_SHARE_OF_TIME = 0.01  # for the known answer


class Magnitudes(NamedTuple):
    """The largest absolute value of each of a part's results."""

    loss: float
    gradients: float
    buffers: float


def _disagree(one: float, other: float) -> bool:
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) != math.isfinite(other)
    return max(one, other) > _MAX_RATIO_OF_REPEATS * min(one, other)


class PartChecks:
    def __init__(self) -> None:
        self._recent = deque[Magnitudes](maxlen=_KEPT_PARTS)
        self._next_known_answer = 0.0

    def check_worker(self) -> None:
        """Once a step, as often as its share of the time allows. Raises WrongResult."""
        if time.monotonic() >= self._next_known_answer:
            self._check_known_answer()

    def check_part(self, found: Magnitudes, repeat: Callable[[], Magnitudes]) -> None:
        """A part whose results leap is computed again. Raises WrongResult."""
        if self._leaps(found):
            for name, first, second in zip(Magnitudes._fields, found, repeat(), strict=True):
                if _disagree(first, second):
                    raise WrongResult({"check": "part computed again", "differs in": name})
            self._check_known_answer()
        self._recent.append(found)

    def _leaps(self, found: Magnitudes) -> bool:
        """A figure that is not finite leaps unless it was so in the last part, as in a model that has diverged."""
        if not self._recent:
            return not all(map(math.isfinite, found))
        for now, before in zip(found, zip(*self._recent, strict=True), strict=True):
            if math.isfinite(now):
                if now > _LEAP_FACTOR * max(filter(math.isfinite, before), default=math.inf):
                    return True
            elif math.isfinite(before[-1]):
                return True
        return False

    def _check_known_answer(self) -> None:
        self._next_known_answer = 0.0  # so that a step which is redone tests again
        outcome = known_answer.run(0)
        if not outcome.is_right:
            raise WrongResult({"check": "known answer"})
        self._next_known_answer = time.monotonic() + outcome.seconds / _SHARE_OF_TIME
