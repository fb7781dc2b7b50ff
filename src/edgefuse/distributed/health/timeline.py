"""Draws a job's events as a timeline, beside the map of its links, for `edgefuse health report`."""

from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from edgefuse.core import pictures
from edgefuse.core.units import printable
from edgefuse.distributed.faults import Action, Verdict
from edgefuse.distributed.health import link_map
from edgefuse.distributed.health.events import Event

# verdict: colour, marker
_STYLES = {
    "transient": ("#e69f00", "o"),
    "permanent": ("#d55e00", "X"),
    "recovered": ("#009e73", "^"),
    "model": ("#0072b2", "D"),
    "other": ("#767676", "s"),
}


def draw(events: Sequence[Event], path: str) -> None:
    """`events` are those of one job."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(14, 6), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(4, 3))
        _timeline(left, events)
        link_map.draw(figure, right, events)
        pictures.save(figure, path)


def _place(event: Event) -> str:
    return "\nand ".join(map(printable, event["workers"])) or "all"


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
    axes.set_yticks(range(len(places)), places)
    axes.set_title("Faults; a bar lasts while a link or worker is set aside")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Line2D([], [], color=colour, marker=marker, ls="") for colour, marker in _STYLES.values()]
    axes.legend(
        keys, list(_STYLES), loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=len(keys), frameon=False
    )
