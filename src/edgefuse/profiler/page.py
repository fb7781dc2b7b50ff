"""A profile as one HTML page, with no script and nothing to fetch, for `Profile.save_html`."""

import re
from collections.abc import Iterable
from html import escape

from edgefuse.core.units import as_bytes
from edgefuse.profiler import roofline_plot, summary
from edgefuse.profiler.findings import Findings

_OPEN_ROWS = 20  # the rest are folded away
_MAX_ROWS = 500
_BOUND_COLUMN = 7
_PHASE_COLOURS = {
    "start-up": "#b0b0b0",
    "loading": roofline_plot.COLOURS["loading"],
    "forward": "#56b4e9",
    "backward": "#1f4e79",
    "optimiser": "#e69f00",
    "evaluation": "#4d9a52",
    "saving": "#8c6d31",
    "unexplained": "#222",
}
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
.ops :is(th, td):nth-child(2), .phases :is(th, td):nth-child(4) {
       text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 16rem }
.ops :is(th, td):nth-child(8), .phases :is(th, td):first-child { text-align: left }
.phases { margin-top: .6rem } .phases :is(th, td):nth-child(4) { width: 70%; padding-left: 1.5rem }
.key { display: inline-block; width: .7rem; height: .7rem; border-radius: .15rem; margin-right: .4rem }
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
    return f'<div class="scroll"><table class="ops">{"".join(rows)}</table></div>'


def _phase_table(found: Findings) -> str:
    rows = [_row("th", list(summary.PHASE_COLUMNS))]
    for name, *cells in summary.phase_rows(found):
        key = f'<td><span class="key" style="background: {_PHASE_COLOURS[name]}"></span>{name}</td>'
        rows.append(f"<tr>{key}{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>")
    return f'<div class="scroll"><table class="phases">{"".join(rows)}</table></div>'


def _bar(shares: Iterable[tuple[float, str]]) -> str:
    spans = (f'<span style="width: {share:.2%}; background: {colour}"></span>' for share, colour in shares)
    return f'<div class="bar">{"".join(spans)}</div>'


def _with_code(text: str) -> str:
    return re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))


def render(found: Findings, title: str) -> str:
    phases = _bar((phase.share, _PHASE_COLOURS[phase.name]) for phase in found.phases)
    bounds = _bar(
        (seconds / found.seconds, roofline_plot.COLOURS[bound])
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
<p class="verdict">{summary.run_headline(found)}</p>{phases}
{_phase_table(found)}
{"".join(f'<p class="note">{_with_code(note)}</p>' for note in found.notes)}
<h2>Advice</h2>
{f'<ol>{advice}</ol><p class="quiet">{summary.PREDICTED}.</p>' if advice else f"<p>{summary.NO_ADVICE}</p>"}
<h2>Roofline</h2>
<p class="verdict">{summary.headline(found)}</p>{bounds}
<p class="quiet">{escape(summary.method(found))}</p>
{roofline_plot.svg(found)}
<p class="quiet">Numbers are rows of the table, and area follows the share of the time. A line leads up to the op's own
roof, taken at its working set; for a sparse op that is often the rate of gathering rows, well under the slopes.
Ops that only move data stand on the left, against the rates at which each level is read.</p>
<h2>Ops</h2>
{_table(found, 0, _OPEN_ROWS, True)}{more if len(found.ops) > _OPEN_ROWS else ""}
</body></html>
"""
