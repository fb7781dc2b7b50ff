"""How workers agree after a fault, through their notes alone. The lowest one that is heard decides, and all follow."""

import dataclasses
import time
from typing import Any

from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.health import deciding, known_answer
from edgefuse.distributed.health.decree import Decree

_GRACE = 1 / 3  # of the time-out: for a link to come back, before its peer counts as lost
_HUNG = 5  # time-outs, and ten times the longest call, without a sign of progress
_OUTSIDE_SECONDS = 1800.0  # for which the others wait while a worker runs its script between two calls
_ALONE = 5  # time-outs, for which a minority waits to hear from the rest
_LOAD_SECONDS = 0.25


class Stopped(ConnectionError):
    """Training cannot go on here."""


class Council:
    def __init__(self, network: Network, fewest: int) -> None:
        self._network, self._fewest = network, fewest
        self.longest_call = 0.0
        self._progress: dict[int, tuple[object, float]] = {}

    def newest(self, known: Decree) -> Decree | None:
        """A decree that outranks the known one."""
        heard = [
            note["decree"]
            for note in self._network.notes.values()
            if tuple(note.get("rank", ())) > known.rank
        ]
        return max((Decree(**each) for each in heard), key=lambda decree: decree.rank, default=None)

    def publish(self, decree: Decree) -> None:
        self._network.announce(
            decree=dataclasses.asdict(decree), rank=decree.rank, council=None, probation=None
        )

    def is_called(self, decree: Decree) -> bool:
        """Whether anyone has seen something that the decree does not cover."""
        notes, avoided = self._network.notes, [set(each) for each in decree.avoided]
        for number in decree.members:
            note, seen = notes.get(number, {}), decree.seen.get(str(number), {})
            if (note.get("council") or {}).get("epoch") == decree.epoch:
                return True
            for key, count in note.get("counters", {}).items():
                peer = int(key.split()[1])
                if count > seen.get(key, 0) and peer in decree.members and {number, peer} not in avoided:
                    return True
        return self.newest(decree) is not None

    def absence(self, number: int, own_seconds: float) -> tuple[str, str] | None:
        """The fault of a worker that is not worth waiting for, and how it shows."""
        network, note = self._network, self._network.notes.get(number, {})
        link, now = network.links[number], time.monotonic()
        if link.has_left or note.get("is_leaving"):
            return "dead worker", "its script ended"
        if not network.hears(number):
            return (
                ("dead worker", "its process is gone")
                if link.refuses
                else ("unresponsive worker", "it is silent")
            )
        where, is_waiting, is_inside = note.get("progress", (None, False, False))
        before, since = self._progress.get(number, (None, now))
        self._progress[number] = (where, since if before == where and not is_waiting else now)
        patience = max(
            _HUNG * network.timeout,
            10 * max(self.longest_call, own_seconds),
            _OUTSIDE_SECONDS * (not is_inside),
        )
        return (
            ("unresponsive worker", "it is alive, but makes no progress")
            if now - self._progress[number][1] > patience
            else None
        )

    def _may_be_training(self, absent: int) -> bool:
        """A refused connection proves a worker dead only on this machine. Elsewhere it may be a firewall's."""
        network, link = self._network, self._network.links[absent]
        has_ended = link.has_left or network.notes.get(absent, {}).get("is_leaving")
        has_died = link.refuses and link.peer.address == link.own.address
        return not (has_ended or has_died or network.hears(absent))

    def convene(self, old: Decree, own: dict[str, Any], own_seconds: float) -> Decree:
        """Raises Stopped where only a minority can be reached."""
        network, started = self._network, time.monotonic()
        network.announce(council=own | {"epoch": old.epoch, "received": dict(network.received)})
        missing_since: dict[object, float] = {}

        def has_lasted(things: list[Any], seconds: float) -> bool:
            now = time.monotonic()
            for thing in missing_since.keys() - things:
                del missing_since[thing]
            return all([now - missing_since.setdefault(thing, now) >= seconds for thing in things])  # noqa: C419

        def settled() -> Decree | None:
            if newer := self.newest(old):
                return newer
            came = {
                n: network.notes[n]
                for n in old.members
                if (network.notes.get(n, {}).get("council") or {}).get("epoch") == old.epoch
            }
            absent = {
                n: fault
                for n in old.members
                if n != network.number and (fault := self.absence(n, own_seconds))
            }
            came = {number: note for number, note in came.items() if number not in absent}
            unsure = [number for number, (fault, _) in absent.items() if fault != "dead worker"]
            down = [
                (number, peer)
                for number, note in came.items()
                for peer in came
                if peer not in (number, *note["up"])
            ]
            down = [pair for pair in down if sorted(pair) not in old.avoided]
            if not has_lasted([*unsure, *down], _GRACE * network.timeout) or len(came) + len(absent) < len(
                old.members
            ):
                return None
            was_stopped = network.paused_until > started - 2 * network.timeout
            if len(unsure) > len(came) or (was_stopped and len(absent) >= len(came)):
                if time.monotonic() - started < _ALONE * network.timeout and unsure:
                    return None
                raise Stopped(
                    f"{network.name} has lost {len(absent)} of {len(old.members)} workers, who may have gone on"
                )
            if min(came) != network.number:
                return None
            cut_off = list(filter(self._may_be_training, absent))
            return deciding.decide(old, came, absent, self._fewest, network.timeout, cut_off)

        decree = network.wait(settled)
        assert decree is not None
        return decree

    def has_ended_without_us(self, known: Decree) -> bool:
        decree = self.newest(known) or known
        ends = [self._network.notes.get(number, {}).get("is_leaving") for number in decree.members]
        return self._network.number not in decree.members and ends.count("finished") == len(ends) > 0

    def probation(self, decree: Decree, call: int) -> Decree | None:
        """Works on known answers until it is let back in. None once the others have finished. Raises Stopped."""
        network, clean_since, last_heard = self._network, time.monotonic(), time.monotonic()
        while True:
            with network.changed:
                if newer := self.newest(decree):
                    return newer
                notes = [network.notes.get(number, {}) for number in decree.members]
                reached = [
                    n
                    for n, note in zip(decree.members, notes, strict=True)
                    if network.hears(n) and not note.get("is_leaving")
                ]
            if not reached and any(note.get("is_leaving") == "finished" for note in notes):
                return None
            now = time.monotonic()
            last_heard = now if reached else last_heard
            if now - last_heard > _ALONE * network.timeout:
                raise Stopped(f"{network.name} is in quarantine, and no longer hears the others")
            if not known_answer.run(_LOAD_SECONDS)[1] or not reached:
                clean_since = time.monotonic()
            needed = deciding.probation_seconds(network.timeout, decree.offences.get(str(network.number), 1))
            has_passed = (clean := time.monotonic() - clean_since) >= needed
            plea = {"epoch": decree.epoch, "call": call, "clean seconds": round(clean, 1)}
            counters = network.notes[network.number].get("counters", {})
            network.announce(probation=plea | {"counters": counters} if has_passed else None)
            network.wait(lambda: self.newest(decree), _LOAD_SECONDS)
