"""A profile as one HTML page, with no script and nothing to fetch, for `Profile.save_html`."""

import re
from html import escape

from edgefuse.core.units import as_bytes
from edgefuse.profiler import roofline_plot, summary
from edgefuse.profiler.findings import Findings

_OPEN_ROWS = 20  # the rest are folded away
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
    colour = f' style="color: {roofline_plot.COLOURS[bound]}"' if bound else ""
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
        f'<span style="width: {seconds / found.seconds:.2%}; background: {roofline_plot.COLOURS[bound]}"></span>'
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
{roofline_plot.svg(found)}
<p class="quiet">Numbers are rows of the table, and area follows the share of the time. A line leads up to the op's own
roof, taken at its working set; for a sparse op that is often the rate of gathering rows, well under the slopes.
Ops that only move data have no point.</p>
<h2>Ops</h2>
{_table(found, 0, _OPEN_ROWS, True)}{more if len(found.ops) > _OPEN_ROWS else ""}
</body></html>
"""
