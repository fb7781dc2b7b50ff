"""A measurement against a baseline: a bad link, a bad worker, or everything at once. Thresholds follow its noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import scipy.stats

from edgefuse.distributed.health.measuring import Measurement

_SIGMAS, _LEAST_FACTOR, _MOST_FACTOR = 5, 2.0, 8.0
_LEAST_DELAY = 3e-3  # more latency than this is no scheduler's doing
_FEWEST_POINTS, _FURTHEST_YEARS = 4, 10


@dataclass(frozen=True)
class Finding:
    fault: str
    workers: tuple[str, ...]  # one, the two ends of a link, or none for everything
    evidence: dict[str, Any] = field(default_factory=dict)


def factor(samples: Sequence[float]) -> float:
    """How many times worse than these a figure must be to count."""
    logs = [math.log(each) for each in samples] or [0.0]
    spread = 1.4826 * statistics.median(abs(each - statistics.median(logs)) for each in logs)
    return min(max(math.exp(_SIGMAS * spread), _LEAST_FACTOR), _MOST_FACTOR)


def links_of(measurement: Measurement) -> dict[tuple[str, str], dict[str, Any]]:
    return {(link["from"], link["to"]): link for link in measurement["links"]}


def _slowdown(link: dict[str, Any], base: dict[str, Any]) -> tuple[float, float]:
    """And its threshold. Noise only ever slows a sample, so the best one is judged."""
    narrower = statistics.median(base["bandwidth"]) / max(link["bandwidth"])
    usual, now = statistics.median(base["latency"]), min(link["latency"])
    later = now / usual if now > usual + _LEAST_DELAY else 0.0
    return max(
        (narrower, factor(base["bandwidth"])),
        (later, factor(base["latency"])),
        key=lambda pair: pair[0] / pair[1],
    )


def _beside_the_others(ratios: dict[Any, tuple[float, float]], others: Sequence[Any]) -> float:
    return max(statistics.median_low([ratios[each][0] for each in others] or [1]), 1)


def findings(now: Measurement, baseline: Measurement) -> list[Finding]:
    found, bases = list[Finding](), links_of(baseline)
    workers, links = dict[str, tuple[float, float]](), dict[tuple[str, str], tuple[float, float]]()
    for name, worker in now["workers"].items():
        if not worker["is_right"]:
            found.append(Finding("wrong results", (name,), {"check": "known answer"}))
        if base := baseline["workers"].get(name):
            workers[name] = (
                statistics.fmean(worker["seconds"]) / statistics.fmean(base["seconds"]),
                factor(base["seconds"]),
            )
    for ends, link in links_of(now).items():
        if link["errors"] or not link["bandwidth"]:
            counts = {name: link[name] for name in ("errors", "messages")}
            found.append(
                Finding("corrupt link" if link["errors"] else "cut link", tuple(sorted(ends)), counts)
            )
        elif bases.get(ends, {}).get("bandwidth"):
            links[ends] = _slowdown(link, bases[ends])

    def evidence(ratio: float, threshold: float) -> dict[str, float]:
        return {"slowdown": round(ratio, 2), "threshold": round(threshold, 2)}

    if len(workers) > 1 and all(ratio > limit for ratio, limit in workers.values()):
        conditions = {
            name: {key: own[key] for key in ("mhz", "celsius", "load")}
            for name, own in now["workers"].items()
        }
        found.append(Finding("all slow", (), evidence(*min(workers.values())) | {"conditions": conditions}))
    elif len(links) > 2 and all(ratio > limit for ratio, limit in links.values()):
        found.append(Finding("all slow", (), evidence(*min(links.values())) | {"of": "links"}))
    for name, (ratio, limit) in workers.items():
        if ratio / _beside_the_others(workers, [other for other in workers if other != name]) > limit:
            found.append(Finding("slow worker", (name,), evidence(ratio, limit)))
    slow = {name for each in found if each.fault == "slow worker" for name in each.workers}
    for ends, (ratio, limit) in links.items():
        excuse = _beside_the_others(links, [other for other in links if set(other) != set(ends)])
        excuse = max(excuse, min(workers.get(name, (1,))[0] for name in ends))
        if ratio / excuse > limit and slow.isdisjoint(ends):
            found.append(Finding("slow link", tuple(sorted(ends)), evidence(ratio, limit)))
    return list({(each.fault, each.workers): each for each in found}.values())


@dataclass(frozen=True)
class Drift:
    sender: str
    receiver: str
    share: float  # of the baseline's bandwidth that is left
    threshold: float  # the same
    crosses_at: float | None  # when its trend will reach that; None if it has no clear downward trend


def drifts(baseline: Measurement, later: Sequence[Measurement]) -> list[Drift]:
    """The trend is Theil and Sen's line through the logarithms, which a few busy days do not bend."""
    found, runs = [], [(each["time"], links_of(each)) for each in (baseline, *later)]
    for ends, base in runs[0][1].items():
        points = [
            (at, statistics.median(links[ends]["bandwidth"]))
            for at, links in runs
            if links.get(ends, {}).get("bandwidth")
        ]
        if not base["bandwidth"]:
            continue
        times, logs = (
            [at - points[-1][0] for at, _ in points],
            [math.log(rate / points[0][1]) for _, rate in points],
        )
        threshold, crosses = 1 / factor(base["bandwidth"]), None
        if len(set(times)) >= _FEWEST_POINTS and len(set(logs)) > 1:
            line = scipy.stats.theilslopes(logs, times, method="joint")
            wait = (math.log(threshold) - line.intercept) / line.slope if line.high_slope < 0 else math.inf
            crosses = points[-1][0] + max(wait, 0) if wait < _FURTHEST_YEARS * 365 * 86400 else None
        found.append(Drift(*ends, math.exp(logs[-1]), threshold, crosses))
    return found
