"""The workers that train together. It runs each call so that it counts only once all have passed their checks."""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from edgefuse.core import memory, watch
from edgefuse.distributed import errors
from edgefuse.distributed.comm.group import Group
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.council import Council, Stopped
from edgefuse.distributed.data.holding import Holding
from edgefuse.distributed.data.pieces import Pieces
from edgefuse.distributed.health import voting
from edgefuse.distributed.health.auditing import Auditor, WrongResult
from edgefuse.distributed.health.decree import Decree, first_hops, numbers_in
from edgefuse.distributed.health.monitor import Monitor, Reason
from edgefuse.distributed.history import History
from edgefuse.distributed.recovery import checkpoints
from edgefuse.distributed.recovery.outside_masks import WatchedWorld
from edgefuse.distributed.training import Training

T = TypeVar("T")

_KEPT_ERRORS, _FORSAKEN_BEATS = 8, 20
_MOST_TRIES = 50  # of one call


class _Alarm(BaseException):
    """Not an Exception, so that the user's closure does not catch it."""

    def __init__(self, reasons: list[Reason] | None = None, error: Exception | None = None) -> None:
        self.reasons, self.error = reasons or [], error


class Team:
    def __init__(
        self, network: Network, source: Pieces, training: Training, monitor: Monitor, fewest: int
    ) -> None:
        self.network, self._source, self._training, self.monitor = network, source, training, monitor
        self._council, self._history, self.auditor = Council(network, fewest), History(), Auditor()
        self.calls, self.votes = 0, list[dict[str, Any]]()
        self.decree = Decree(0, list(range(len(network.workers))))
        self.group = Group(network, self.decree.members, 0, self._check)
        self.world = WatchedWorld(self.group)
        self._holding: Holding | None = None
        self._state: tuple[int, bytes] | None = None  # from the donor, for the call of that number
        self._is_stale = False  # the weights here are not those of this call
        self._is_handed_over, self._computed = True, 0.0
        self._started: float | None = None  # this attempt
        self._troubled: float | None = None  # when the first attempt that a fault spoilt began
        self.was_replayed = False  # the last call
        self._is_inside, self._forsaken = False, 0  # a call; and for how many heartbeats since the job ended
        network.progress = lambda: (
            [self.calls, *self.group.position],
            self.group.is_waiting,
            self._is_inside,
        )
        network.on_beat = self._end_if_forsaken

    @property
    def holding(self) -> Holding:
        if self._holding is None:
            device = next((each.device for each in self._training.parameters()), torch.device("cpu"))
            self._holding = Holding(
                self._source, self.world, [share for _, share in self.decree.dealing()], device
            )
        return self._holding

    @property
    def is_current(self) -> bool:
        """Whether the weights here are those that training has reached."""
        return not self._is_stale

    def call(self, work: Callable[[], T], purpose: object = None) -> T:
        """An error on one worker is raised on all. After a fault it is made again. Raises Stopped."""
        self.calls, self._is_inside = self.calls + 1, True
        try:
            return self._until_done(work, purpose)
        finally:
            self._is_inside = False

    def _until_done(self, work: Callable[[], T], purpose: object) -> T:
        for _ in range(_MOST_TRIES):
            try:
                self.was_replayed = self._catch_up()
                return self._replay() if self.was_replayed else self._attempt(work, purpose)
            except _Alarm as alarm:
                if alarm.error is not None:
                    raise alarm.error from None
                reasons = alarm.reasons
            self._recover(reasons)
        raise Stopped(f"faults have spoilt this step {_MOST_TRIES} times")

    def _attempt(self, work: Callable[[], T], purpose: object) -> T:
        self._started = started = time.monotonic()
        self.group.is_open = True
        self.monitor.step, is_step = self._training.step, purpose == "step"
        try:
            if reasons := self.monitor.review(self.group):
                raise _Alarm(reasons)
            self.world.begin()
            self.group.scans = bool(self.decree.nan) and self.decree.call == self.calls
            self.group.waited, self.auditor.seconds, began = 0.0, 0.0, time.monotonic()
            with self._training.attempt(purpose), watch.auditing(self.auditor):
                result = work()
                self._vote(time.monotonic() - began, is_step and not self._training.is_finite(result))
        except WrongResult as wrong:
            self.world.roll_back()
            raise _Alarm([["wrong results", str(self.network.number), wrong.evidence]]) from None
        except _Alarm as alarm:
            self.world.roll_back()
            if alarm.error is not None:
                self._history.add(self.calls, {"error": errors.described(alarm.error)})
            raise
        except BaseException as error:
            self.world.roll_back()
            if isinstance(error, Exception):  # a worker that is told to end leaves the others to go on
                self._tell_of(error)
            raise
        finally:
            self._started, self._troubled, self.group.is_open = None, self._troubled or started, False
        self._commit(result, is_step, started)
        return result

    def _vote(self, seconds: float, is_nan: bool) -> None:
        group = self.group
        own = {
            "seconds": seconds - group.waited,
            "wall": seconds,
            "time": time.time(),
            "peak": memory.peak(),
            "sent": group.sent,
        }
        own |= {
            "weights": self._training.summary() if self.calls > 1 else [0.0],
            "nan": is_nan and (group.first_nan or math.inf),
            **self.monitor.meter.take(),
        }
        own["plain"] = self.world.witnessed
        if group.rank == 0:
            own["applicants"] = self._applicants()
        self.votes = group.share(own, "vote")
        is_models = self.decree.call == self.calls and self.decree.nan.get("is_models", False)
        if reasons := voting.objections(
            self.votes, group.members, self.decree.juniors, self._training.is_diverged or is_models
        ):
            raise _Alarm(reasons)

    def _applicants(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for number in set(self.network.links) - set(self.decree.members):
            plea = self.network.notes.get(number, {}).get("probation")
            if plea and plea["epoch"] == self.decree.epoch and self.network.hears(number):
                found |= (
                    {} if self._history.between(plea["call"], self.calls) is None else {str(number): plea}
                )
        return found

    def _commit(self, result: object, is_step: bool, started: float) -> None:
        self.world.commit()
        if self.network.links:
            self._history.add(self.calls, {"result": result})
            if self.group.size > len(self.network.links):
                self._history.keep_from(self.calls - 1)
        self._council.longest_call = max(
            self._council.longest_call, max(vote["seconds"] for vote in self.votes)
        )
        if self.decree.epoch and self.decree.call == self.calls:
            seconds = round(time.monotonic() - (self._troubled or started), 3)
            self.monitor.record_faults(f"{self.decree.epoch}.retried", self.decree.retried)
            names = tuple(self.monitor.names[number] for number in self.decree.members)
            self.monitor.record(f"{self.decree.epoch}.resumed", "resumed", {"seconds": seconds}, names)
        if is_step:
            self._training.is_diverged = any(vote["nan"] for vote in self.votes)
        self._troubled = None
        self.monitor.observe(self.calls, self.votes, is_step)

    def _tell_of(self, error: BaseException) -> None:
        earlier = self.network.notes[self.network.number].get("errors", [])[-_KEPT_ERRORS:]
        self.network.announce(errors=[*earlier, [self.calls, *errors.described(error)]])
        self._history.add(self.calls, {"error": errors.described(error)})

    def _check(self, awaited: int) -> None:
        network = self.network
        for number in self.decree.members:
            for call, kinds, text in network.notes.get(number, {}).get("errors", ()):
                if call == self.calls:
                    raise _Alarm(error=errors.rebuilt(kinds, f"on {network.workers[number].name}: {text}"))
        self._computed = max(self.group.last_post - (self._started or math.inf) - self.group.waited, 0)
        relay = network.relays.get(awaited, awaited)
        if (
            self._council.is_called(self.decree)
            or not network.links[relay].is_up
            or self._council.absence(awaited, self._computed)
        ):
            raise _Alarm

    def _recover(self, reasons: list[Reason]) -> None:
        own = {"call": self.calls, "is_stale": self._is_stale, "reasons": reasons}
        self.group.is_waiting = True
        decree: Decree | None = self._council.convene(self.decree, own, self._computed)
        while decree is not None:
            self.group.is_waiting = False
            self._adopt(decree)
            is_member, place = self.network.number in decree.members, str(self.network.number)
            is_blamed = any(
                (each["fault"], each["place"]) == ("wrong weights", place) for each in decree.events
            )
            self._is_stale |= is_blamed or not (is_member or (decree.stop and self.calls == decree.call))
            if decree.stop:
                raise Stopped(decree.stop)
            if is_member:
                return
            decree = self._council.probation(decree, self.calls)
        self._say_farewell()
        raise SystemExit(0)

    def _say_farewell(self) -> None:
        sys.stderr.write(
            f"edgefuse: {self.network.name} ends in quarantine; the others have finished the job\n"
        )

    def _end_if_forsaken(self) -> None:
        """On the heartbeat's thread. A worker that hangs in a call would keep its launcher waiting for ever."""
        with self.network.changed:
            self._forsaken = (
                self._forsaken + 1
                if self._is_inside and self._council.has_ended_without_us(self.decree)
                else 0
            )
        if self._forsaken > _FORSAKEN_BEATS:
            self._say_farewell()
            os._exit(0)

    def _adopt(self, decree: Decree) -> None:
        old, self.decree, network = self.decree, decree, self.network
        is_member, self._is_handed_over = network.number in decree.members, False
        self._is_stale |= str(network.number) in decree.behind
        hops = first_hops(network.number, decree.members, decree.avoided) if is_member else {}
        network.relays = {target: hop for target, hop in hops.items() if hop != target}
        self._council.publish(decree)
        self.monitor.summarise(f"{old.epoch}.end")
        self.monitor.begin(decree)
        self.monitor.record_faults(str(decree.epoch), decree.events)
        if is_member:
            self.group.regroup(decree.members, decree.epoch)
        if old.dealing() != decree.dealing() or decree.behind:  # who missed a call lacks what it derived
            self._training.forget_shards()
            self.world.end()
            slices = math.gcd(self.world.slices, len(decree.members))
            self.world, self._holding = WatchedWorld(self.group), None
            self.world.slices = slices

    def _catch_up(self) -> bool:
        """Hands the donor's state to those behind. True while this worker must replay calls to get there."""
        decree, group = self.decree, self.group
        if not self._is_handed_over:
            group.begin(0)
            self._hand_over()
            self._is_handed_over = True
        if self.calls < decree.call:
            return True
        if self._state is not None and self._state[0] == self.calls:
            state = checkpoints.decoded(self._state[1])
            self._training.adopt(state)
            self._training.is_diverged, self.world.slices = state["is_diverged"], state["slices"]
            self._is_stale, self._state = False, None
            if state["baseline"] != self.monitor.baseline:
                self.monitor.baseline = state["baseline"]
                self.monitor.begin(decree)
        assert not self._is_stale
        group.begin(self.calls)
        return False

    def _hand_over(self) -> None:
        decree, group, number = self.decree, self.group, self.network.number
        parts: list[Any] = [None] * group.size
        for place, call in decree.behind.items() if number == decree.donor else ():
            if (results := self._history.between(call, decree.call)) is None:
                raise _Alarm([["missed results", place, {"why": "they are too large, or not plain data"}]])
            facts = {
                "is_diverged": self._training.is_diverged,
                "slices": self.world.slices,
                "baseline": self.monitor.baseline,
            }
            state = checkpoints.encoded(self._training.state() | facts).decode("latin-1")
            parts[group.members.index(numbers_in(place)[0])] = as_payload(
                json.dumps([results, state]).encode()
            )
        expected = [str(number) in decree.behind and member == decree.donor for member in group.members]
        arrived = group.post("state", parts, as_payload(b""), expected).wait()
        if any(expected):
            results, state = json.loads(arrived[expected.index(True)].numpy().tobytes())
            for at, entry in enumerate(results):
                self._history.put(decree.behind[str(number)] + at, entry)
            self._state = (decree.call, state.encode("latin-1"))
            self._training.adopt_weights(
                checkpoints.decoded(self._state[1])
            )  # for a script that reads them meanwhile

    def _replay(self) -> Any:
        outcome = self._history.outcome(self.calls)
        if "error" in outcome:
            raise errors.rebuilt(*outcome["error"])
        return outcome["result"]

    def close(self, has_finished: bool) -> None:
        """It may be relaying for the others, so it gives them time to finish the last call."""
        network, others = self.network, [each for each in self.decree.members if each != self.network.number]
        self.monitor.summarise("end")

        def have_finished() -> bool:
            notes = [(network.notes.get(each, {}), network.hears(each)) for each in others]
            return all(
                note.get("is_closing") or note.get("council") or not is_heard for note, is_heard in notes
            )

        network.announce(is_closing=True)
        if self.decree.avoided:
            network.wait(have_finished, network.timeout)
        network.announce(is_leaving="finished" if has_finished else "failed")
