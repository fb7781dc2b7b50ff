"""The picture that `edgefuse tune` draws."""

from pathlib import Path

from matplotlib.figure import Figure

from edgefuse.profiler.widths import Width

_TICKS = [16, 32, 64, 128, 256, 512, 1024]


def draw(results: list[Width], title: str, wanted: int | None, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    speed, cost = figure.subplots(1, 2)
    widths = [result.width for result in results]
    speed.plot(widths, [result.speed_up for result in results], "o-")
    speed.axhline(1, color="grey", linewidth=1)
    speed.set_ylabel("speed-up over torch's best")
    cost.plot(widths, [result.seconds_a_feature * 1e6 for result in results], "o-")
    cost.set_ylabel("µs per feature (lower is better)")
    for axes in (speed, cost):
        axes.set_xscale("log", base=2)
        ticks = [tick for tick in _TICKS if widths[0] <= tick <= widths[-1]] or widths
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xlabel("width")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.3)
        if wanted is not None:
            axes.axvline(wanted, color="tab:orange", linestyle="--", label=f"your width, {wanted}")
            axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
