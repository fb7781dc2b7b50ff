"""Which modules to rematerialise, found by replaying the lifetimes of a step's tensors."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from edgefuse.core.units import as_bytes
from edgefuse.profiler.advice.item import Advice, Evidence
from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.places import Place


@dataclass(frozen=True)
class _Option:
    place: Place
    change: np.ndarray  # in the bytes held at each op
    seconds: float


def held(lifetimes: Lifetimes) -> np.ndarray:
    """The bytes of the process at each op."""
    steps = np.zeros(len(lifetimes.moments) + 1)
    for life in lifetimes.lives:
        steps[life.born] += life.nbytes
        steps[len(lifetimes.moments) if life.freed is None else life.freed] -= life.nbytes
    return lifetimes.resident + np.cumsum(steps)[:-1]


def _calls(lifetimes: Lifetimes) -> dict[Place, list[range]]:
    """The runs of forward ops that each inner module holds."""
    inside = defaultdict(list)
    for at, moment in enumerate(lifetimes.moments):
        for place in moment.place.lineage() if moment.origin is None else ():
            if place.path and place.kind not in ("ModuleList", "ModuleDict"):
                inside[place].append(at)
    calls = {}
    for place, ops in inside.items():
        runs = (
            [at for _, at in run]
            for _, run in itertools.groupby(enumerate(ops), lambda pair: pair[1] - pair[0])
        )
        calls[place] = [range(run[0], run[-1] + 1) for run in runs]
    return calls


def _option(lifetimes: Lifetimes, place: Place, calls: list[range], origins: np.ndarray) -> _Option:
    moments, end = lifetimes.moments, len(lifetimes.moments)
    change, seconds = np.zeros(end), 0.0
    for call in calls:
        backward = np.flatnonzero((origins >= call.start) & (origins < call.stop))
        if not len(backward):
            continue
        again, own, kept = int(backward[0]), np.zeros(len(call)), 0
        seconds += sum(moments[at].seconds for at in call)
        for life in lifetimes.lives:
            freed = end if life.freed is None else life.freed
            if life.born in call:
                own[life.born - call.start : freed - call.start] += life.nbytes
                leaves = any(at >= call.stop and moments[at].origin is None for at in life.readers)
                if again < freed <= backward[-1] + 1 and not leaves:  # it was saved for this backward alone
                    change[call.stop : again] -= life.nbytes
                    kept += life.nbytes
            elif life.born < call.start and freed <= again and any(at in call for at in life.readers):
                change[freed : backward[-1] + 1] += life.nbytes  # an input, which must now be kept
        change[again] += own.max() - kept
    return _Option(place, change, seconds)


def _choose(before: np.ndarray, options: list[_Option], budget: float) -> list[_Option]:
    """Greedily, by how much of the excess each removes for its time."""

    def excess(chosen: list[_Option]) -> float:
        over = np.maximum(sum((option.change for option in chosen), before) - budget, 0)
        return float(np.square(over).sum())

    def peak(chosen: list[_Option]) -> float:
        return max(float(sum((option.change for option in chosen), before).max()), budget)

    def joined(option: _Option) -> list[_Option]:
        return [other for other in chosen if option.place not in other.place.lineage()] + [option]

    chosen: list[_Option] = []
    while left := excess(chosen):
        taken = {option.place for option in chosen}
        gains = [
            (left - excess(joined(o))) / (o.seconds + 1e-9) if not taken & set(o.place.lineage()) else 0
            for o in options
        ]
        if max(gains, default=0) <= 0:
            break
        chosen = joined(options[int(np.argmax(gains))])
    for option in sorted(chosen, key=lambda option: -option.seconds):
        if peak(rest := [other for other in chosen if other is not option]) <= peak(chosen):
            chosen = rest
    return chosen


def advise(evidence: Evidence) -> list[Advice]:
    lifetimes, budget, seconds = evidence.step.lifetimes, evidence.memory_budget, evidence.step.seconds
    if lifetimes is None or budget is None or (before := held(lifetimes)).max() <= budget:
        return []
    origins = np.array([-1 if moment.origin is None else moment.origin for moment in lifetimes.moments])
    options = [_option(lifetimes, place, calls, origins) for place, calls in _calls(lifetimes).items()]
    chosen = _choose(before, [option for option in options if option.change.min() < 0], budget)
    after = sum((option.change for option in chosen), before).max()
    if before.max() - after < 0.02 * (before.max() - lifetimes.resident) and after > budget:
        return []
    chosen.sort(key=lambda option: int(np.flatnonzero(option.change < 0)[0]))
    paths = defaultdict(list)
    for option in chosen:
        paths[option.place.lineage()[-1].name].append(f'"{option.place.path}"')
    calls = " and ".join(
        f"`edgefuse.rematerialise(model, {', '.join(names)})` on the {root}" for root, names in paths.items()
    )
    outcome = "" if after <= budget else ", the least that we found, which is still too much"
    finding = f"A step peaks at {as_bytes(before.max())}, over the budget of {as_bytes(budget)}"
    change, extra = (
        f"Call {calls}, for a peak of {as_bytes(after)}{outcome}",
        sum(option.seconds for option in chosen),
    )
    names = tuple(option.place.name for option in chosen)
    return [
        Advice(
            "rematerialise",
            finding,
            change,
            -extra,
            seconds / (seconds + extra),
            float(before.max() - after),
            names,
        )
    ]
