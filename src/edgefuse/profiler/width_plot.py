"""The picture that `edgefuse tune` draws."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edgefuse.core import pictures
from edgefuse.profiler.widths import Sweep, recommend

_TICKS = [16, 32, 64, 128, 256, 512, 1024]


def draw(found: Sweep, title: str, wanted: int | None, path: Path) -> None:
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    if found.was_busy:
        title += f"\nOther work held {found.busy:.0%} of the cores, so these times cannot rank the widths"
    figure.suptitle(title, parse_math=False)
    speed, cost = figure.subplots(1, 2)
    widths = [each.width for each in found.widths]
    _with_spread(speed, widths, [(each.speed_up, *each.speed_up_range) for each in found.widths])
    speed.axhline(1, color="grey", linewidth=1)
    speed.set_ylabel("speed-up over torch's best")
    times = np.array([(each.times.median, each.times.low, each.times.high) for each in found.widths])
    _with_spread(cost, widths, (times * 1e6 / np.array(widths)[:, None]).tolist())
    cost.set_ylabel("µs per feature (lower is better)")
    if better := [each for each, _ in ([] if wanted is None else recommend(found, wanted))]:
        points = [each.width for each in better], [each.seconds_a_feature * 1e6 for each in better]
        cost.plot(*points, "o", color="tab:green", markersize=11, fillstyle="none", label="recommended")
    for axes in (speed, cost):
        axes.set_xscale("log", base=2)
        ticks = [tick for tick in _TICKS if widths[0] <= tick <= widths[-1]] or widths
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xlabel("width")
        axes.grid(alpha=0.3)
        if wanted is not None:
            axes.axvline(wanted, color="tab:orange", linestyle="--", label=f"your width, {wanted}")
    figure.legend(*cost.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    pictures.save(figure, path)


def _with_spread(axes: Axes, widths: list[int], figures: list[tuple[float, ...]]) -> None:
    """Each of `figures` is a median, and the low and high ends of its spread."""
    medians, lows, highs = np.array(figures).T
    bars = np.abs([medians - lows, highs - medians])
    axes.errorbar(widths, medians, bars, fmt="o-", markersize=4, capsize=3, label="median, and its spread")
    # One stalled round must not flatten the rest.
    axes.set_ylim(0, 1.08 * max(min(highs.max(), 2 * medians.max()), 1e-9))
