"""One worker's part in a job's health: the baseline, the watch over its steps, and the log."""

import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgefuse.distributed.comm.group import Group
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.health import judging, measuring, store
from edgefuse.distributed.health.deciding import probation_seconds
from edgefuse.distributed.health.decree import Decree, numbers_in, place_of
from edgefuse.distributed.health.events import Event, Log
from edgefuse.distributed.health.judging import Finding
from edgefuse.distributed.health.measuring import Measurement
from edgefuse.distributed.health.watching import Meter, Watch

Reason = list[Any]  # for a council: a fault, its place, and the evidence

_SUMMARY_SECONDS = 300.0
_LEAST_QUIET, _MOST_QUIET = 2.0, 600.0  # after a suspicion that was not confirmed


class Monitor:
    def __init__(
        self, network: Network, path: Path | None, callback: Callable[[Event], object] | None
    ) -> None:
        self._network, self.names = network, [worker.name for worker in network.workers]
        self._folder = store.folder_for(self.names)
        self.log = Log(path or self._folder / "events.jsonl", "", callback)
        self.meter, self.step, self._messages = Meter(), 0, Counter[tuple[str, str]]()
        self.baseline: Measurement = {"time": 0.0, "workers": {}, "links": []}
        network.on_transfer = self.meter.add
        self.begin(Decree(0, list(range(len(self.names)))))

    def begin(self, decree: Decree) -> None:
        """All that the members derive from votes starts anew with each decree, so that it is the same for all."""
        self._decree, self.watch = decree, Watch(self.names, decree.members, self.baseline)
        self._suspects, self._reasons = list[Finding](), list[Reason]()
        self._due = {
            place: each["until"]
            for place, each in decree.sentences.items()
            if set(numbers_in(place)) <= set(decree.members)
        }
        self._failures = dict(decree.offences)
        self._now, self._quiet_until, self._quiet, self._summarised = 0.0, 0.0, _LEAST_QUIET, 0.0

    def record(
        self, name: str, kind: str, evidence: dict[str, Any], workers: tuple[str, ...] = (), **facts: Any
    ) -> None:
        network, members = self._network, self._decree.members
        event = {"kind": kind, "step": self.step, "workers": list(workers), **facts, "evidence": evidence}
        if len(members) < len(self.names):  # those who are missing may go on, and number their events alike
            name, event["members"] = f"{name}@{min(members, default='')}", sorted(members)
        is_stop = facts.get("action") == "stopped"  # which this machine's first worker may not see
        writes = (network.is_first_here(members) or is_stop) and (len(self.names) > 1 or kind == "fault")
        self.log.add(name, event, writes, network.number == min(members, default=network.number))

    def record_faults(self, name: str, events: list[dict[str, Any]], **facts: Any) -> None:
        for at, each in enumerate(events):
            workers = tuple(self.names[number] for number in numbers_in(each["place"]))
            own = {key: each[key] for key in ("fault", "verdict", "action")} | {
                "ranks": numbers_in(each["place"])
            }
            self.record(f"{name}.{at}", "fault", each["evidence"], workers, **own, **facts)

    def record_stop(self, why: str) -> None:
        event = {"fault": "too few workers", "place": "", "verdict": "permanent", "action": "stopped"}
        self.record_faults("stop", [event | {"evidence": {"why": why}}])

    def _note(self, name: str, findings: list[Finding], verdict: str) -> None:
        events = [
            {
                "fault": f.fault,
                "place": self._place(f),
                "evidence": f.evidence,
                "verdict": verdict,
                "action": "none",
            }
            for f in findings
        ]
        self.record_faults(name, events)

    def _place(self, finding: Finding) -> str:
        return place_of(map(self.names.index, finding.workers))

    def start(self, measurement: Measurement) -> None:
        """The job's own measurement is what it watches against. The stored one shows what was bad before it began."""
        self.baseline, self.log.job = measurement, f"{measurement['time']:.6f}"
        self.begin(self._decree)
        self._reasons = [
            [each.fault, self._place(each), each.evidence]
            for each in judging.findings(measurement, measurement)
        ]
        self.record("start", "start", measurement, tuple(self.names))
        if len(self.names) == 1:
            return
        try:
            original = store.baseline(self._folder)
            if original is None and not self._reasons:
                store.save_baseline(self._folder, measurement | {"is_provisional": True})
            elif original is not None and original["time"] != measurement["time"]:
                store.add(self._folder, measurement)
                self._note(
                    "drift",
                    [each for each in judging.findings(measurement, original) if "slow" in each.fault],
                    "drift",
                )
        except (OSError, ValueError) as error:
            warnings.warn(f"edgefuse: the stored baseline is left out: {error}", RuntimeWarning, stacklevel=2)

    def observe(self, call: int, votes: list[dict[str, Any]], is_step: bool) -> None:
        self._now = votes[0]["time"]
        for finding in self.watch.add(votes, is_step):
            if finding.fault == "all slow":
                self._note(f"{call}.all", [finding], "load or heat")
            elif finding.fault == "slow worker":
                self._reasons.append([finding.fault, self._place(finding), finding.evidence])
            elif self._now >= self._quiet_until:
                self._suspects.append(finding)
        self._reasons += [
            ["passed", place, evidence] for place, evidence in votes[0].get("applicants", {}).items()
        ]
        if self._now - (self._summarised or self._now) > _SUMMARY_SECONDS:
            self.summarise(str(call))
        self._summarised = self._summarised or self._now

    def summarise(self, name: str) -> None:
        links: list[dict[str, Any]] = [
            {
                "from": ends[0],
                "to": ends[1],
                "messages": count,
                "bytes": size,
                "seconds": seconds,
                "worst seconds": worst,
            }
            for ends, (count, size, seconds, worst) in self.watch.totals.items()
        ]
        if not links:
            return
        counters = {
            self.names[number]: note.get("counters", {}) for number, note in list(self._network.notes.items())
        }
        for link in links:
            ends = link["from"], link["to"]
            self._messages[ends] += link["messages"]
            link["errors"] = counters.get(ends[1], {}).get(f"damaged {self.names.index(ends[0])}", 0)
            link["error rate"] = min(link["errors"] / self._messages[ends], 1)  # both since the job began
        self.record(f"{name}.traffic", "traffic", {"links": links, "conditions": self.watch.conditions})
        self.watch.totals.clear()
        self._summarised = self._now

    def review(self, group: Group) -> list[Reason]:
        """Before a call: measures again where something looks wrong, or has served its time."""
        due = [place for place, until in self._due.items() if self._now >= until]
        if self._reasons or not (self._suspects or due):
            return self._reasons
        now, suspects, self._suspects = measuring.measure(group), self._suspects, []
        found = {self._place(each): each for each in judging.findings(now, self.baseline)}
        self.record(f"{group.epoch}.{group.call}.review", "review", now, tuple(now["workers"]))
        for place in due:
            if place in found:
                self._failures[place] += 1
                self._due[place] = self._now + probation_seconds(self._network.timeout, self._failures[place])
            else:
                self._reasons.append(["passed", place, {"measured": "within its thresholds"}])
        passing = []
        for place, suspect in {self._place(each): each for each in suspects}.items():
            if place in found and place not in self._decree.sentences:
                self._reasons.append([found[place].fault, place, suspect.evidence | found[place].evidence])
            elif "stalled seconds" in suspect.evidence and not any(
                str(number) in found for number in numbers_in(place)
            ):
                passing.append(suspect)
        self._note(f"{group.epoch}.{group.call}.passing", passing, "transient")
        if suspects and not self._reasons:
            self._quiet_until, self._quiet = self._now + self._quiet, min(self._quiet * 4, _MOST_QUIET)
        return self._reasons
