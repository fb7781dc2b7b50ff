"""One worker's health monitor: it holds the baseline, follows up slowdowns, and writes the event log.

`ProcessGroup` gives it the votes after each call, and asks it before the next whether a new view is needed.
"""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.errors import warn
from edgefuse.distributed.faults import Action, Fault, FaultEvent, Location, Reason, Verdict, location_of
from edgefuse.distributed.health import measurements, store, thresholds
from edgefuse.distributed.health.events import Event, Log
from edgefuse.distributed.health.measurements import Measurement
from edgefuse.distributed.health.slowdowns import LinkMeter, SlowdownDetector, Stall
from edgefuse.distributed.health.thresholds import Ends, Finding
from edgefuse.distributed.health.votes import Vote
from edgefuse.distributed.membership.view import MembershipView, probation_seconds

_TRAFFIC_INTERVAL_SECONDS = 300.0
# After a suspicion that a measurement did not confirm, further ones are ignored for a while.
_MIN_BACKOFF_SECONDS = 2.0
_MAX_BACKOFF_SECONDS = 600.0
_SLOWNESS = (Fault.SLOW_LINK, Fault.SLOW_WORKER, Fault.ALL_SLOW)


def _evened(votes: list[Vote], loads: list[float]) -> list[Vote]:
    """A worker is not slow for having had more parts of a batch. One that had none counts as typical."""
    if not loads:
        return votes
    seconds = [load and vote.compute_seconds / load for vote, load in zip(votes, loads, strict=True)]
    typical = statistics.median(each for each, load in zip(seconds, loads, strict=True) if load)
    return [replace(vote, compute_seconds=each or typical) for vote, each in zip(votes, seconds, strict=True)]


