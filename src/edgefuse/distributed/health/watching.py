"""Watches the real steps. All members see the same votes, so all reach the same suspicion at the same call."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from edgefuse.distributed.comm.messages import INLINE_BYTES, Message
from edgefuse.distributed.health import judging, known_answer
from edgefuse.distributed.health.judging import Finding
from edgefuse.distributed.health.measuring import Measurement

_WINDOW_SECONDS, _WINDOWS = 0.2, 8
_SLOW_LINK_WINDOWS, _SLOW_WORKER_WINDOWS = 3, 7  # of those
_LEAST_LOSS, _LEAST_SHARE = 0.01, 0.15  # in seconds, and of a window: less is not worth acting on
_BURST_SECONDS = 1.0
_CONDITIONS_SECONDS = 5.0


class Meter:
    """What one worker sees of its own links, between two votes."""

    def __init__(self) -> None:
        self._peers: dict[int, list[float]] = {}
        self._conditions_due = 0.0

    def add(self, peer: int, message: Message) -> None:
        if len(message.payload) > INLINE_BYTES:
            own = self._peers.setdefault(peer, [0, 0, 0.0, 0.0])
            own[:] = (
                own[0] + 1,
                own[1] + len(message.payload),
                own[2] + message.seconds,
                max(own[3], message.seconds),
            )

    def take(self) -> dict[str, Any]:
        """For each sender: the messages, their bytes and seconds, and the seconds of the slowest."""
        peers, self._peers = self._peers, {}
        facts: dict[str, Any] = {
            "links": {peer: [round(each, 5) for each in own] for peer, own in peers.items()}
        }
        if time.monotonic() > self._conditions_due:
            facts["conditions"], self._conditions_due = (
                known_answer.conditions(),
                time.monotonic() + _CONDITIONS_SECONDS,
            )
        return facts


@dataclass
class _Window:
    seconds: float = 0.0
    computing: dict[str, float] = field(default_factory=dict)  # each worker's fastest step
    links: dict[tuple[str, str], list[float]] = field(
        default_factory=lambda: defaultdict(lambda: [0.0, 0.0, 0.0])
    )


class Watch:
    """Keeps a few windows. Each holds a link's total and its worst message, so that a burst is not averaged away."""

    def __init__(self, names: Sequence[str], members: Sequence[int], baseline: Measurement) -> None:
        self._names, self._members, self._baseline = names, members, baseline
        self._usual = {
            ends: (
                statistics.median(link["latency"]),
                statistics.median(link["bandwidth"]),
                judging.factor(link["bandwidth"]),
            )
            for ends, link in judging.links_of(baseline).items()
            if link["bandwidth"]
        }
        self._windows, self._open = deque[_Window](maxlen=_WINDOWS), _Window()
        self._best: dict[str, float] = {}  # the least of the medians so far
        self.conditions: dict[str, Any] = {}
        self.totals: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0, 0, 0.0, 0.0])
        self.is_all_slow = False

    def add(self, votes: Sequence[dict[str, Any]], is_step: bool) -> list[Finding]:
        """What looks wrong, if this call ends a window."""
        window = self._open
        for number, vote in zip(self._members, votes, strict=True):
            name = self._names[number]
            self.conditions |= {name: vote["conditions"]} if "conditions" in vote else {}
            if is_step:
                window.computing[name] = min(vote["seconds"], window.computing.get(name, vote["seconds"]))
            for sender, (count, size, seconds, worst) in vote["links"].items():
                ends = (self._names[int(sender)], name)
                latency, bandwidth, _ = self._usual.get(ends, (0.0, size / max(seconds, 1e-9), 0.0))
                own, expected, total = (
                    window.links[ends],
                    2 * latency * count + size / bandwidth,
                    self.totals[ends],
                )
                own[:] = own[0] + seconds, own[1] + expected, max(own[2], worst - expected)
                total[:] = total[0] + count, total[1] + size, total[2] + seconds, max(total[3], worst)
        window.seconds += votes[0]["wall"]
        if window.seconds < _WINDOW_SECONDS or not window.computing:
            return []
        self._windows.append(window)
        self._open = _Window()
        return self._of_links() or self._of_workers()

    def forget(self) -> None:
        self._windows.clear()

    def _is_slow(self, ends: tuple[str, str], window: _Window) -> bool:
        seconds, expected, _ = window.links.get(ends, (0, 0, 0))
        lost = seconds - expected > max(_LEAST_LOSS, _LEAST_SHARE * window.seconds)
        return lost and seconds > expected * self._usual[ends][2]

    def _of_links(self) -> list[Finding]:
        found = []
        for ends in self._usual:
            slow, latest = sum(self._is_slow(ends, window) for window in self._windows), self._windows[-1]
            if slow >= _SLOW_LINK_WINDOWS and self._is_slow(ends, latest):
                evidence = {
                    "slow windows": slow,
                    "slowdown in training": round(latest.links[ends][0] / latest.links[ends][1], 1),
                }
                found.append(Finding("slow link", tuple(sorted(ends)), evidence))
            elif ends in latest.links and latest.links[ends][2] > _BURST_SECONDS:
                found.append(
                    Finding(
                        "slow link", tuple(sorted(ends)), {"stalled seconds": round(latest.links[ends][2], 2)}
                    )
                )
        return found

    def _of_workers(self) -> list[Finding]:
        if len(self._windows) < _WINDOWS:
            return []
        found, worse = [], []
        for name in self._windows[-1].computing:
            limit = judging.factor(self._baseline["workers"].get(name, {}).get("seconds", ()))
            own = [window.computing[name] for window in self._windows]
            others = [
                statistics.median([t for key, t in w.computing.items() if key != name] or [w.computing[name]])
                for w in self._windows
            ]
            slow = sum(
                mine > max(limit * theirs, theirs + _LEAST_LOSS)
                for mine, theirs in zip(own, others, strict=True)
            )
            if slow >= _SLOW_WORKER_WINDOWS:
                ratio = statistics.median(own) / statistics.median(others)
                evidence = {"slowdown": round(ratio, 2), "threshold": round(limit, 2), "slow windows": slow}
                found.append(
                    Finding("slow worker", (name,), evidence | {"conditions": self.conditions.get(name)})
                )
            self._best[name] = min(statistics.median(own), self._best.get(name, float("inf")))
            worse.append(min(own) / (self._best[name] + _LEAST_LOSS / limit) / limit)
        was_slow, self.is_all_slow = self.is_all_slow, min(worse) > (0.6 if self.is_all_slow else 1)
        if self.is_all_slow and not (was_slow or found):
            slowdown = min(self._windows[-1].computing[name] / best for name, best in self._best.items())
            found.append(
                Finding("all slow", (), {"slowdown": round(slowdown, 2), "conditions": dict(self.conditions)})
            )
        return found
