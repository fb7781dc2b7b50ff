"""Advice on which modules to rematerialise, found by replaying the lifetimes of a step's tensors."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from edgefuse.core.units import as_bytes
from edgefuse.profiler.advice.evidence import Advice, Evidence
from edgefuse.profiler.recording.lifetimes import Lifetimes
from edgefuse.profiler.recording.scopes import Scope


@dataclass(frozen=True)
class _Option:
    scope: Scope
    change: np.ndarray  # in the bytes in use at each op
    seconds: float


def bytes_in_use(lifetimes: Lifetimes) -> np.ndarray:
    """The memory of the process at each op."""
    steps = np.zeros(len(lifetimes.ops) + 1)
    for lifetime in lifetimes.tensors:
        steps[lifetime.created] += lifetime.nbytes
        steps[len(lifetimes.ops) if lifetime.freed is None else lifetime.freed] -= lifetime.nbytes
    return lifetimes.resident + np.cumsum(steps)[:-1]


def _calls(lifetimes: Lifetimes) -> dict[Scope, list[range]]:
    """For each inner module, the range of forward ops in each of its calls."""
    calls: dict[Scope, list[range]] = defaultdict(list)
    for at, where in enumerate(lifetimes.ops):
        for scope in where.scope.ancestry() if where.origin is None else ():
            if scope.path and scope.kind not in ("ModuleList", "ModuleDict"):
                own = calls[scope]
                start = own.pop().start if own and own[-1].stop == at else at
                own.append(range(start, at + 1))
    return calls


def _option(lifetimes: Lifetimes, scope: Scope, calls: list[range], origins: np.ndarray) -> _Option:
    end = len(lifetimes.ops)
    change = np.zeros(end)
    seconds = 0.0
    for call in calls:
        backward = np.flatnonzero((origins >= call.start) & (origins < call.stop))
        if not len(backward):
            continue
        recomputed_at = int(backward[0])
        own = np.zeros(len(call))
        kept = 0
        seconds += sum(lifetimes.seconds[at] for at in call)
        for lifetime in lifetimes.tensors:
            freed = end if lifetime.freed is None else lifetime.freed
            if lifetime.created in call:
                own[lifetime.created - call.start : freed - call.start] += lifetime.nbytes
                is_output = any(
                    at >= call.stop and lifetimes.ops[at].origin is None for at in lifetime.readers
                )
                # Such a tensor was saved for this backward alone.
                if recomputed_at < freed <= backward[-1] + 1 and not is_output:
                    change[call.stop : recomputed_at] -= lifetime.nbytes
                    kept += lifetime.nbytes
            elif (
                lifetime.created < call.start
                and freed <= recomputed_at
                and any(at in call for at in lifetime.readers)
            ):
                change[freed : backward[-1] + 1] += lifetime.nbytes  # an input, which must now be kept
        change[recomputed_at] += own.max() - kept
    return _Option(scope, change, seconds)


def _choose(before: np.ndarray, options: list[_Option], budget: float) -> list[_Option]:
    """Chooses greedily, by how much of the excess each option removes per second that it adds."""

    def excess(chosen: list[_Option]) -> float:
        over = np.maximum(sum((option.change for option in chosen), before) - budget, 0)
        return float(np.square(over).sum())

    def peak(chosen: list[_Option]) -> float:
        return max(float(sum((option.change for option in chosen), before).max()), budget)

    def with_option(option: _Option) -> list[_Option]:
        return [other for other in chosen if option.scope not in other.scope.ancestry()] + [option]

    chosen: list[_Option] = []
    while left := excess(chosen):
        taken = {option.scope for option in chosen}
        gains = [
            (left - excess(with_option(o))) / (o.seconds + 1e-9) if not taken & set(o.scope.ancestry()) else 0
            for o in options
        ]
        if max(gains, default=0) <= 0:
            break
        chosen = with_option(options[int(np.argmax(gains))])
    for option in sorted(chosen, key=lambda option: -option.seconds):
        if peak(rest := [other for other in chosen if other is not option]) <= peak(chosen):
            chosen = rest
    return chosen


def advise(evidence: Evidence) -> list[Advice]:
    lifetimes = evidence.step.lifetimes
    budget = evidence.memory_budget
    if lifetimes is None or budget is None or (before := bytes_in_use(lifetimes)).max() <= budget:
        return []
    origins = np.array([-1 if record.origin is None else record.origin for record in lifetimes.ops])
    options = [_option(lifetimes, scope, calls, origins) for scope, calls in _calls(lifetimes).items()]
    chosen = _choose(before, [option for option in options if option.change.min() < 0], budget)
    after = sum((option.change for option in chosen), before).max()
    if before.max() - after <= 0.02 * (before.max() - lifetimes.resident) and after > budget:
        return []
    chosen.sort(key=lambda option: int(np.flatnonzero(option.change < 0)[0]))
    paths = defaultdict(list)
    for option in chosen:
        paths[option.scope.ancestry()[-1].name].append(f'"{option.scope.path}"')
    calls = " and ".join(
        f"`edgefuse.rematerialise(model, {', '.join(names)})` on the {root}" for root, names in paths.items()
    )
    outcome = "" if after <= budget else ", the least that we found, which is still too much"
    finding = f"A step peaks at {as_bytes(before.max())}, over the budget of {as_bytes(budget)}"
    change = f"Call {calls}, for a peak of {as_bytes(after)}{outcome}"
    extra = sum(option.seconds for option in chosen)
    names = tuple(option.scope.name for option in chosen)
    return [
        evidence.prediction(
            "rematerialise",
            finding,
            change,
            evidence.outcomes_near(-extra),
            float(before.max() - after),
            names,
        )
    ]
