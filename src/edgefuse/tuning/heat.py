"""One heat of a race: a challenger takes turns with the best schedule, until the verdict is clear."""

from typing import Any

# For each turn, whether the challenger runs. No pattern of alternating callers favours one side.
_IS_CHALLENGERS_TURN = (False, True, True, False, False, True)
# After this many turns, a heat goes on only while its `ratio` is in this range.
_UNDECIDED_RATIOS = {2: (0.0, 1.5), 4: (0.8, 1.0)}
FAIR_TURNS = 4  # after which each side has run twice
# A compile empties the caches and puts the threads to sleep, which can make a shorter run take three times as long.
_MIN_SECONDS_TO_COUNT_COLD = 0.005


class Heat:
    def __init__(self, challenger: Any, latest_seconds: float | None) -> None:
        """`latest_seconds`, if known, is from the best schedule's turn in the heat before, and counts as the first."""
        self.challenger = challenger
        self._seconds = [] if latest_seconds is None else [latest_seconds]
        self._is_cold = True

    @property
    def turns(self) -> int:
        return len(self._seconds)

    @property
    def is_challengers_turn(self) -> bool:
        return _IS_CHALLENGERS_TURN[self.turns]

    def record(self, seconds: float) -> None:
        """The challenger's first run, if it is brief, only warms it up."""
        if self.is_challengers_turn and self._is_cold:
            self._is_cold = False
            if seconds < _MIN_SECONDS_TO_COUNT_COLD:
                return
        self._seconds.append(max(seconds, 1e-9))

    def times_of(self, challenger: bool) -> list[float]:
        turns = zip(self._seconds, _IS_CHALLENGERS_TURN, strict=False)
        return [seconds for seconds, side in turns if side == challenger]

    @property
    def ratio(self) -> float:
        """The challenger's time over the best schedule's."""
        return min(self.times_of(True)) / min(self.times_of(False))

    @property
    def is_decided(self) -> bool:
        if self.turns in _UNDECIDED_RATIOS:
            low, high = _UNDECIDED_RATIOS[self.turns]
            return not low < self.ratio < high
        return self.turns == len(_IS_CHALLENGERS_TURN)
