"""Finds slow links and workers from the timings in the votes on real steps. `Monitor` feeds it after each call."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edgefuse.distributed.comm.link import Link
from edgefuse.distributed.comm.messages import INLINE_BYTES, Message
from edgefuse.distributed.faults import Fault
from edgefuse.distributed.health import known_answer, thresholds
from edgefuse.distributed.health.measurements import Measurement
from edgefuse.distributed.health.thresholds import Ends, Finding
from edgefuse.distributed.health.votes import LinkTraffic, Vote

_WINDOW_SECONDS = 0.2
_KEPT_WINDOWS = 8
_MIN_SLOW_LINK_WINDOWS = 3
_MIN_SLOW_WORKER_WINDOWS = 7
_MIN_LOST_SECONDS = 0.01  # less is not worth acting on
_MIN_LOST_SHARE_OF_WINDOW = 0.15
_MIN_STALL_SECONDS = 1.0
_CONDITIONS_INTERVAL_SECONDS = 5.0


class Stall(Finding):
    """A link that delayed a single message for long, and is otherwise sound."""


class LinkMeter:
    """What arrives on one worker's links between two votes."""

    def __init__(self) -> None:
        self._by_sender: dict[int, LinkTraffic] = defaultdict(LinkTraffic)
        self._conditions_due = 0.0

    def add(self, link: Link, message: Message) -> None:
        """A collective has one time for all its messages. A link that stalled it held up its heartbeats too."""
        if (size := len(message.payload)) > INLINE_BYTES:
            stalled_seconds = link.longest_silence(message.seconds)
            self._by_sender[link.peer.number].add(LinkTraffic(1, size, message.seconds, stalled_seconds))

    def take(self) -> dict[int, LinkTraffic]:
        taken = self._by_sender
        self._by_sender = defaultdict(LinkTraffic)
        for each in taken.values():
            each.seconds = round(each.seconds, 5)
            each.worst_seconds = round(each.worst_seconds, 5)
        return taken

    def conditions_if_due(self) -> dict[str, Any] | None:
        if time.monotonic() <= self._conditions_due:
            return None
        self._conditions_due = time.monotonic() + _CONDITIONS_INTERVAL_SECONDS
        return known_answer.conditions()


class _LinkBaseline(NamedTuple):
    latency: float
    bandwidth: float
    threshold: float


@dataclass
class _LinkTimes:
    seconds: float = 0.0
    expected_seconds: float = 0.0
    worst_delay: float = 0.0  # of one message


@dataclass
class _Window:
    seconds: float = 0.0
    fastest_step: dict[str, float] = field(default_factory=dict)  # by worker
    links: dict[Ends, _LinkTimes] = field(default_factory=lambda: defaultdict(_LinkTimes))

    def usual_step(self, without: str) -> float:
        others = [seconds for name, seconds in self.fastest_step.items() if name != without]
        return statistics.median(others or [self.fastest_step[without]])


