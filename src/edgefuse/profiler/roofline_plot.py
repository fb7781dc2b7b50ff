"""The roofline plot of the HTML page, as SVG."""

import io
import math
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from edgefuse.profiler.findings import Findings
from edgefuse.profiler.summary import MIN_SHOWN_SHARE

COLOURS = {"compute": "#0072b2", "memory": "#d55e00", "network": "#009e73", "overhead": "#767676"}
_MAX_POINTS = 20


def svg(found: Findings) -> str:
    """Points are numbered as the table's rows. The plot holds no text from the user's program."""
    points = [
        (rank, op, op.flops / op.bytes, op.flops / op.seconds / 1e9)
        for rank, op in enumerate(found.ops[:_MAX_POINTS], 1)
        if op.flops and op.bytes and op.share >= MIN_SHOWN_SHARE
    ]
    peak = found.machine["peak_flops"] / 1e9
    levels = found.machine["levels"]
    ridge = peak / levels[-1]["bandwidth"] if levels else 1
    left = min([ridge / 64, *(x / 2 for _, _, x, _ in points)])
    right = max([ridge * 8, *(x * 2 for _, _, x, _ in points)])
    bottom = min([peak / 200, *(y / 2 for *_, y in points)])

    figure = Figure(figsize=(9.6, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(bottom, peak * 2.2))
    axes.set(xlabel="FLOPs per byte, each tensor counted once", ylabel="GFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.plot([peak / levels[0]["bandwidth"] if levels else left, right], [peak, peak], color="#222")
    axes.text(right, peak * 1.08, f"{found.machine['dtype']} peak, {peak:,.0f} GFLOP/s", ha="right", size=9)
    for at, level in enumerate(levels):
        rate = level["bandwidth"]
        last = level is levels[-1]
        line: dict[str, Any] = (
            {"color": "#222", "linewidth": 1.5} if last else {"color": "#aaa", "linewidth": 1}
        )
        axes.plot([left, peak / rate], [left * rate, peak], **line)
        x = max(left, bottom / rate) * 1.1 * (2.6 ** (at % 2) if not last else 1)
        style: dict[str, Any] = {
            "rotation": math.degrees(math.atan(rate)),
            "transform_rotates_text": True,
            "rotation_mode": "anchor",
        }
        axes.text(x, x * rate * 1.08, f"{level['name']}, {rate:,.0f} GB/s", size=8, color="#444", **style)
    for at, (rank, op, x, y) in enumerate(points):
        colour = COLOURS[op.bound]
        if op.of_roof:
            axes.plot(
                [x, x], [y, y / op.of_roof], color=colour, linewidth=0.8, alpha=0.7, marker="_", markevery=[1]
            )
        face = colour if op.phase == "forward" else "white"
        axes.scatter(x, y, 130 + 900 * op.share, face, edgecolors=colour, linewidths=1.5, zorder=30 - rank)
        covers = sum(
            math.hypot(2 * math.log(x / other_x, right / left), math.log(y / other_y, peak / bottom)) < 0.035
            for *_, other_x, other_y in points[:at]
        )
        ink = "white" if op.phase == "forward" and not covers else colour
        beside = (6 + 12 * covers if covers else 0, 0)  # a covered point has its number beside it
        place: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "va": "center_baseline"}
        axes.annotate(str(rank), (x, y), beside, size=7.5, color=ink, zorder=30.5 - rank, **place)
    used = [bound for bound in COLOURS if any(op.bound == bound for _, op, *_ in points)]
    keys = [
        Line2D([], [], marker="o", linestyle="", color=COLOURS[bound], label=f"{bound}-bound")
        for bound in used
    ]
    keys.append(
        Line2D([], [], marker="o", linestyle="", color="#444", markerfacecolor="white", label="backward")
    )
    keys.append(Line2D([], [], marker="_", linestyle="", color="#444", label="the op's own roof"))
    axes.legend(handles=keys, loc="lower right", frameon=False, fontsize=9)

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "path", "svg.hashsalt": "edgefuse"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