class Monitor:
    def __init__(
        self, network: Network, path: Path | None, callback: Callable[[Event], object] | None
    ) -> None:
        self._network = network
        self._names = [worker.name for worker in network.workers]
        self._has_own_log = path is not None
        self._messages: Counter[Ends] = Counter()  # since the job began
        self.log = Log(path or store.folder_for(self._names) / "events.jsonl", "", callback)
        self.meter = LinkMeter()
        self.step = 0
        self.loads: list[float] = []  # of a sampled step: each member's work, over its fair share
        self.is_typical_step = True  # the times of a short batch say little about the workers
        self.baseline: Measurement = {"time": 0.0, "workers": {}, "links": []}
        network.on_transfer = self.meter.add
        self.begin(MembershipView(0, list(range(len(self._names)))))

    def begin(self, view: MembershipView) -> None:
        """All that the members derive from votes starts anew with each view, so that it is the same for all."""
        self._view = view
        self._detector = SlowdownDetector(self._names, view.members, self.baseline)
        self._suspects: list[Finding] = []
        self._reasons: list[Reason] = []
        members = set(view.members)
        self._retest_at = {at: each.until for at, each in view.probations.items() if members.issuperset(at)}
        self._offences = dict(view.offences)
        self._backoff_seconds = _MIN_BACKOFF_SECONDS
        self._now = self._backoff_until = self._traffic_logged_at = 0.0  # by the first member's clock

    def _log(
        self, name: str, kind: str, evidence: dict[str, Any], workers: tuple[str, ...] = (), **fields: Any
    ) -> None:
        network = self._network
        members = self._view.members
        event = {"kind": kind, "step": self.step, "workers": list(workers), **fields, "evidence": evidence}
        if len(members) < len(self._names):  # those who are missing may go on, and number their events alike
            name = f"{name}@{min(members, default='')}"
            event["members"] = sorted(members)
        is_stop = fields.get("action") is Action.STOPPED  # which this machine's first worker may not see
        writes = (network.is_first_here(members) or is_stop) and (len(self._names) > 1 or "fault" in fields)
        self.log.add(name, event, writes, network.number == min(members, default=network.number))

    def log_faults(self, name: str, events: list[FaultEvent]) -> None:
        for at, event in enumerate(events):
            workers = tuple(self._names[number] for number in event.location)
            fields = {"fault": event.fault, "verdict": event.verdict, "action": event.action}
            evidence = self._with_names(event.evidence)
            self._log(f"{name}.{at}", "fault", evidence, workers, **fields, ranks=list(event.location))

    def _with_names(self, evidence: dict[str, Any]) -> dict[str, Any]:
        """A view change gives the directions of a link's fault by the workers' numbers, and a measurement by name."""
        directions = [
            [self._names[end] if isinstance(end, int) else end for end in ends]
            for ends in evidence.get("directions", ())
        ]
        return evidence | {"directions": directions} if directions else evidence

    def log_resumed(self, lost_seconds: float) -> None:
        view = self._view
        self.log_faults(f"{view.epoch}.retried", view.retried)
        names = tuple(self._names[number] for number in view.members)
        self._log(f"{view.epoch}.resumed", "resumed", {"seconds": round(lost_seconds, 3)}, names)

    def log_stop(self, why: str) -> None:
        event = FaultEvent(Fault.TOO_FEW_WORKERS, (), Verdict.PERMANENT, Action.STOPPED, {"why": why})
        self.log_faults("stop", [event])

    def _log_findings(self, name: str, findings: list[Finding], verdict: Verdict) -> None:
        events = [FaultEvent(f.fault, self._location(f), verdict, Action.NONE, f.evidence) for f in findings]
        self.log_faults(name, events)

    def log_traffic(self, name: str) -> None:
        links = []
        for ends, traffic in self._detector.totals.items():
            sender, receiver = map(self._names.index, ends)
            self._messages[ends] += traffic.messages
            errors = self._network.heartbeats[receiver].link_errors.get((Fault.CORRUPT_LINK, sender), 0)
            links.append(
                {"from": ends[0], "to": ends[1], "messages": traffic.messages, "bytes": traffic.bytes}
                | {"seconds": traffic.seconds, "worst seconds": traffic.worst_seconds}
                | {"errors": errors, "error rate": min(errors / self._messages[ends], 1)}
            )
        if links:
            self._log(f"{name}.traffic", "traffic", {"links": links, "conditions": self._detector.conditions})
            self._detector.totals.clear()
            self._traffic_logged_at = self._now

    def _location(self, finding: Finding) -> Location:
        return location_of(map(self._names.index, finding.workers))

    def start(self, measurement: Measurement) -> None:
        """The job compares its steps with its own measurement. The stored baseline shows what was bad before."""
        self.baseline = measurement
        self.log.job = f"{measurement['time']:.6f}"
        history = store.history_of(measurement) if len(self._names) > 1 else None
        if history and not self._has_own_log:
            self.log.path = history.folder / "events.jsonl"
        self.begin(self._view)
        findings = thresholds.findings(measurement, measurement)
        self._reasons = [Reason(each.fault, self._location(each), each.evidence) for each in findings]
        self._log("start", "start", measurement, tuple(self._names))
        if history is None:
            return
        try:
            original = history.baseline()
            if original is None and not self._reasons:
                history.save_baseline(measurement | {"is_provisional": True})
            elif original is not None and original["time"] != measurement["time"]:
                history.add(measurement)
                findings = thresholds.findings(measurement, original)
                self._log_findings("drift", [f for f in findings if f.fault in _SLOWNESS], Verdict.DRIFT)
        except (OSError, ValueError) as error:
            warn(f"the stored baseline is left out: {error}")

    def observe(self, call: int, votes: list[Vote], is_step: bool) -> None:
        self._now = votes[0].time
        is_step = is_step and self.is_typical_step
        for finding in self._detector.add(_evened(votes, self.loads) if is_step else votes, is_step):
            if finding.fault is Fault.ALL_SLOW:
                self._log_findings(f"{call}.all", [finding], Verdict.LOAD_OR_HEAT)
            elif finding.fault is Fault.SLOW_WORKER:
                self._reasons.append(Reason(finding.fault, self._location(finding), finding.evidence))
            elif self._now >= self._backoff_until:
                self._suspects.append(finding)
        for number, request in votes[0].rejoin_requests.items():
            evidence = {"epoch": request.epoch, "call": request.call, "clean seconds": request.clean_seconds}
            self._reasons.append(Reason(None, (number,), evidence, request))
        self._traffic_logged_at = self._traffic_logged_at or self._now
        if self._now - self._traffic_logged_at > _TRAFFIC_INTERVAL_SECONDS:
            self.log_traffic(str(call))

    def review(self, comm: Communicator) -> list[Reason]:
        """Before a call: measures again if a link looks slow or a probation has run out."""
        due = [at for at, until in self._retest_at.items() if self._now >= until]
        if self._reasons or not (self._suspects or due):
            return self._reasons
        now = measurements.measure(comm)
        suspects = {self._location(each): each for each in self._suspects}
        self._suspects = []
        found = {self._location(each): each for each in thresholds.findings(now, self.baseline)}
        self._log(f"{comm.epoch}.{comm.call}.review", "review", now, tuple(now["workers"]))
        for at in due:
            if at in found:
                self._offences[at] += 1
                self._retest_at[at] = self._now + probation_seconds(self._network.timeout, self._offences[at])
            else:
                self._reasons.append(Reason(None, at, {"measured": "within its thresholds"}))
        stalls: list[Finding] = []
        for at, suspect in suspects.items():
            if at in found and at not in self._view.probations:
                self._reasons.append(Reason(found[at].fault, at, suspect.evidence | found[at].evidence))
            elif isinstance(suspect, Stall) and not any((number,) in found for number in at):
                stalls.append(suspect)
        self._log_findings(f"{comm.epoch}.{comm.call}.passing", stalls, Verdict.TRANSIENT)
        if suspects and not self._reasons:
            self._backoff_until = self._now + self._backoff_seconds
            self._backoff_seconds = min(self._backoff_seconds * 4, _MAX_BACKOFF_SECONDS)
        return self._reasons
