"""The timeline of a plan over several workers: a lane for each one's work, and one beneath it for its transfers."""

import os

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from edgefuse.frozen import picture
from edgefuse.frozen.sharded.latency import SplitEstimate

_TRANSFER_COLOUR = "#444"
_MAX_LABELS = 16


def save(path: str | os.PathLike[str], estimate: SplitEstimate) -> None:
    scale, unit = (1e3, "ms") if estimate.seconds >= 1e-3 else (1e6, "µs")
    figure = Figure(figsize=(10, 2.2 + 0.45 * min(estimate.workers, _MAX_LABELS)), layout="constrained")
    axes = figure.subplots()
    axes.set_title(str(estimate).partition("\n")[0], loc="left", size=11)
    stages = sorted({span.stage for span in estimate.spans})
    colours = {stage: colormaps["tab10"](at % 10) for at, stage in enumerate(stages)}
    for span in estimate.spans:
        is_work = span.nbytes is None
        lane = (span.worker - 0.4, 0.5) if is_work else (span.worker + 0.15, 0.2)
        colour = colours[span.stage] if is_work else _TRANSFER_COLOUR
        bar = (span.start * scale, (span.end - span.start) * scale)
        axes.broken_barh([bar], lane, facecolor=colour, edgecolor="white", linewidth=0.4)
    ticks = range(0, estimate.workers, -(-estimate.workers // _MAX_LABELS))
    axes.set_yticks(ticks, [f"worker {at}" for at in ticks])
    axes.set(xlabel=unit, xlim=(0, estimate.seconds * scale), ylim=(estimate.workers - 0.5, -0.5))
    keys = [Patch(color=colour, label=f"stage {stage}") for stage, colour in colours.items()]
    keys.append(Patch(color=_TRANSFER_COLOUR, label="transfer of a chunk's rows"))
    figure.legend(
        handles=keys, loc="outside lower center", ncols=min(len(keys), 7), frameon=False, fontsize=9
    )
    picture.write(figure, path, estimate.noisy)
