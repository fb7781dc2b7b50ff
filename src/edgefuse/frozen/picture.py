"""A plan's timeline: what each thread does, over what the arena holds."""

import itertools
import os
from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from edgefuse.core.units import as_time
from edgefuse.frozen.latency import NOISY, Estimate
from edgefuse.frozen.stages import Arena, Buffer
from edgefuse.frozen.steps import StepGraph
from edgefuse.frozen.text import name_of

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_STEPS_NAMED = 20
_MAX_NAME_LENGTH = 60


def save(path: str | os.PathLike[str], graph: StepGraph, arena: Arena, estimate: Estimate) -> None:
    write(draw(graph, *arena, estimate), path, estimate.noisy)


def write(figure: Figure, path: str | os.PathLike[str], is_noisy: bool) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"the picture's name must end in one of {', '.join(_SUFFIXES)}, but is {str(path)!r}"
        )
    if is_noisy:
        figure.suptitle(NOISY, color="#b00020", size=11, weight="bold")
    figure.savefig(path, dpi=110)


def draw(
    graph: StepGraph, buffers: Mapping[Hashable, Buffer], arena_bytes: int, estimate: Estimate
) -> Figure:
    scale, unit = (1e3, "ms") if estimate.seconds >= 1e-3 else (1e6, "µs")
    named = sorted(
        sorted(range(len(estimate.steps)), key=lambda at: -estimate.steps[at].seconds)[:_MAX_STEPS_NAMED]
    )
    palette = [colormaps["tab20"](at) for at in (*range(0, 20, 2), *range(1, 20, 2))]
    colours = dict(zip(named, palette, strict=False))
    figure = Figure(
        figsize=(10, 4.2 + 0.2 * min(estimate.threads, 16) + 0.1 * len(named)), layout="constrained"
    )
    work, arena = figure.subplots(2, sharex=True, height_ratios=(1 + min(estimate.threads, 16) / 4, 2))
    work.set_title(
        f"Predicted run: {as_time(estimate.seconds)}. A stage's steps take turns on each block of rows.",
        loc="left",
        size=11,
    )

    starts = [estimate.call_seconds * scale]
    work.barh(range(estimate.threads), starts[0], 0.7, color="#ddd")
    for _, steps in itertools.groupby(enumerate(estimate.steps), lambda pair: pair[1].stage):
        clock = np.full(estimate.threads, starts[-1])
        for at, step in steps:
            lengths = np.array(step.by_thread) * scale
            work.barh(range(estimate.threads), lengths, 0.7, clock, color=colours.get(at, "#999"))
            clock = clock + lengths
        starts.append(float(clock.max()))
    work.set_yticks(
        ticks := range(0, estimate.threads, -(-estimate.threads // 16)), [f"thread {at}" for at in ticks]
    )
    work.invert_yaxis()

    for value, buffer in buffers.items():
        left = starts[buffer.first]
        right = starts[buffer.last + 1]
        size = buffer.nbytes / 1e6
        arena.bar(
            left, size, right - left, buffer.offset / 1e6, align="edge", color="#cfe0ee", edgecolor="#41698a"
        )
        if buffer.nbytes > arena_bytes / 14 and right - left > starts[-1] / 40:
            arena.text(
                (left + right) / 2,
                buffer.offset / 1e6 + size / 2,
                name_of(graph, value),
                ha="center",
                va="center",
                backgroundcolor="#cfe0ee",
            )
    arena.set(xlabel=f"{unit}; dashed lines are barriers", ylabel="arena, MB", xlim=(0, starts[-1]))
    for axes, barrier in itertools.product((work, arena), starts[1:-1]):
        axes.axvline(barrier, color="#333", linestyle="--", linewidth=0.8)
    keys = [Patch(color="#ddd", label=" the call")]
    keys += [
        Patch(color=colours[at], label=" " + estimate.steps[at].name[:_MAX_NAME_LENGTH].replace("$", r"\$"))
        for at in named
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure
