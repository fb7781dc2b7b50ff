"""Draws a job's events as a timeline, beside a heat map of its links, for `edgefuse health report`."""

import statistics
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from edgefuse.core.units import printable
from edgefuse.distributed.faults import Action, Fault, Verdict
from edgefuse.distributed.health.events import Event
from edgefuse.distributed.health.thresholds import links_of

# verdict: colour, marker
_STYLES = {
    "transient": ("#e69f00", "o"),
    "permanent": ("#d55e00", "X"),
    "recovered": ("#009e73", "^"),
    "model": ("#0072b2", "D"),
    "other": ("#767676", "s"),
}
_MAX_LABELLED_WORKERS = 12  # workers, beyond which the cells are too small for text


def draw(events: Sequence[Event], path: str) -> None:
    """`events` are those of one job."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(13, 5), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        _timeline(left, events)
        _heat_map(figure, right, events)
        figure.savefig(path, dpi=110)


def _place(event: Event) -> str:
    return printable(" to ".join(event["workers"])) or "all"


def _timeline(axes: Any, events: Sequence[Event]) -> None:
    faults = [each for each in events if each["kind"] == "fault"]
    places = list(dict.fromkeys(map(_place, faults)))
    start = events[0]["time"]
    end = max(events[-1]["time"] - start, 1)
    for at, event in enumerate(faults):
        colour, marker = _STYLES.get(event["verdict"], _STYLES["other"])
        row = places.index(_place(event))
        own = [each for each in faults[at + 1 :] if _place(each) == _place(event)]
        seconds = event["time"] - start
        if event["verdict"] == Verdict.PERMANENT and event["action"] != Action.NONE:
            until = next((each["time"] - start for each in own if each["verdict"] == Verdict.RECOVERED), end)
            axes.hlines(row, seconds, until, color=colour, alpha=0.25, linewidth=9)
        axes.plot(seconds, row, marker, color=colour, markersize=8, clip_on=False)
        if len(own) < 6:
            lines = (f"{event['fault']}, step {event['step']}", str(event["action"]))
            text = "\n".join(map(printable, lines))
            side = "right" if seconds > 0.8 * end else "left"
            height = -26 if len(own) % 2 else 8
            axes.annotate(text, (seconds, row), (0, height), textcoords="offset points", ha=side, size=8)
    if not faults:
        axes.text(0.5, 0.5, "No faults", transform=axes.transAxes, ha="center", size=14, color="#009e73")
    axes.set(xlim=(0, end * 1.02), ylim=(max(len(places), 1) - 0.4, -0.7))
    axes.set_xlabel("Seconds since the job began")
    axes.set_yticks(range(len(places)), [place.replace(" to ", "\nto ") for place in places])
    axes.set_title("Faults; a bar lasts while a link or worker is set aside")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Line2D([], [], color=colour, marker=marker, ls="") for colour, marker in _STYLES.values()]
    axes.legend(
        keys, list(_STYLES), loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=len(keys), frameon=False
    )


def _cell_text(fault: str, rates: Sequence[float]) -> str:
    lines = [printable(fault.partition(" ")[0].upper())]
    if fault != Fault.CUT_LINK:
        if min(rates) < rates[0]:
            lines.append(f"{min(rates) / 1e6:,.0f} of")
        lines.append(f"{rates[0] / 1e6:,.0f} MB/s")
    return "\n".join(lines).strip()


def _heat_map(figure: Figure, axes: Any, events: Sequence[Event]) -> None:
    measured = [each["evidence"] for each in events if each["kind"] in ("start", "review")]
    if not measured or len(names := list(measured[0]["workers"])) < 2:
        axes.set_axis_off()
        return
    shares = np.full((len(names), len(names)), np.nan)
    faults = [each for each in events if each["kind"] == "fault"]
    link_faults = {frozenset(each["workers"]): each["fault"] for each in faults if len(each["workers"]) == 2}
    for ends, first in links_of(measured[0]).items():
        links = [each[ends] for each in map(links_of, measured) if ends in each]
        rates = [statistics.median(link["bandwidth"] or [0]) for link in links]
        row, column = map(names.index, ends)
        fault = link_faults.get(frozenset(ends), "")
        has_rate = first["bandwidth"] and fault != Fault.CUT_LINK
        shares[row, column] = max(min(rates) / rates[0], 0.01) if has_rate else 0.01
        if len(names) <= _MAX_LABELLED_WORKERS:
            colour = "white" if shares[row, column] < 0.2 else "black"
            size = 9 if len(names) < 6 else 6
            text = _cell_text(fault, rates)
            axes.text(column, row, text, ha="center", va="center", size=size, color=colour)
    image = axes.imshow(shares, cmap="viridis", norm=LogNorm(0.01, 1))
    axes.set_xticks(range(len(names)), list(map(printable, names)), rotation=30, ha="right")
    actions = {each["workers"][0]: each["action"] for each in faults if len(each["workers"]) == 1}
    marks = {name: "\n(quarantined)" for name, action in actions.items() if action == Action.QUARANTINED}
    axes.set_yticks(range(len(names)), [printable(name) + marks.get(name, "") for name in names])
    axes.set(xlabel="To", ylabel="From", title="Each link at its worst, against the job's start")
    figure.colorbar(image, shrink=0.7, ticks=[0.01, 0.1, 0.5, 1], format=lambda value, _: f"{value:.0%}")
