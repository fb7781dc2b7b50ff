"""A job's events as a timeline, beside a heat map of its links."""

import statistics
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from edgefuse.core.units import printable
from edgefuse.distributed.health.events import Event
from edgefuse.distributed.health.judging import links_of

# verdict: colour, marker
_STYLES = {
    "transient": ("#e69f00", "o"),
    "permanent": ("#d55e00", "X"),
    "recovered": ("#009e73", "^"),
    "model": ("#0072b2", "D"),
    "other": ("#767676", "s"),
}
_MOST_LABELS = 12  # workers, beyond which the cells are too small for text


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
    start, faults = events[0]["time"], [each for each in events if each["kind"] == "fault"]
    end, places = max(events[-1]["time"] - start, 1), list(dict.fromkeys(map(_place, faults)))
    for at, event in enumerate(faults):
        (colour, marker), row = _STYLES.get(event["verdict"], _STYLES["other"]), places.index(_place(event))
        own, seconds = (
            [each for each in faults[at + 1 :] if _place(each) == _place(event)],
            event["time"] - start,
        )
        if event["verdict"] == "permanent" and event["action"] != "none":
            until = next((each["time"] - start for each in own if each["verdict"] == "recovered"), end)
            axes.plot(
                [seconds, until], [row, row], color=colour, alpha=0.25, linewidth=9, solid_capstyle="butt"
            )
        axes.plot(seconds, row, marker, color=colour, markersize=8, clip_on=False)
        if len(own) < 6:
            text = "\n".join(
                map(printable, (f"{event['fault']}, step {event['step']}", str(event["action"])))
            )
            side, height = "right" if seconds > 0.8 * end else "left", -26 if len(own) % 2 else 8
            axes.annotate(text, (seconds, row), (0, height), textcoords="offset points", ha=side, size=8)
    if not faults:
        axes.text(0.5, 0.5, "No faults", transform=axes.transAxes, ha="center", size=14, color="#009e73")
    axes.set(
        xlim=(0, end * 1.02), ylim=(max(len(places), 1) - 0.4, -0.7), xlabel="Seconds since the job began"
    )
    axes.set_yticks(range(len(places)), [place.replace(" to ", "\nto ") for place in places])
    axes.set_title("Faults; a bar lasts while a link or worker is set aside")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Line2D([], [], color=colour, marker=marker, ls="") for colour, marker in _STYLES.values()]
    axes.legend(
        keys, list(_STYLES), loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=len(keys), frameon=False
    )


def _heat_map(figure: Figure, axes: Any, events: Sequence[Event]) -> None:
    measured = [each["evidence"] for each in events if each["kind"] in ("start", "review")]
    if not measured or len(names := list(measured[0]["workers"])) < 2:
        axes.set_axis_off()
        return
    shares, base = np.full((len(names), len(names)), np.nan), links_of(measured[0])
    notes = {
        frozenset(e["workers"]): e["fault"].split()[0]
        for e in events
        if e["kind"] == "fault" and len(e["workers"]) == 2
    }
    for ends, first in base.items():
        rates = [
            statistics.median(links_of(each)[ends]["bandwidth"] or [0])
            for each in measured
            if ends in links_of(each)
        ]
        row, column = map(names.index, ends)
        shares[row, column] = max(min(rates) / rates[0], 0.01) if first["bandwidth"] else 0.01
        note = notes.get(frozenset(ends), "")
        shares[row, column] = 0.01 if note == "cut" else shares[row, column]
        if len(names) <= _MOST_LABELS:
            text = (
                f"{min(rates) / 1e6:,.0f} of\n{rates[0] / 1e6:,.0f} MB/s"
                if min(rates) < rates[0]
                else f"{rates[0] / 1e6:,.0f} MB/s"
            )
            colour, text = (
                "white" if shares[row, column] < 0.2 else "black",
                printable(note.upper()) + f"\n{text}" * (note != "cut"),
            )
            axes.text(
                column,
                row,
                text.strip(),
                ha="center",
                va="center",
                size=9 if len(names) < 6 else 6,
                color=colour,
            )
    image = axes.imshow(shares, cmap="viridis", norm=LogNorm(0.01, 1))
    axes.set_xticks(range(len(names)), list(map(printable, names)), rotation=30, ha="right")
    out = {
        e["workers"][0]: e["action"] == "quarantined"
        for e in events
        if e["kind"] == "fault" and len(e["workers"]) == 1
    }
    axes.set_yticks(
        range(len(names)), [printable(name) + "\n(quarantined)" * out.get(name, False) for name in names]
    )
    axes.set(xlabel="To", ylabel="From", title="Each link at its worst, against the job's start")
    figure.colorbar(image, shrink=0.7, ticks=[0.01, 0.1, 0.5, 1], format=lambda value, _: f"{value:.0%}")
