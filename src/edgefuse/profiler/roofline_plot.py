"""The roofline plot of the HTML page, as SVG. It holds no text from the user's program."""

import io
import math
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from edgefuse.profiler import point_labels
from edgefuse.profiler.findings import Findings
from edgefuse.profiler.point_labels import Disc
from edgefuse.profiler.roofline import Op
from edgefuse.profiler.summary import MIN_SHOWN_SHARE

COLOURS = {
    "compute": "#0072b2",
    "memory": "#d55e00",
    "network": "#009e73",
    "overhead": "#767676",
    "loading": "#a8487f",
}
_MIN_POINTS = 20  # beyond so many, only costly ops are drawn
_COSTLY_SHARE = 0.015
_MIN_GIGABYTES_A_SECOND = 0.01
_DASHES = (":", "-.", "--")
_POINTS_AN_INCH = 72


class _Point(NamedTuple):
    rank: int  # its row in the table
    op: Op
    x: float
    y: float

    @property
    def radius(self) -> float:
        return math.sqrt(42 + 230 * self.op.share)


def _level_style(levels: list[dict[str, Any]], at: int) -> dict[str, Any]:
    if levels[at]["bytes"] is None:
        return {"color": "#222", "linewidth": 1.5}
    return {"color": "#999", "linewidth": 1, "linestyle": _DASHES[at % len(_DASHES)]}


def _draw_roofline(axes: Axes, found: Findings, ops: list[tuple[int, Op]]) -> list[_Point]:
    points = [_Point(rank, op, op.flops / op.bytes, op.flops / op.seconds / 1e9) for rank, op in ops]
    peak = found.machine["peak_flops"] / 1e9
    levels = found.machine["levels"]
    ridge = peak / levels[-1]["bandwidth"] if levels else 1
    left = min([ridge / 64, *(point.x / 2 for point in points)])
    right = max([ridge * 8, *(point.x * 2 for point in points)])
    bottom = min([peak / 200, *(point.y / 2.5 for point in points)])
    top = 2.2 * max([peak, *(point.y for point in points)])
    axes.set(xlim=(left, right), ylim=(bottom, top), xscale="log")
    axes.set(xlabel="FLOPs per byte, each tensor counted once", ylabel="GFLOP/s")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.plot([peak / levels[0]["bandwidth"] if levels else left, right], [peak, peak], color="#222")
    axes.set_title(f"The {found.machine['dtype']} peak is {peak:,.0f} GFLOP/s", size=9, loc="right")
    for at, level in enumerate(levels):
        rate = level["bandwidth"]
        axes.plot([left, peak / rate], [left * rate, peak], **_level_style(levels, at))
    return points


def _rate_of(op: Op) -> float:
    """In GB/s, or 0 if it is so low that it would squeeze all other points together."""
    rate = op.bytes / op.seconds / 1e9
    return rate if rate >= _MIN_GIGABYTES_A_SECOND else 0


def _draw_movers(axes: Axes, found: Findings, ops: list[tuple[int, Op]]) -> list[_Point]:
    """Ops without FLOPs stand side by side. Those without bytes either, such as a wait, lie along the bottom."""
    levels = found.machine["levels"]
    rates = [rate for _, op in ops if (rate := _rate_of(op))]
    roofs = [level["bandwidth"] for level in levels]
    floor = min([1, *rates, *roofs]) / 4
    axes.set(xlim=(-0.2, len(ops) + 0.2), ylim=(floor / 2, 2.2 * max([1, *rates, *roofs])), xticks=[])
    axes.set(xlabel="No arithmetic", ylabel="GB/s")
    for at, level in enumerate(levels):
        axes.axhline(level["bandwidth"], **_level_style(levels, at))
    if len(rates) < len(ops):
        axes.axhspan(floor / 2, floor * 1.8, color="#eee", zorder=0)
        axes.set_xlabel("No arithmetic; on the grey\nband, few bytes or none")
    return [_Point(rank, op, at + 0.5, _rate_of(op) or floor) for at, (rank, op) in enumerate(ops)]


def _draw_points(axes: Axes, points: list[_Point]) -> None:
    """The layout must be final, since the labels are placed by lengths on the page."""
    frame = axes.get_window_extent()
    scale = _POINTS_AN_INCH / axes.figure.dpi
    places = ((axes.transData.transform((each.x, each.y)) - frame.min) * scale for each in points)
    discs = [Disc(x, y, point.radius) for (x, y), point in zip(places, points, strict=True)]
    labels = point_labels.place(discs, frame.width * scale, frame.height * scale)
    for point, disc, label in zip(points, discs, labels, strict=True):
        rank, op, x, y = point
        colour = COLOURS[op.bound]
        if op.of_roof:
            axes.plot(
                [x, x], [y, y / op.of_roof], color=colour, linewidth=0.8, alpha=0.6, marker="_", markevery=[1]
            )
        is_filled = op.phase not in ("backward", "recomputed")
        area = (2 * point.radius) ** 2
        face = colour if is_filled else "white"
        edge = "white" if is_filled else colour
        axes.scatter(x, y, area, face, edgecolors=edge, linewidths=1.2, zorder=4 - rank / 1000)
        offset = (label.x - disc.x, label.y - disc.y)
        style: dict[str, Any] = {"size": 7.5, "ha": "center", "va": "center_baseline", "zorder": 5}
        if any(offset):
            style["arrowprops"] = {
                "arrowstyle": "-",
                "color": "#222",
                "linewidth": 0.5,
                "shrinkA": 0,
                "shrinkB": point.radius,
            }
            style["bbox"] = {"boxstyle": "round,pad=0.08", "facecolor": "white", "edgecolor": "none"}
        ink = "white" if is_filled and not any(offset) else colour
        axes.annotate(str(rank), (x, y), offset, textcoords="offset points", color=ink, **style)


def _legend(found: Findings, ops: list[tuple[int, Op]]) -> list[Line2D]:
    dot: dict[str, Any] = {"marker": "o", "linestyle": ""}
    used = [bound for bound in COLOURS if any(op.bound == bound for _, op in ops)]
    levels = found.machine["levels"]
    return [
        *(Line2D([], [], color=COLOURS[bound], label=f"{bound}-bound", **dot) for bound in used),
        Line2D([], [], color="#444", markerfacecolor="white", label="backward", **dot),
        Line2D([], [], marker="_", linestyle="", color="#444", label="the op's own roof"),
        *(
            Line2D(
                [], [], label=f"{level['name']}, {level['bandwidth']:,.0f} GB/s", **_level_style(levels, at)
            )
            for at, level in enumerate(levels)
        ),
    ]


def draw(found: Findings) -> Figure:
    ops = [
        (rank, op)
        for rank, op in enumerate(found.ops, 1)
        if op.share >= (MIN_SHOWN_SHARE if rank <= _MIN_POINTS else _COSTLY_SHARE)
    ]
    computing = [(rank, op) for rank, op in ops if op.flops and op.bytes]
    moving = [(rank, op) for rank, op in ops if not (op.flops and op.bytes)]
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    widths = [min(1.5 + 0.12 * len(moving), 3.5), 7] if moving else [1]
    panels = list(figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    for axes in panels:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    points = {panels[-1]: _draw_roofline(panels[-1], found, computing)}
    if moving:
        points[panels[0]] = _draw_movers(panels[0], found, moving)
    figure.legend(handles=_legend(found, ops), loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, each in points.items():
        _draw_points(axes, each)
    return figure


def svg(found: Findings) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "path", "svg.hashsalt": "edgefuse"}):
        draw(found).savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
