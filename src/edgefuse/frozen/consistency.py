"""The last check before generated code: every step reads and writes only inside its values."""

import math

from edgefuse.frozen.recipe import INPUT, KINDS, Recipe, Step
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Program

WIDEST = 1 << 20
FEWEST_SKIPPED, MOST_SKIPPED = (
    64,
    1 << 14,
)  # features of a product that skips zeros; their list is on the stack


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check(recipe: Recipe) -> None:
    """Raises ValueError."""
    shapes, known = recipe.shapes, {INPUT, *recipe.constants}
    _require(recipe.steps and shapes, "it has no steps")
    _require(
        all(rows >= 1 and 1 <= width <= WIDEST for rows, width in shapes), "a value is empty or too wide"
    )
    for value, array in recipe.constants.items():
        _require(
            INPUT < value < len(shapes) and array.shape == shapes[value],
            f"constant {value} has the wrong shape",
        )
    for at, step in enumerate(recipe.steps):
        try:
            _require(step.kind in KINDS and step.inputs, "it is of no known kind, or has no input")
            _require(
                0 <= step.out < len(shapes) and step.out not in known, "its result has no place of its own"
            )
            for each in step.inputs:
                _require(each.value in known, f"it reads value {each.value}, which nothing has written")
                _require(
                    0 <= each.start < each.start + each.width <= shapes[each.value][1], "it reads past a row"
                )
            _check_step(recipe, step)
        except ValueError as error:
            raise ValueError(f"step {at}: {error}") from None
        known.add(step.out)
    for shape, value in ((recipe.input_shape, INPUT), (recipe.output_shape, recipe.steps[-1].out)):
        _require(
            min(shape, default=1) >= 1 and math.prod(shape) == math.prod(shapes[value]),
            f"{shape} is not its shape",
        )


def _check_step(recipe: Recipe, step: Step) -> None:
    program, depth = step.program, sum(each.width for each in step.inputs)
    _require((program is not None) == (step.kind in ("map", "sparse")), "its program does not fit its kind")
    _require((step.graph is not None) == (step.kind == "sparse"), "its graph does not fit its kind")
    _require(step.graph is None or 0 <= step.graph < len(recipe.graphs), "its graph is missing")
    _require(
        step.heads >= 1 and 1 <= step.width <= WIDEST and 0 <= step.density <= 1, "a size is out of range"
    )
    rows = {Domain.TARGET: recipe.rows_of(step), Domain.SHARED: 1}
    if step.graph is not None:
        rows |= {
            Domain.SOURCE: recipe.graphs[step.graph].num_sources,
            Domain.EDGE: recipe.graphs[step.graph].num_edges,
        }
    width = {"peak": step.heads, "join": depth}.get(step.kind, 0)
    if step.kind == "product":
        weight = step.inputs[-1]
        depth, width = depth - weight.width, weight.width
        _require(
            weight.value in recipe.constants and weight == recipe.whole(weight.value),
            "its weight is not constant",
        )
        skippable = len(step.inputs) == 2 and FEWEST_SKIPPED <= depth <= MOST_SKIPPED
        _require(depth and (step.density == 1 or skippable), "its inputs do not fit its product")
        rows[Domain.SHARED] = depth + 1
    elif step.kind == "peak":
        _require(
            len(step.inputs) == 1 and depth == step.heads * step.width,
            "its input does not split into its heads",
        )
    elif program is not None:
        width = _check_program(step, program)
    for each, read in step.reads():
        _require(
            recipe.shapes[each.value][0] == rows.get(read.domain),
            f"value {each.value} has the wrong number of rows",
        )
    _require(
        recipe.shapes[step.out] == (rows[Domain.EDGE if step.keeps_edges else Domain.TARGET], width),
        "its result has the wrong shape",
    )


def _check_program(step: Step, program: Program) -> int:
    """Returns the width of its result."""
    _require(
        {read.name for read in program.inputs} == set(map(str, range(len(step.inputs)))),
        "its names are not its inputs",
    )
    _require(
        program.domain is not Domain.SOURCE and not program.also, "its program is not one that a plan runs"
    )
    plain = (program.domain, program.reduce, program.epilogue, program.score) == (
        Domain.TARGET,
        "sum",
        None,
        None,
    )
    _require(plain or step.kind == "sparse", "a map cannot reduce")
    for each, read in step.reads():
        _require(
            each.width == step.heads * (step.width if read.wide else 1),
            f"value {each.value} has the wrong width",
        )
    return step.heads * (step.width if program.wide else 1)
