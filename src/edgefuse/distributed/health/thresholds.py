"""Compares a measurement with a baseline, to find a bad link, a bad worker, or that everything is slow.

The thresholds follow the baseline's own noise. `Monitor` and `edgefuse health check` call it.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import scipy.stats

from edgefuse.distributed.faults import Fault
from edgefuse.distributed.health.measurements import Measurement

Ends = tuple[str, str]  # the names of a link's sender and receiver

_SIGMAS = 5
_MIN_FACTOR = 2.0
_MAX_FACTOR = 8.0
_MIN_DELAY_SECONDS = 3e-3  # less added latency may be the scheduler's doing
_MIN_TREND_POINTS = 4
_MAX_FORECAST_SECONDS = 10 * 365 * 86400


@dataclass(frozen=True)
class Finding:
    fault: Fault
    workers: tuple[str, ...]  # one, the two ends of a link, or none for everything
    evidence: dict[str, Any] = field(default_factory=dict)


class Slowdown(NamedTuple):
    ratio: float
    threshold: float

    def evidence(self) -> dict[str, Any]:
        return {"slowdown": round(self.ratio, 2), "threshold": round(self.threshold, 2)}


def threshold_for(samples: Sequence[float]) -> float:
    """How many times worse than these samples a figure must be to count."""
    logs = [math.log(each) for each in samples] or [0.0]
    deviation = 1.4826 * statistics.median(abs(each - statistics.median(logs)) for each in logs)
    return min(max(math.exp(_SIGMAS * deviation), _MIN_FACTOR), _MAX_FACTOR)


def links_of(measurement: Measurement) -> dict[Ends, dict[str, Any]]:
    return {(link["from"], link["to"]): link for link in measurement["links"]}


def _link_slowdown(link: dict[str, Any], base: dict[str, Any]) -> Slowdown:
    """The worse of bandwidth and latency. Noise only ever slows a sample, so the best one is used."""
    narrower = statistics.median(base["bandwidth"]) / max(link["bandwidth"])
    usual = statistics.median(base["latency"])
    now = min(link["latency"])
    later = now / usual if now > usual + _MIN_DELAY_SECONDS else 0.0
    of_bandwidth = Slowdown(narrower, threshold_for(base["bandwidth"]))
    of_latency = Slowdown(later, threshold_for(base["latency"]))
    return max(of_bandwidth, of_latency, key=lambda each: each.ratio / each.threshold)


def _typical_ratio(slowdowns: Sequence[Slowdown]) -> float:
    return max(statistics.median_low([each.ratio for each in slowdowns] or [1]), 1)


def findings(now: Measurement, baseline: Measurement) -> list[Finding]:
    found: list[Finding] = []
    workers: dict[str, Slowdown] = {}
    links: dict[Ends, Slowdown] = {}
    for name, worker in now["workers"].items():
        if not worker["is_right"]:
            found.append(Finding(Fault.WRONG_RESULTS, (name,), {"check": "known answer"}))
        if base := baseline["workers"].get(name):
            ratio = statistics.fmean(worker["seconds"]) / statistics.fmean(base["seconds"])
            workers[name] = Slowdown(ratio, threshold_for(base["seconds"]))
    bases = links_of(baseline)
    for ends, link in links_of(now).items():
        if link["errors"] or not link["bandwidth"]:
            fault = Fault.CORRUPT_LINK if link["errors"] else Fault.CUT_LINK
            counts = {key: link[key] for key in ("errors", "messages")}
            found.append(Finding(fault, tuple(sorted(ends)), counts | {"directions": [list(ends)]}))
        elif bases.get(ends, {}).get("bandwidth"):
            links[ends] = _link_slowdown(link, bases[ends])
    if len(workers) > 1 and all(each.ratio > each.threshold for each in workers.values()):
        keys = ("mhz", "celsius", "load")
        conditions = {name: {key: own[key] for key in keys} for name, own in now["workers"].items()}
        evidence = min(workers.values()).evidence() | {"conditions": conditions}
        found.append(Finding(Fault.ALL_SLOW, (), evidence))
    elif len(links) > 2 and all(each.ratio > each.threshold for each in links.values()):
        found.append(Finding(Fault.ALL_SLOW, (), min(links.values()).evidence() | {"of": "links"}))
    slow_workers = set()
    for name, own in workers.items():
        if own.ratio / _typical_ratio([workers[other] for other in workers if other != name]) > own.threshold:
            slow_workers.add(name)
            found.append(Finding(Fault.SLOW_WORKER, (name,), own.evidence()))
    for ends, own in links.items():
        # A link is not to blame as far as the other links, or both of its workers, are slow too.
        explained = _typical_ratio([links[other] for other in links if set(other) != set(ends)])
        explained = max(explained, min(workers[name].ratio if name in workers else 1 for name in ends))
        # Nor as far as one of them is clearly slow, though its own noisy baseline may hide that.
        ratios = [workers[name].ratio for name in ends if name in workers]
        explained = max([explained, *(ratio for ratio in ratios if ratio > _MIN_FACTOR)])
        if own.ratio / explained > own.threshold and slow_workers.isdisjoint(ends):
            found.append(
                Finding(Fault.SLOW_LINK, tuple(sorted(ends)), own.evidence() | {"directions": [list(ends)]})
            )
    return _one_for_each_link(found)


def _one_for_each_link(found: list[Finding]) -> list[Finding]:
    merged: dict[object, Finding] = {}
    for each in found:
        if other := merged.get((each.fault, each.workers)):
            each.evidence["directions"] += other.evidence["directions"]
        merged[each.fault, each.workers] = each
    return list(merged.values())


@dataclass(frozen=True)
class Drift:
    sender: str
    receiver: str
    share: float  # of the baseline's bandwidth that is left
    threshold: float  # the share below which the link counts as slow
    crosses_at: float | None  # when its trend will reach that; None if it has no clear downward trend


def drifts(baseline: Measurement, later: Sequence[Measurement]) -> list[Drift]:
    """The trend is Theil and Sen's line through the logarithms, which a few busy days do not bend."""
    found = []
    runs = [(each["time"], links_of(each)) for each in (baseline, *later)]
    for ends, base in runs[0][1].items():
        samples = [(at, links.get(ends, {}).get("bandwidth")) for at, links in runs]
        points = [(at, statistics.median(rates)) for at, rates in samples if rates]
        if not base["bandwidth"]:
            continue
        times = [at - points[-1][0] for at, _ in points]
        logs = [math.log(rate / points[0][1]) for _, rate in points]
        threshold = 1 / threshold_for(base["bandwidth"])
        crosses = None
        if len(set(times)) >= _MIN_TREND_POINTS and len(set(logs)) > 1:
            line = scipy.stats.theilslopes(logs, times, method="joint")
            wait = (math.log(threshold) - line.intercept) / line.slope if line.high_slope < 0 else math.inf
            crosses = points[-1][0] + max(wait, 0) if wait < _MAX_FORECAST_SECONDS else None
        found.append(Drift(*ends, math.exp(logs[-1]), threshold, crosses))
    return found
