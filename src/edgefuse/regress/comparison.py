"""Compares two records and gives the verdict, for `edgefuse regress compare` and `investigate`."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from edgefuse.regress import effects, suspects
from edgefuse.regress.effects import Effect, Ratio, ratio_of
from edgefuse.regress.record import COLD, MIN_ROUNDS, TOTAL, Record
from edgefuse.regress.suspects import Suspect

REGRESSION = "regression"
IMPROVEMENT = "improvement"
NO_CHANGE = "no change"
NOT_COMPARABLE = "not comparable"
THRESHOLD = 0.10
# Beyond these, normalising by the control cannot make up for a change in the machine.
_MAX_BUSY_DIFFERENCE = 0.15  # a share of the cores
_MAX_CONTROL_CHANGE = 0.25  # a share of the control's time


@dataclass
class Comparison:
    verdict: str
    reason: str | None = None  # method, cache state, machine or too noisy
    detail: str | None = None
    effects: list[Effect] = field(default_factory=list)
    worst: Effect | None = None  # of the phase that holds the change
    total: Ratio | None = None  # where it is worst, or else over all cases
    shape: str | None = None
    workloads: list[str] = field(default_factory=list)
    counts: dict[str, tuple[int, int]] = field(default_factory=dict)  # before and after, where they differ
    left_out: list[str] = field(default_factory=list)  # cases that only one record has
    steady: Ratio | None = None
    control: Ratio | None = None
    suspects: list[Suspect] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        worst = self.worst
        ratios = {"change": self.total, "phase_change": worst and worst.change}
        ratios |= {"steady_step": self.steady, "control": self.control}
        return {
            **{name: getattr(self, name) for name in ("verdict", "reason", "detail", "shape", "workloads")},
            "left_out": self.left_out,
            "phase": worst and worst.phase,
            "worst": worst and {"workload": worst.workload, "size": worst.size},
            **{name: asdict(ratio) if ratio else None for name, ratio in ratios.items()},
            "counts": {name: {"before": pair[0], "after": pair[1]} for name, pair in self.counts.items()},
            "suspects": [asdict(each) | {"fix": each.fix} for each in self.suspects],
            "phases": [
                {"workload": each.workload, "size": each.size, "phase": each.phase}
                | {"seconds_before": each.before}
                | asdict(each.change)
                | {"changed": each.is_real}
                for each in self.effects
            ],
        }


def _differences(before: dict[str, Any], after: dict[str, Any]) -> str:
    names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return "; ".join(f"{name}: {before.get(name)} -> {after.get(name)}" for name in names)


def _why_not_comparable(
    before: Record, after: Record, cases: list[tuple[str, int]]
) -> tuple[str, str] | None:
    if differing := _differences(before.method, after.method):
        return "method", f"they were measured in different ways ({differing})"
    if not cases:
        return "method", "they have no workload and size in common"
    if (before.cache == COLD) != (after.cache == COLD):
        return "cache state", f"the caches were {before.cache} before, and {after.cache} after"
    if differing := _differences(before.hardware | {"memory_gb": 0}, after.hardware | {"memory_gb": 0}):
        return "machine", f"they are from different machines ({differing})"
    busy = [statistics.median(each.busy for each in record.samples) for record in (before, after)]
    if abs(busy[1] - busy[0]) > _MAX_BUSY_DIFFERENCE:
        return "machine", f"other work had {busy[0]:.0%} of the cores before, and {busy[1]:.0%} after"
    if min(len(record.of(*case)) for record in (before, after) for case in cases) < MIN_ROUNDS:
        return "too noisy", f"it takes at least {MIN_ROUNDS} rounds to tell a change from noise"
    return None


def _by_round(record: Record, cases: list[tuple[str, int]], value: Any) -> np.ndarray:
    """The mean logarithm in each round. Rounds are independent, and the samples of one are not."""
    rounds: dict[int, list[float]] = {}
    for each in (sample for case in cases for sample in record.of(*case)):
        rounds.setdefault(each.round, []).append(max(value(each), 1e-9))
    return np.array([np.log(values).mean() for values in rounds.values()])


def compare(before: Record, after: Record, threshold: float = THRESHOLD) -> Comparison:
    timed_in_both = before.timed_passes & after.timed_passes
    before = before.timing_only(timed_in_both)
    after = after.timing_only(timed_in_both)
    cases = sorted(set(before.cases) & set(after.cases))
    if reason := _why_not_comparable(before, after, cases):
        return Comparison(NOT_COMPARABLE, *reason)

    def overall(value: Any, where: list[tuple[str, int]] = cases) -> Ratio:
        return ratio_of(_by_round(before, where, value), _by_round(after, where, value))

    result = Comparison(NO_CHANGE, effects=effects.between(before, after, cases, threshold))
    result.left_out = [f"{name} at size {size}" for name, size in sorted({*before.cases} ^ {*after.cases})]
    raw = result.total = overall(lambda each: each.seconds(TOTAL))
    if before.control == after.control:
        result.control = overall(lambda each: each.control)
        normalised = overall(lambda each: each.seconds(TOTAL) / each.control)
        result.total = min(
            raw, normalised, key=lambda each: abs(np.log(each.high * each.low)) + np.log(each.high / each.low)
        )
    machine = f"the control took {result.control}, so the machine itself changed speed"
    if result.control and result.control.exceeds(_MAX_CONTROL_CHANGE) and result.control.p < 0.05:
        return replace(result, verdict=NOT_COMPARABLE, reason="machine", detail=machine)
    for sign, verdict in ((1, REGRESSION), (-1, IMPROVEMENT)):
        if changed_cases := [case for case in cases if sign * _net_seconds(result.effects, case) > 0]:
            result.verdict = verdict
            _explain(result, before, after, changed_cases, sign, threshold)
            assert result.worst
            where = [result.worst.case]
            if all(each.steady for record in (before, after) for each in record.of(*where[0])):
                result.steady = overall(lambda each: each.steady, where)
            return result
    if max(result.total.high, 1 / result.total.low) > 1 + 3 * threshold:
        control = f" and the control by {result.control}" if result.control else ""
        noise = f"the total changed by {result.total}{control}, but no phase surely did; take more rounds"
        result = replace(result, verdict=NOT_COMPARABLE, reason="too noisy", detail=noise)
    return replace(result, counts=_counts(before, after, cases))


def _net_seconds(all_effects: list[Effect], case: tuple[str, int]) -> float:
    """The seconds that a case gained. Work that only moved between phases is no change."""
    real = [each for each in all_effects if each.is_real and each.case == case]
    parts = [each.added for each in real if each.phase == TOTAL] or [each.added for each in real]
    return sum(parts) if abs(sum(parts)) > sum(map(abs, parts)) / 3 else 0.0


def _explain(
    result: Comparison,
    before: Record,
    after: Record,
    changed_cases: list[tuple[str, int]],
    sign: int,
    threshold: float,
) -> None:
    there = [each for each in result.effects if each.case in changed_cases]
    parts = [each for each in there if each.phase != TOTAL]
    parts = [each for each in parts if each.is_real and sign * each.added > 0] or parts or there
    shares = defaultdict[str, float](float)
    for each in parts:
        shares[each.phase] += sign * each.added / each.whole
    phase = max(shares, key=shares.__getitem__)
    worst = result.worst = max((e for e in parts if e.phase == phase), key=lambda each: sign * each.added)
    same = [each for each in result.effects if each.workload == worst.workload]
    result.total = next(each.change for each in same if (each.size, each.phase) == (worst.size, TOTAL))
    result.shape = effects.shape([each for each in same if each.phase == phase], threshold)
    result.workloads = sorted({workload for workload, _ in changed_cases})
    result.counts = _counts(before, after, [worst.case])
    result.suspects = suspects.ranked(before, after, phase)


def _counts(before: Record, after: Record, cases: list[tuple[str, int]]) -> dict[str, tuple[int, int]]:
    old = before.typical_counts(cases)
    new = after.typical_counts(cases)
    return {name: (old[name], new[name]) for name in {**old, **new} if old[name] != new[name]}
