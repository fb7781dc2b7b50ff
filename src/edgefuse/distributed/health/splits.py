"""Reads from a job's events whether it split in two, for `edgefuse health report`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.core.units import printable
from edgefuse.distributed.faults import Action, Fault
from edgefuse.distributed.health.events import Event


@dataclass(frozen=True)
class Split:
    step: int
    halves: list[list[int]]  # the ranks at launch
    is_confirmed: bool  # both halves wrote to this log

    def __str__(self) -> str:
        one, other = self.halves
        if self.is_confirmed:
            text = (
                f"The job split in two at step {self.step}: ranks {one} and ranks {other} each went on alone."
            )
        else:
            text = (
                f"The job may have split in two at step {self.step}: ranks {one} went on, and ranks {other} fell "
                "silent. If they went on too, the log on their machines says so."
            )
        return printable(text)


def splits_in(events: Sequence[Event]) -> list[Split]:
    """A split is certain where two groups with no worker in common each set the other aside, and went on."""
    resumed = {tuple(each["members"]) for each in events if each["kind"] == "resumed" and "members" in each}
    regroupings = {
        (tuple(each["members"]), _epoch(each)): each["step"]
        for each in events
        if each.get("action") == Action.QUARANTINED and tuple(each.get("members", ())) in resumed
    }
    found = [
        Split(regroupings[one, epoch], [list(one), list(other)], is_confirmed=True)
        for (one, epoch), (other, other_epoch) in itertools.combinations(sorted(regroupings), 2)
        if epoch == other_epoch and set(one).isdisjoint(other)
    ]
    confirmed = [half for split in found for half in split.halves]
    for each in events:
        if each.get("fault") == Fault.SPLIT and each["evidence"]["this half"] not in confirmed:
            halves = [each["evidence"]["this half"], each["evidence"]["other half"]]
            found.append(Split(each["step"], halves, is_confirmed=False))
    return found


def _epoch(event: Event) -> str:
    """The stored id of an event of a view change begins with the view's epoch."""
    return event["id"].partition(".")[0]
