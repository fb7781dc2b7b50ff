"""A profile as one HTML page, with no script and nothing to fetch, for `Profile.save_html`."""

import functools
import io
import math
import re
from html import escape
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from edgefuse.core.units import as_bytes
from edgefuse.profiler import summary
from edgefuse.profiler.findings import Findings

_COLOURS = {"compute": "#0072b2", "memory": "#d55e00", "network": "#009e73", "overhead": "#767676"}
_OPEN_ROWS = 20  # the rest are folded away, and have no point in the plot
_MAX_ROWS = 500
_BOUND_COLUMN = 7
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 66rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
.verdict { font-size: 1.15rem; margin: .5rem 0 } .quiet { color: #595959; font-size: .9rem }
.bar { display: flex; height: .8rem; border-radius: .2rem; overflow: hidden }
.note { background: #fff6dd; padding: .4rem .8rem } li { margin: .5rem 0 }
code { background: #f0f0f0; padding: .1rem .3rem; border-radius: .2rem }
svg { width: 100%; height: auto } .scroll { overflow-x: auto } summary { cursor: pointer; margin: .6rem 0 }
table { border-collapse: collapse; width: 100%; font-size: .87rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #e4e4e4; text-align: right; white-space: nowrap }
:is(th, td):nth-child(2) { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 16rem }
:is(th, td):nth-child(8) { text-align: left }
"""


def _row(tag: str, cells: list[str], bound: str = "") -> str:
    colour = f' style="color: {_COLOURS[bound]}"' if bound else ""
    styles = [colour if at == _BOUND_COLUMN else "" for at in range(len(cells))]
    row = "".join(f"<{tag}{style}>{escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
    return f"<tr>{row}</tr>"


def _table(found: Findings, start: int, stop: int, remainder: bool) -> str:
    rows = [_row("th", ["", *summary.COLUMNS, "Working set", "Calls"])]
    for rank, op in enumerate(found.ops[start:stop], start + 1):
        extras = [
            as_bytes(op.working_set) if op.working_set else "",
            f"{op.calls:,.0f}" if op.calls > 0.995 else f"{op.calls:.2f}",
        ]
        rows.append(_row("td", [str(rank), *summary.cells(op), *extras], op.bound))
    rows += [
        _row("td", ["", *cells, "", ""], cells[-1]) for cells in summary.remainder(found, stop) if remainder
    ]
    return f'<div class="scroll"><table>{"".join(rows)}</table></div>'


def _with_code(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def render(found: Findings, title: str) -> str:
    bar = "".join(
        f'<span style="width: {seconds / found.seconds:.2%}; background: {_COLOURS[bound]}"></span>'
        for bound, seconds in sorted(found.seconds_by_bound.items(), key=lambda pair: -pair[1])
    )
    advice = "".join(
        f"<li><b>{summary.gain(item)}.</b> {escape(item.finding)}.<br>{_with_code(item.change)}.</li>"
        for item in found.advice
    )
    more = (
        f"<details><summary>The smaller ops</summary>{_table(found, _OPEN_ROWS, _MAX_ROWS, False)}</details>"
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
<p class="verdict">{summary.headline(found)}</p><div class="bar">{bar}</div>
<p class="quiet">{escape(summary.method(found))}</p>
{"".join(f'<p class="note">{_with_code(note)}</p>' for note in found.notes)}
<h2>Advice</h2>
{f'<ol>{advice}</ol><p class="quiet">{summary.PREDICTED}.</p>' if advice else f"<p>{summary.NO_ADVICE}</p>"}
<h2>Roofline</h2>
{_roofline_svg(found)}
<p class="quiet">Numbers are rows of the table, and area follows the share of the time. A line leads up to the op's own
roof, taken at its working set; for a sparse op that is often the rate of gathering rows, well under the slopes.
Ops that only move data have no point.</p>
<h2>Ops</h2>
{_table(found, 0, _OPEN_ROWS, True)}{more if len(found.ops) > _OPEN_ROWS else ""}
</body></html>
"""


def _roofline_svg(found: Findings) -> str:
    """Points are numbered as the table's rows. The plot holds no text from the user's program."""
    points = [
        (rank, op, op.flops / op.bytes, op.flops / op.seconds / 1e9)
        for rank, op in enumerate(found.ops[:_OPEN_ROWS], 1)
        if op.flops and op.bytes and op.share >= summary.MIN_SHOWN_SHARE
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
        rate, last = level["bandwidth"], level is levels[-1]
        axes.plot(
            [left, peak / rate], [left * rate, peak], color="#222" if last else "#aaa", lw=1.5 if last else 1
        )
        x = max(left, bottom / rate) * 1.1 * (2.6 ** (at % 2) if not last else 1)
        style: dict[str, Any] = {
            "rotation": math.degrees(math.atan(rate)),
            "transform_rotates_text": True,
            "rotation_mode": "anchor",
        }
        axes.text(x, x * rate * 1.08, f"{level['name']}, {rate:,.0f} GB/s", size=8, color="#444", **style)
    for at, (rank, op, x, y) in enumerate(points):
        colour = _COLOURS[op.bound]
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
    key = functools.partial(Line2D, [], [], marker="o", linestyle="", color="#444")
    used = [bound for bound in _COLOURS if any(op.bound == bound for _, op, *_ in points)]
    keys = [key(color=_COLOURS[bound], label=f"{bound}-bound") for bound in used]
    keys += [key(markerfacecolor="white", label="backward"), key(marker="_", label="the op's own roof")]
    axes.legend(handles=keys, loc="lower right", frameon=False, fontsize=9)

    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "path", "svg.hashsalt": "edgefuse"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
