"""The map of a job's links and workers in `edgefuse health report`: a cell for each direction, at its worst.

A fault has a colour and a pattern of its own, outside the scale of bandwidths, so none can pass for a fast link.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from edgefuse.core.units import printable
from edgefuse.distributed.faults import Action, Fault, Verdict
from edgefuse.distributed.health.events import Event, directions_of
from edgefuse.distributed.health.measurements import Measurement
from edgefuse.distributed.health.thresholds import Ends, links_of

_MAX_LABELLED_WORKERS = 8  # beyond which the cells are too small for text
_MIN_SHARE = 0.01
_MAX_SLOW_SHARE = 0.5  # no threshold is higher
# Up to a halving the bandwidth is within noise, and the colour stays pale.
_SHARES = LinearSegmentedColormap.from_list("shares", [(0, "#e08214"), (0.8, "#fee0b6"), (1, "#e5f5e0")])
_NORM = LogNorm(_MIN_SHARE, 1, clip=True)


@dataclass(frozen=True)
class _Look:
    colour: str
    hatch: str
    hatch_colour: str
    text_colour: str = "white"


# The gravest comes first.
_LOOKS = {
    "dead worker": _Look("#5a5a5a", "//", "#8c8c8c"),
    "cut link": _Look("#000000", "xx", "#707070"),
    "corrupt link": _Look("#b0126b", "..", "#f1b6da"),
    "faulty worker": _Look("#542788", "\\\\", "#998ec3"),
    "slow": _Look("#f4a640", "--", "#b35806", "black"),
}
_OF_FAULTS = {
    Fault.DEAD_WORKER: "dead worker",
    Fault.CUT_LINK: "cut link",
    Fault.CORRUPT_LINK: "corrupt link",
    Fault.SLOW_LINK: "slow",
    Fault.SLOW_WORKER: "slow",
}


@dataclass(frozen=True)
class Cell:
    """A direction of a link, or on the diagonal a worker."""

    state: str = ""  # a key of `_LOOKS`, or "" if it was healthy
    text: str = ""
    share: float = 1.0  # of its bandwidth at the start


def _rate_text(rates: Sequence[float]) -> str:
    def megabytes(rate: float) -> str:
        return f"{rate / 1e6:,.{int(rate < 1e7)}f}"

    if not rates:
        return ""
    first = f"{megabytes(rates[0])} MB/s"
    return first if min(rates) == rates[0] else f"{megabytes(min(rates))} of\n{first}"


def _directions(fault: Event, events: Sequence[Event], cells: dict[Ends, Cell]) -> list[Ends]:
    """An event of the first release does not name them, but the job's counts and measurements may."""
    both = list(itertools.permutations(fault["workers"], 2))
    found = directions_of(fault)
    if not found and fault["fault"] == Fault.CORRUPT_LINK:
        counted = (each["evidence"] for each in events if each["kind"] in ("start", "review", "traffic"))
        damaged = {ends for each in counted for ends, link in links_of(each).items() if link["errors"]}
        found = [ends for ends in both if ends in damaged]
    elif not found and fault["fault"] == Fault.SLOW_LINK:
        found = [ends for ends in both if ends in cells and cells[ends].share < _MAX_SLOW_SHARE]
    return found or both


def cells_of(events: Sequence[Event], measured: Sequence[Measurement]) -> dict[Ends, Cell]:
    """By sender and receiver."""
    cells = {(name, name): Cell() for name in measured[0]["workers"]}
    rates: dict[Ends, list[float]] = {}
    for measurement in measured:
        for ends, link in links_of(measurement).items():
            rates.setdefault(ends, []).extend(
                [statistics.median(link["bandwidth"])] if link["bandwidth"] else []
            )
    for ends, own in rates.items():
        cells[ends] = Cell("", _rate_text(own), min(own) / own[0]) if own else Cell("cut link", "CUT")

    def mark(ends: Ends, state: str, *lines: str) -> None:
        order = [*_LOOKS, ""]
        if ends in cells and order.index(state) <= order.index(cells[ends].state):
            cells[ends] = replace(
                cells[ends], state=state, text="\n".join(map(printable, filter(None, lines)))
            )

    faults = [each for each in events if each["kind"] == "fault" and each["workers"]]
    for fault in (each for each in faults if each["verdict"] != Verdict.RECOVERED):
        workers = fault["workers"]
        state = _OF_FAULTS.get(fault["fault"], "faulty worker")
        title = fault["fault"].removesuffix(" link").removesuffix(" worker").upper().replace(" ", "\n")
        last = [each for each in faults if (each["workers"], each["fault"]) == (workers, fault["fault"])][-1]
        outcome = "" if last["verdict"] == Verdict.PERMANENT else str(last["verdict"])
        if len(workers) == 2:
            for ends in _directions(fault, events, cells):
                speed = _rate_text(rates.get(ends, ())) if state == "slow" else ""
                mark(ends, state, title, *speed.split("\n"), outcome)
            continue
        mark((workers[0], workers[0]), state, *title.split("\n"), outcome)
        if (
            fault["action"] == Action.QUARANTINED
        ):  # its links are out with it, unless they have a fault of their own
            for ends in [ends for ends in rates if workers[0] in ends and not cells[ends].state]:
                mark(ends, state, "worker", "dead" if state == "dead worker" else "out")
    return cells


def draw(figure: Figure, axes: Any, events: Sequence[Event]) -> None:
    measured = [each["evidence"] for each in events if each["kind"] in ("start", "review")]
    if not measured or len(names := list(measured[0]["workers"])) < 2:
        axes.set_axis_off()
        return
    for ends, cell in cells_of(events, measured).items():
        row, column = map(names.index, ends)
        look = _LOOKS.get(cell.state)
        corner = (column - 0.5, row - 0.5)
        plain = "white" if row == column else _SHARES(_NORM(max(cell.share, _MIN_SHARE)))
        axes.add_patch(Rectangle(corner, 1, 1, **(_style(look) if look else {"facecolor": plain})))
        axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="white", linewidth=1.5, zorder=2))
        if len(names) <= _MAX_LABELLED_WORKERS and cell.text:
            box = {"facecolor": look.colour, "edgecolor": "none", "pad": 1.5} if look else None
            colour = look.text_colour if look else "black"
            size = min(9, 34 / len(names))
            axes.text(column, row, cell.text, ha="center", va="center", size=size, color=colour, bbox=box)
    labels = list(map(printable, names))
    size = min(9, 220 / len(names))
    axes.set_xticks(range(len(names)), labels, rotation=30 if len(names) < 10 else 90, ha="right", size=size)
    axes.set_yticks(range(len(names)), labels, size=size)
    axes.set(
        xlim=(-0.5, len(names) - 0.5),
        ylim=(len(names) - 0.5, -0.5),
        aspect="equal",
        xlabel="To",
        ylabel="From",
    )
    axes.set_title("Each link at its worst; workers are on the diagonal")
    bar = figure.colorbar(ScalarMappable(_NORM, _SHARES), ax=axes, shrink=0.7, ticks=[0.01, 0.1, 0.5, 1])
    bar.set_ticklabels(["1%", "10%", "50%", "100%"])
    bar.set_label("Bandwidth, against the job's start")
    keys = [Patch(label=name, **_style(look)) for name, look in _LOOKS.items()]
    figure.legend(handles=keys, loc="outside lower right", ncols=len(keys), frameon=False, handleheight=1.6)


def _style(look: _Look) -> dict[str, Any]:
    return {"facecolor": look.colour, "hatch": look.hatch, "edgecolor": look.hatch_colour, "linewidth": 0}
