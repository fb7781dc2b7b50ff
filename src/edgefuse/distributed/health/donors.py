"""The last part of the leader's decision after a fault: whose state the workers go on from."""

from collections.abc import Mapping
from typing import Any

from edgefuse.core.units import count_of
from edgefuse.distributed.health.decree import Decree


def choose(new: Decree, notes: Mapping[int, dict[str, Any]], stale: set[int], fewest: int) -> None:
    """Fills in the donor and who is behind it, or why training stops. The `stale` have untrusted weights."""
    calls = {number: note["council"]["call"] for number, note in notes.items() if number not in stale}
    current = [
        number
        for number, call in calls.items()
        if call == new.call and not notes[number]["council"]["is_stale"]
    ]
    new.donor = min(current or notes, key=lambda number: (number not in new.members, number))
    new.behind |= {
        str(n): notes[n]["council"]["call"] for n in new.members if n in notes and n not in current
    }
    if len(new.members) < fewest:
        new.stop = f"{count_of(len(new.members), 'healthy worker')} left, of the {fewest} that it needs"
    elif new.behind and not (current and new.donor in new.members):
        # Only a worker that must go has finished the last call, so the others make it again.
        new.call = min(note["council"]["call"] for number, note in notes.items() if number in new.members)
        ready = [n for n in new.members if calls.get(n) == new.call and not notes[n]["council"]["is_stale"]]
        new.behind = {place: call for place, call in new.behind.items() if int(place) not in ready}
        new.donor = min(ready or new.members)
        new.stop = (
            ""
            if ready and max(new.behind.values(), default=0) <= new.call
            else "no healthy worker holds the weights"
        )
    new.juniors += [int(place) for place in new.behind if int(place) not in new.juniors]
