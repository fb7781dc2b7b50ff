"""What the members' votes on a call may hold against it. All see the same votes, and so object alike."""

import math
from collections.abc import Sequence
from typing import Any

_SAME_WEIGHTS = 1e-4  # other CPUs may round an optimiser's step differently


class WeightsDiffer(RuntimeError):
    """Nobody knows whose are right, so none may be saved."""


def _agree(one: Sequence[float], other: Sequence[float]) -> bool:
    """Each is the norm of the weights, and then sums of them."""
    if not (math.isfinite(one[0]) and math.isfinite(other[0])):
        return math.isfinite(one[0]) == math.isfinite(other[0])
    return all(abs(a - b) <= _SAME_WEIGHTS * min(one[0], other[0]) for a, b in zip(one, other, strict=True))


def objections(
    votes: Sequence[dict[str, Any]], members: Sequence[int], juniors: Sequence[int], accepts_nan: bool
) -> list[list[Any]]:
    """Raises WeightsDiffer if the weights differ and no majority can say whose are right."""
    if not all(_agree(vote["weights"], votes[0]["weights"]) for vote in votes):
        # A script that missed steps may have restored a snapshot which it never saw, so it counts for less.
        says = [0.4 / len(members) if number in juniors else 1 for number in members]
        support = [
            sum(
                say
                for say, other in zip(says, votes, strict=True)
                if _agree(vote["weights"], other["weights"])
            )
            for vote in votes
        ]
        if 2 * max(support) <= sum(says) + 1e-9:
            raise WeightsDiffer(
                "the workers' weights differ, and no majority agrees: either a script changed them on some workers "
                "only, or memory is corrupt. Resume from a checkpoint"
            )
        odd = [number for number, count in zip(members, support, strict=True) if count < max(support)]
        return [
            ["wrong weights", str(number), {"agreeing workers": len(members) - len(odd)}] for number in odd
        ]
    if not all(
        each["plain"][0] == votes[0]["plain"][0] and _agree(each["plain"][1:], votes[0]["plain"][1:])
        for each in votes
    ):
        raise ValueError(
            "the closure uses a mask, index or other tensor from outside that differs between the workers; seed "
            "torch alike on all before making it"
        )
    turns = [vote["nan"] or math.inf for vote in votes]
    if accepts_nan or not any(vote["nan"] for vote in votes):
        return []
    return [
        ["NaN", "", {"origins": [n for n, turn in zip(members, turns, strict=True) if turn == min(turns)]}]
    ]
