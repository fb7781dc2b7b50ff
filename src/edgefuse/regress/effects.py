"""How much each phase changed from one record to another, and how sure that is.

Times are compared as logarithms, by Welch's test on trimmed means (Yuen's), so that one stall decides nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

from edgefuse.regress.record import TOTAL, Record, Sample

_MAX_FALSE_DISCOVERY_RATE = 0.025
_FLOOR_SHARE = 0.002  # of the total. It is added to each phase, so that an absent one has a logarithm
_MIN_EFFECT_SHARE = 0.015  # of the total


@dataclass(frozen=True)
class Ratio:
    """After over before, with its 95% interval."""

    ratio: float
    low: float
    high: float
    p: float

    def exceeds(self, threshold: float) -> bool:
        return abs(math.log(self.ratio)) >= math.log1p(threshold)

    def __str__(self) -> str:
        return f"{self.ratio - 1:+.0%} (95% interval {self.low - 1:+.0%} to {self.high - 1:+.0%})"


def _trimmed(values: np.ndarray, trim: float) -> tuple[float, float, int]:
    """The trimmed mean, its variance as the winsorised values give it, and its degrees of freedom."""
    cut = int(trim * len(values))
    kept = np.sort(values)[cut : len(values) - cut]
    winsorised = values.clip(kept[0], kept[-1])
    freedom = len(kept) - 1
    squares = float(np.square(winsorised - winsorised.mean()).sum())
    return float(kept.mean()), squares / (freedom * len(kept)) if freedom else math.nan, freedom


def ratio_of(before: np.ndarray, after: np.ndarray) -> Ratio:
    """From the logarithms of both. It is SciPy's `ttest_ind` with `trim`, which takes milliseconds a call."""
    trim = 0.2 if min(len(before), len(after)) >= 6 else 0.0
    old_mean, old_variance, old_freedom = _trimmed(before, trim)
    new_mean, new_variance, new_freedom = _trimmed(after, trim)
    shift = new_mean - old_mean
    variance = old_variance + new_variance
    ratio = math.exp(shift)
    if not variance > 0:  # a single value, or values that are all the same
        return Ratio(ratio, ratio, ratio, float(abs(shift) < 1e-9))
    freedom = variance**2 / (old_variance**2 / old_freedom + new_variance**2 / new_freedom)
    margin = special.stdtrit(freedom, 0.975) * math.sqrt(variance)
    p = 2 * float(special.stdtr(freedom, -abs(shift) / math.sqrt(variance)))
    return Ratio(ratio, math.exp(max(shift - margin, -50)), math.exp(min(shift + margin, 50)), p)


def seconds(samples: list[Sample], phase: str) -> np.ndarray:
    return np.array([each.seconds(phase) for each in samples])


@dataclass(frozen=True)
class Effect:
    workload: str
    size: int
    phase: str
    before: float  # median seconds
    whole: float  # the median total before
    change: Ratio
    is_real: bool = False

    @property
    def case(self) -> tuple[str, int]:
        return self.workload, self.size

    @property
    def added(self) -> float:
        return (self.before + _FLOOR_SHARE * self.whole * (self.phase != TOTAL)) * (self.change.ratio - 1)


def _effects_of_case(old: Record, new: Record, case: tuple[str, int]) -> list[Effect]:
    sides = [old.of(*case), new.of(*case)]
    whole = max(float(np.median(seconds(sides[0], TOTAL))), 1e-9)
    phases = list(dict.fromkeys(phase for side in sides for each in side for phase in each.wall))
    typical = {phase: float(np.median(seconds(sides[0], phase))) for phase in (*phases, TOTAL)}
    logs = {
        phase: [np.log(seconds(side, phase) + _FLOOR_SHARE * whole) for side in sides] for phase in typical
    }
    controls = [np.log([each.control for each in side]) * (old.control == new.control) for side in sides]
    effects = []
    for phase, (before, after) in logs.items():
        # A change must show both in the raw times and against the control, so the weaker of the two counts.
        raw = ratio_of(before, after)
        normalised = ratio_of(before - controls[0], after - controls[1])
        agree = (raw.ratio - 1) * (normalised.ratio - 1) > 0
        weaker = min(raw, normalised, key=lambda each: abs(math.log(each.ratio)))
        change = replace(weaker, p=max(raw.p, normalised.p) if agree else 1.0)
        # The other phases of the same run felt the same machine, and make a far closer control for one phase.
        peers = [
            other for other in phases if other != phase and typical[other] > 2 * _MIN_EFFECT_SHARE * whole
        ]
        if phase != TOTAL and len(peers) >= 3:
            speeds = [
                np.median([logs[n][at] - np.median(logs[n][0]) for n in peers], axis=0) for at in (0, 1)
            ]
            close = ratio_of(before - speeds[0], after - speeds[1])
            is_supported = (
                agree and math.log(weaker.ratio) * math.log(close.ratio) > math.log(close.ratio) ** 2 / 2
            )
            explains_most = abs(math.log(close.ratio)) > abs(math.log(weaker.ratio)) / 2
            if is_supported and explains_most and 2 * close.p < change.p:
                change = replace(close, p=2 * close.p)  # doubled for the second try
        effects.append(Effect(*case, phase, typical[phase], whole, change))
    return effects


def between(before: Record, after: Record, cases: list[tuple[str, int]], threshold: float) -> list[Effect]:
    """An effect is real if it is large, matters to the total, and survives Benjamini and Hochberg's correction."""
    effects = [effect for case in cases for effect in _effects_of_case(before, after, case)]
    corrected = stats.false_discovery_control([effect.change.p for effect in effects])

    def is_real(effect: Effect, p: float) -> bool:
        is_large = effect.change.exceeds(threshold) and abs(effect.added) >= _MIN_EFFECT_SHARE * effect.whole
        return bool(p < _MAX_FALSE_DISCOVERY_RATE) and is_large

    return [replace(each, is_real=is_real(each, p)) for each, p in zip(effects, corrected, strict=True)]


def shape(by_size: list[Effect], threshold: float) -> str | None:
    """Whether one phase's ratio is the same at the smallest size and the largest."""
    small = by_size[0]
    large = by_size[-1]
    if small is large:
        return None
    # The variances add, as in Welch's test for a difference of differences.
    gap = math.log(large.change.ratio / small.change.ratio)
    margin = math.hypot(*(math.log(each.change.high / each.change.low) / 2 for each in (small, large)))
    if abs(gap) < math.log1p(threshold) or (abs(gap) < margin and small.is_real == large.is_real):
        return "uniform"
    is_growing = abs(math.log(large.change.ratio)) > abs(math.log(small.change.ratio))
    return "grows with size" if is_growing else "shrinks with size"
