"""The leader's decision, as a function of the last decree and the members' notes.

A fault is first retried in place. It is permanent if it spoils that call again, or three within a hundred.
"""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import Any

from edgefuse.distributed.health import donors
from edgefuse.distributed.health.decree import Decree, first_hops, numbers_in, place_of

_STRIKES, _CALLS = 3, 100
_LEAST_SHARE, _MOST_DOUBLINGS = 0.05, 8
_OF_COUNTERS = {"damaged": "corrupt link", "failed": "cut link"}


def probation_seconds(timeout: float, offences: int) -> float:
    return 2 * timeout * 2 ** min(offences - 1, _MOST_DOUBLINGS)


class _Council:
    def __init__(self, old: Decree, notes: Mapping[int, dict[str, Any]], timeout: float) -> None:
        self.old, self.notes, self._timeout = old, notes, timeout
        self.new = new = copy.deepcopy(old)
        new.epoch, new.events, new.behind = old.epoch + 1, [], {}
        new.call = max(note["council"]["call"] for note in notes.values())
        if new.call != old.call:
            new.retried, new.nan = [], {}
        self.stale = set[int]()  # members whose weights cannot be trusted

    def log(self, fault: str, place: str, verdict: str, action: str, evidence: dict[str, Any]) -> None:
        event = {"fault": fault, "place": place, "verdict": verdict, "action": action, "evidence": evidence}
        self.new.retried = [
            each for each in self.new.retried if each["place"] not in (place, "") or verdict == "recovered"
        ]
        (self.new.retried if verdict == "transient" else self.new.events).append(event)

    def sentence(self, fault: str, place: str, action: str, evidence: dict[str, Any]) -> None:
        count = self.new.offences[place] = self.new.offences.get(place, 0) + 1
        self.new.sentences[place] = {
            "fault": fault,
            "until": time.time() + probation_seconds(self._timeout, count),
        }
        self.log(fault, place, "permanent", action, evidence)

    def recurs(self, fault: str, place: str, evidence: dict[str, Any]) -> bool:
        key, call = f"{fault} {place}", self.new.call
        earlier = [each for each in self.new.strikes.get(key, []) if each > call - _CALLS]
        self.new.strikes[key] = [*earlier, call][-_STRIKES:]
        evidence["strikes"] = len(earlier) + 1
        if call in earlier or len(earlier) + 1 >= _STRIKES:
            del self.new.strikes[key]
            return True
        self.log(fault, place, "transient", "retried", evidence)
        return False

    def quarantine(self, fault: str, number: int, evidence: dict[str, Any]) -> None:
        if number in self.new.members:
            self.new.members.remove(number)
            self.new.shares.pop(str(number), None)
            self.new.behind.pop(str(number), None)
            self.sentence(fault, str(number), "quarantined", evidence)

    def split(self, cut_off: Sequence[int], silent: Sequence[int]) -> None:
        """If as many are cut off as have come, they may be a quorum too, and go on beyond the cut."""
        if len(silent) >= len(self.notes):
            halves = {"this half": sorted(self.notes), "other half": sorted(silent)}
            self.log("split", "", "suspected", "this half goes on", halves)
        if cut_off and (len(cut_off), -min(cut_off)) > (len(self.notes), -min(self.notes)):
            self.new.half = f"half-{min(self.notes)}"

    def links(self) -> None:
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for number, note in self.notes.items():
            for key, count in note["counters"].items():
                kind, peer = key.split()
                place = place_of((number, int(peer)))
                if count > self.old.seen.get(str(number), {}).get(key, 0) and int(peer) in self.notes:
                    facts = {f"{kind} so far": count, "messages": note["council"]["received"].get(peer, 0)}
                    found[_OF_COUNTERS[kind], place] = facts
            for peer in self.notes.keys() - {number, *note["up"]}:
                found["cut link", place_of((number, peer))] = {"down": True}
        for (fault, place), evidence in sorted(found.items()):
            is_open = place not in self.new.sentences and set(numbers_in(place)) <= set(self.new.members)
            if is_open and (evidence.get("down") or self.recurs(fault, place, evidence)):
                self.sentence(fault, place, "relayed", evidence)

    def reason(self, fault: str, place: str, evidence: dict[str, Any]) -> None:
        new, numbers = self.new, numbers_in(place)
        if fault == "passed":
            if place in new.sentences and new.offences[place] == self.old.offences.get(place):
                self._readmit(place, evidence)
        elif fault == "NaN":
            self._nan(evidence["origins"])
        elif not set(numbers) <= set(new.members):
            return
        elif fault == "missed results":
            self.quarantine(fault, numbers[0], evidence)
        elif fault == "slow worker":
            new.shares[place] = round(max(new.shares.get(place, 1.0) / evidence["slowdown"], _LEAST_SHARE), 3)
            self.sentence(fault, place, "rows moved", evidence | {"share": new.shares[place]})
        elif len(numbers) == 2:
            if place not in new.sentences:
                self.sentence(fault, place, "relayed", evidence)
        else:
            self.stale.update(numbers if fault == "wrong weights" else ())
            if self.recurs(fault, place, evidence):
                self.quarantine(fault, numbers[0], evidence)

    def _readmit(self, place: str, evidence: dict[str, Any]) -> None:
        new, evidence = self.new, dict(evidence)
        fault, _ = new.sentences.pop(place)["fault"], new.shares.pop(place, None)
        if "call" in evidence:  # its links get a new trial with it
            new.members.append(int(place))
            new.behind[place], new.seen[place] = evidence["call"], evidence.pop("counters")
            new.sentences = {
                key: each for key, each in new.sentences.items() if int(place) not in numbers_in(key)
            }
            if all("-" in key or int(key) in new.members for key in new.sentences):  # the job is whole again
                new.half = ""
        self.log(fault, place, "recovered", "readmitted", evidence)

    def _nan(self, origins: list[int] | None) -> None:
        """Redo it, then redo it with the rows on other workers. A NaN that stays with one worker is that worker's."""
        new, before = self.new, self.new.nan.get("origins")
        if not new.nan:
            new.nan = {"origins": None}
            self.log("NaN", "", "transient", "retried", {})
        elif before is None and origins and len(origins) == 1 < len(new.members):
            new.nan, new.members = {"origins": origins}, new.members[1:] + new.members[:1]
        elif before is not None and origins == before:
            new.nan = {}
            self.quarantine(
                "wrong results", before[0], {"check": "a NaN began on it, whichever rows it held"}
            )
        else:
            new.nan = {"is_models": True}
            self.log(
                "NaN",
                "",
                "model",
                "none",
                {"check": "it came again" + " on other workers" * (len(new.members) > 1)},
            )

    def connect(self) -> None:
        """A slow link is better than none. Workers that no good link leads to must go."""
        new = self.new

        def parts() -> list[list[int]]:
            return sorted(
                (sorted(first_hops(each, new.members, new.avoided)) for each in new.members),
                key=lambda p: (-len(p), p),
            )

        for place, sentence in list(new.sentences.items()):
            if sentence["fault"] == "slow link" and new.members and len(parts()[0]) < len(new.members):
                del new.sentences[place]
                for event in (each for each in new.events if each["place"] == place):
                    event["action"] = "none"
        for number in sorted(set(new.members) - set(parts()[0] if new.members else ())):
            for event in (each for each in new.events if number in numbers_in(each["place"])):
                event["action"] = "none"
            self.quarantine("unreachable worker", number, {})


def decide(
    old: Decree,
    notes: Mapping[int, dict[str, Any]],
    absent: Mapping[int, tuple[str, str]],
    fewest: int,
    timeout: float,
    cut_off: Sequence[int] = (),
) -> Decree:
    """`notes` are those of the members who came. `absent` gives the fault of each other one, and how it showed.

    `cut_off` are the absent ones that may still be training.
    """
    council = _Council(old, notes, timeout)
    new = council.new
    for number, (fault, how) in absent.items():
        council.quarantine(fault, number, {"seen as": how})
    if len(notes) >= fewest:
        council.split(cut_off, [number for number in cut_off if absent[number][0] != "dead worker"])
    council.links()
    reasons: Sequence[list[Any]] = [each for note in notes.values() for each in note["council"]["reasons"]]
    for (fault, place), evidence in {(fault, place): evidence for fault, place, evidence in reasons}.items():
        council.reason(fault, place, evidence)
    council.connect()
    new.seen |= {str(number): note["counters"] for number, note in notes.items()}
    donors.choose(new, notes, council.stale, fewest)
    return new
