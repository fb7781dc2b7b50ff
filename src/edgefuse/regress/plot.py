"""The plot of `edgefuse regress`: each phase's seconds before and after, by size, and how much it changed."""

import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from edgefuse.core import pictures
from edgefuse.core.units import printable
from edgefuse.regress.comparison import Comparison
from edgefuse.regress.effects import Effect, seconds
from edgefuse.regress.inside.phases import PASSES
from edgefuse.regress.record import TOTAL, Record
from edgefuse.regress.suspects import PHASES

_COMPILER_PHASES = [phase for phase in PHASES if phase not in PASSES]
_COLOURS = dict(zip(_COMPILER_PHASES, colormaps["tab10"]([0, 1, 2, 3, 4, 5, 9, 8, 6, 0, 7]), strict=True))
_COLOURS |= zip(PASSES, colormaps["tab20"]([1, 5, 13, 17, 19]), strict=True)
_COLOURS["C++"] = np.array([0.1, 0.2, 0.4, 1])


def draw(before: Record, after: Record, found: Comparison, title: str, path: Path) -> None:
    cases = sorted({*before.cases, *after.cases})
    workloads = list(dict.fromkeys(workload for workload, _ in cases))
    figure = Figure(figsize=(11, 0.8 + 3.3 * len(workloads)), layout="constrained")
    figure.suptitle(textwrap.fill(printable(title), 110), parse_math=False)
    grid = figure.subplots(len(workloads), 2 if found.effects else 1, squeeze=False)
    for workload, (bars, *rest) in zip(workloads, grid, strict=True):
        sizes = [size for name, size in cases if name == workload]
        _bars(bars, before, after, workload, sizes)
        for lines in rest:
            _lines(lines, [each for each in found.effects if each.workload == workload], sizes)
    legend: dict[str, Any] = {}
    for axes in figure.axes:
        legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    names = _in_order(legend)
    handles = [legend[name] for name in names]
    for text in figure.legend(handles, names, loc="outside right center").get_texts():
        text.set_parse_math(False)
    pictures.save(figure, path)


def _in_order(names: Collection[str]) -> list[str]:
    """The known phases as they run, and then any other names."""
    return [*(phase for phase in PHASES if phase in names), *sorted(set(names) - PHASES.keys())]


def _bars(axes: Axes, before: Record, after: Record, workload: str, sizes: list[int]) -> None:
    bars = [
        (record.of(workload, size), at + side)
        for at, size in enumerate(sizes)
        for record, side in ((before, -0.2), (after, 0.2))
    ]
    present = {phase for samples, _ in bars for each in samples for phase in each.wall}
    bottom = np.zeros(len(bars))
    places = [place for _, place in bars]
    for phase in _in_order(present):
        heights = [np.median(seconds(samples, phase)) if samples else 0 for samples, _ in bars]
        axes.bar(places, heights, 0.36, bottom, label=printable(phase), color=_COLOURS.get(phase))
        bottom = bottom + heights
    axes.set_xticks(places, ["before", "after"] * len(sizes), minor=True, fontsize=8)
    axes.set_xticks(range(len(sizes)), [f"\nsize {size}" for size in sizes])
    axes.tick_params(axis="x", length=0, which="both")
    axes.set_ylim(0, max(bottom.max(), 1e-9) * 1.05)
    axes.set_ylabel("seconds")
    axes.set_title(printable(workload), parse_math=False, loc="left")


def _lines(axes: Axes, effects: list[Effect], sizes: list[int]) -> None:
    shown = list(dict.fromkeys(e.phase for e in effects if e.is_real or e.before > 0.03 * e.whole))
    for at, phase in enumerate(shown):
        mine = [each for each in effects if each.phase == phase]
        places = [sizes.index(each.size) + (at - len(shown) / 2) * 0.03 for each in mine]
        ratios = [each.change.ratio for each in mine]
        errors = np.abs([(e.change.ratio - e.change.low, e.change.high - e.change.ratio) for e in mine]).T
        style: dict[str, Any] = {
            "color": "black" if phase == TOTAL else _COLOURS.get(phase),
            "alpha": 1 if any(each.is_real for each in mine) else 0.4,
        }
        axes.errorbar(places, ratios, errors, marker="o", label=TOTAL if phase == TOTAL else None, **style)
    ratios = [each.change.ratio for each in effects if each.phase in shown]
    axes.set_ylim(max(min([*ratios, 1]) - 0.25, 0), max([*ratios, 1]) * 1.25)
    axes.axhline(1, color="grey", linewidth=1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio - 1:+.0%}".replace("+0%", "0")))
    axes.set_xticks(range(len(sizes)), [f"size {size}" for size in sizes])
    axes.set_title("change net of the machine's, 95% intervals; faint if unsure", loc="left", fontsize=10)
    axes.grid(alpha=0.3, axis="y")