@dataclass
class SlowdownDetector:
    """Keeps a few windows. Each holds a link's total and its worst message, so that a stall is not averaged away."""

    names: Sequence[str]
    members: Sequence[int]
    baseline: Measurement

    def __post_init__(self) -> None:
        self._links = {
            ends: _LinkBaseline(
                statistics.median(link["latency"]),
                statistics.median(link["bandwidth"]),
                thresholds.threshold_for(link["bandwidth"]),
            )
            for ends, link in thresholds.links_of(self.baseline).items()
            if link["bandwidth"]
        }
        self._windows = deque[_Window](maxlen=_KEPT_WINDOWS)
        self._open = _Window()
        self._best_medians: dict[str, float] = {}  # of each worker's steps
        self._is_all_slow = False
        self.conditions: dict[str, Any] = {}
        self.totals: dict[Ends, LinkTraffic] = defaultdict(LinkTraffic)

    def add(self, votes: Sequence[Vote], is_step: bool) -> list[Finding]:
        """Returns what looks wrong, if this call ends a window."""
        window = self._open
        links: dict[Ends, LinkTraffic] = {}
        for number, vote in zip(self.members, votes, strict=True):
            name = self.names[number]
            if vote.conditions:
                self.conditions[name] = vote.conditions
            if is_step:
                window.fastest_step[name] = min(vote.compute_seconds, window.fastest_step.get(name, math.inf))
            links |= {(self.names[sender], name): traffic for sender, traffic in vote.links.items()}
        self._add_traffic(links)
        window.seconds += votes[0].wall_seconds
        if window.seconds < _WINDOW_SECONDS or not window.fastest_step:
            return []
        self._windows.append(window)
        self._open = _Window()
        return self._slow_workers() or self._slow_links()

    def _add_traffic(self, links: dict[Ends, LinkTraffic]) -> None:
        """A collective may take as long as all that its worker receives, or sends, would take in turn."""
        receiving: dict[str, float] = defaultdict(float)
        sending: dict[str, float] = defaultdict(float)
        for ends, traffic in links.items():
            self.totals[ends].add(traffic)
            if usual := self._links.get(ends):
                seconds = 2 * usual.latency * traffic.messages + traffic.bytes / usual.bandwidth
                sending[ends[0]] += seconds
                receiving[ends[1]] += seconds
        for ends in filter(self._links.__contains__, links):
            expected = max(receiving[ends[1]], sending[ends[1]])
            times = self._open.links[ends]
            times.seconds += links[ends].seconds
            times.expected_seconds += expected
            times.worst_delay = max(times.worst_delay, links[ends].worst_seconds - expected)

    def _is_slow(self, ends: Ends, window: _Window) -> bool:
        times = window.links[ends]
        min_lost = max(_MIN_LOST_SECONDS, _MIN_LOST_SHARE_OF_WINDOW * window.seconds)
        expected = times.expected_seconds
        return times.seconds > max(expected + min_lost, expected * self._links[ends].threshold)

    def _limit(self, name: str) -> float:
        return thresholds.threshold_for(self.baseline["workers"].get(name, {}).get("seconds", ()))

    def _lags(self, name: str, window: _Window) -> bool:
        usual = window.usual_step(without=name)
        return window.fastest_step[name] > max(self._limit(name) * usual, usual + _MIN_LOST_SECONDS)

    def _slow_links(self) -> list[Finding]:
        found: list[Finding] = []
        # A slow worker slows every collective too, so a window in which it lags says nothing of its links.
        lagging = [{name for name in each.fastest_step if self._lags(name, each)} for each in self._windows]
        for ends in filter(lagging[-1].isdisjoint, self._links):
            slow = [
                laggards.isdisjoint(ends) and self._is_slow(ends, window)
                for window, laggards in zip(self._windows, lagging, strict=True)
            ]
            latest = self._windows[-1].links[ends]
            if sum(slow) >= _MIN_SLOW_LINK_WINDOWS and slow[-1]:
                slowdown = round(latest.seconds / latest.expected_seconds, 1)
                evidence = {"slow windows": sum(slow), "slowdown in training": slowdown}
                found.append(Finding(Fault.SLOW_LINK, tuple(sorted(ends)), evidence))
            elif latest.worst_delay > _MIN_STALL_SECONDS:
                evidence = {"stalled seconds": round(latest.worst_delay, 2)}
                found.append(Stall(Fault.SLOW_LINK, tuple(sorted(ends)), evidence))
        return found

    def _slow_workers(self) -> list[Finding]:
        if len(self._windows) < _KEPT_WINDOWS:
            return []
        steps = [window.fastest_step for window in self._windows]
        found = []
        against_best = []  # each worker's slowdown against its own best, over its threshold
        for name in steps[-1]:
            limit = self._limit(name)
            own = [step[name] for step in steps]
            others = [window.usual_step(without=name) for window in self._windows]
            slow = sum(self._lags(name, window) for window in self._windows)
            if slow >= _MIN_SLOW_WORKER_WINDOWS:
                ratio = statistics.median(own) / statistics.median(others)
                evidence: dict[str, Any] = thresholds.Slowdown(ratio, limit).evidence()
                evidence |= {"slow windows": slow, "conditions": self.conditions.get(name)}
                found.append(Finding(Fault.SLOW_WORKER, (name,), evidence))
            best = min(statistics.median(own), self._best_medians.get(name, math.inf))
            self._best_medians[name] = best
            against_best.append(min(own) / (best * limit + _MIN_LOST_SECONDS))
        was_all_slow = self._is_all_slow
        self._is_all_slow = min(against_best) > (0.6 if was_all_slow else 1)  # with hysteresis
        if self._is_all_slow and not (was_all_slow or found):
            slowdown = min(steps[-1][name] / best for name, best in self._best_medians.items())
            evidence = {"slowdown": round(slowdown, 2), "conditions": dict(self.conditions)}
            found.append(Finding(Fault.ALL_SLOW, (), evidence))
        return found
