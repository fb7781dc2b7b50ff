"""Decides which differences between two runs are more than rounding, and where the first arises."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from edgefuse.check.records import Kind, Observation, Run

# Relative to the norm of stock's tensor, a smaller difference is always taken for rounding.
_TOLERANCE = 1e-4
_TOLERANCE_IN_LOW_PRECISION = 3e-2
_NOISE_MARGIN = 4  # how many times as far from stock as the nudged run a tensor may be
# Rounding can put a unit across the kink of a ReLU or a maximum, which moves that step's gradients by up to this.
_MAX_KINK_ERROR = 0.05
_TRACED_SHARE = 0.1  # of the difference to be explained, that a traced tensor must show
_MAX_TYPICAL_NOISE_IN_TOLERANCES = 30


def _tolerance(stock: Run) -> float:
    return _TOLERANCE_IN_LOW_PRECISION if stock.has_low_precision else _TOLERANCE


def _by_name(run: Run) -> dict[tuple[str, str], list[Observation]]:
    groups = defaultdict(list)
    for each in run.observations:
        groups[each.kind, each.name].append(each)
    return groups


def differences(stock: Run, patched: Run, nudged: Run | None = None) -> list[Observation]:
    """The patched run's, in order. Without the nudged run, which can only excuse some, they are suspects."""
    noise = _by_name(nudged) if nudged else {}
    found = []
    for key, group in _by_name(patched).items():
        limit = max([_tolerance(stock), *(_NOISE_MARGIN * (each.error or 0) for each in noise.get(key, ()))])
        beyond = [each for each in group if (each.error or 0) > limit]
        is_sporadic = len({each.step for each in beyond}) == 1 and len({each.step for each in group}) > 2
        if key[0] == Kind.GRADIENT and is_sporadic:
            beyond = [each for each in beyond if (each.error or 0) > _MAX_KINK_ERROR]
        found += beyond
    identities = set(map(id, found))
    return [each for each in patched.observations if id(each) in identities]


def does_not_repeat(stock: Run, nudged: Run) -> bool:
    """Whether stock differs from itself by more than the nudge explains, as when it draws from an unseeded source."""
    if nudged.failure or (nudged.steps, nudged.calls) != (stock.steps, stock.calls):
        return True
    limit = _MAX_TYPICAL_NOISE_IN_TOLERANCES * _tolerance(stock)
    results = [
        each.error or 0 for each in nudged.observations if each.kind not in (Kind.GRADIENT, Kind.UPDATE)
    ]
    gradients = [each.error or 0 for each in nudged.observations if each.kind == Kind.GRADIENT and each.error]
    return statistics.median(results or [0]) > limit or statistics.median(gradients or [0]) > 10 * limit


@dataclass(frozen=True)
class Origin:
    """The first layer or line that differs."""

    observation: Observation
    is_in_backward: bool = False


def origin(stock: Run, traced: Run, found: list[Observation]) -> Origin | None:
    """From a run that followed the step of the first difference. `found` are that step's differences."""
    size = min(max(each.error or 0 for each in found), 1)
    values = [each for each in traced.observations if each.kind == Kind.VALUE]
    limit = min(_TRACED_SHARE * size, _tolerance(stock))
    if first := next((each for each in values if (each.error or 0) > limit), None):
        return Origin(first)
    if found[0].kind != Kind.GRADIENT:
        return None
    gradients = (each for each in traced.observations if each.kind == Kind.VALUE_GRADIENT)
    errors = {(each.name, each.occurrence): each.error or 0 for each in gradients}
    flowing = [each for each in values if (each.name, each.occurrence) in errors]
    # Backward runs from the end. It goes wrong in what reads the last value with a wrong gradient, or in a later layer
    # that gets the right gradient and gives its own parameters wrong ones.
    limit = _TRACED_SHARE * size
    places = [at + 1 for at, each in enumerate(flowing) if errors[each.name, each.occurrence] > limit]
    places += [_innermost_owner(flowing, each.name) for each in found if (each.error or 0) > limit]
    last = max(places, default=-1)
    return Origin(flowing[last], is_in_backward=True) if 0 <= last < len(flowing) else None


def _innermost_owner(values: list[Observation], parameter: str) -> int:
    """The position of that layer's output, or -1. A layer ends before any that holds it."""
    owners = (at for at, each in enumerate(values) if each.layer and parameter.startswith(f"{each.layer}."))
    return next(owners, -1)
