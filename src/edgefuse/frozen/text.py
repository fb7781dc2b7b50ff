"""A plan's schedule and arena, as text."""

import itertools

from edgefuse.core.units import as_bytes, count_of, printable
from edgefuse.frozen.driver import Base
from edgefuse.frozen.recipe import INPUT, Step
from edgefuse.frozen.runner import Whole
from edgefuse.frozen.stages import Staging

_MOST_SHARES = 4


def title(step: Step) -> str:
    return printable(f"{step.module}: {step.label}")


def value_name(staging: Staging, value: int) -> str:
    steps = staging.recipe.steps
    return (
        "x"
        if value == INPUT
        else "out"
        if value == steps[-1].out
        else f"t{[s.out for s in steps].index(value) + 1}"
    )


def _row(staging: Staging, step: Step) -> list[str]:
    recipe = staging.recipe
    inputs = dict.fromkeys(
        value_name(staging, each.value) for each in step.inputs if each.value not in recipe.constants
    )
    shape = f"{step.heads} x {step.width}" if step.heads > 1 else str(step.width)
    work = f"width {recipe.shapes[step.out][1]}"
    if step.kind == "product":
        work = (
            f"{recipe.shapes[step.inputs[-1].value][0] - 1} to {step.inputs[-1].width}"
            + ", skipping zeros" * (step.density < 1)
        )
    elif step.graph is not None:
        work = f"width {shape}, {recipe.graphs[step.graph].num_edges:,} edges"
    place = {Base.SCRATCH: "in cache", Base.ARENA: "arena"}.get(staging.homes[step.out].start.base, "result")
    return [f"{value_name(staging, step.out)} <- {', '.join(inputs)}", place, work, title(step)]


def describe(whole: Whole, offered: int) -> str:
    staging, recipe, threads = whole.staging, whole.staging.recipe, whole.threads_of(offered)
    rows = {step.out: _row(staging, step) for step in recipe.steps}
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    lines = [
        f"Plan from {list(recipe.input_shape)} to {list(recipe.output_shape)}, on {count_of(threads, 'thread')}"
    ]
    for at, stage in enumerate(staging.stages, 1):
        for group in stage.values():
            shares = [f"{end - start:,}" for start, end in itertools.pairwise(whole.bounds(group, threads))]
            shown = " + ".join(shares[:_MOST_SHARES] + ["..."] * (threads > _MOST_SHARES))
            lines.append(f"Stage {at}: {shown} rows, in blocks of {min(group.block, group.rows)}")
            cells = (map(str.ljust, rows[step.out], widths) for step in group.tiled + group.steps)
            lines += ["  " + "  ".join(each).rstrip() for each in cells]
    total, apart = (
        as_bytes(staging.arena_bytes),
        as_bytes(sum(each.nbytes for each in staging.buffers.values())),
    )
    lines.append(
        f"Arena: {total} for {apart} of values, and {as_bytes(staging.scratch_bytes)} for each thread"
    )
    for value, buffer in sorted(staging.buffers.items(), key=lambda item: (item[1].first, item[1].offset)):
        life = f"stages {buffer.first + 1} to {buffer.last + 1}"
        lines.append(
            f"  {buffer_name(staging, value)} at {buffer.offset:,}: {as_bytes(buffer.nbytes)}, {life}"
        )
    return "\n".join(lines)


def buffer_name(staging: Staging, value: object) -> str:
    assert isinstance(value, int)
    return value_name(staging, abs(value)) + "'s softmax" * (value < 0)
