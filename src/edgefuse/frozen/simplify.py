"""Rewrites that make a recipe cheaper. Each follows a fixed rule on shapes, since some change its rounding."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from edgefuse.backends.cpu.lowering import split_packed
from edgefuse.frozen.draft import renamed
from edgefuse.frozen.recipe import INPUT, Recipe, Slice, Step
from edgefuse.ir.expressions import Apply, Const, Domain, Expr, Input, Total, rewrite
from edgefuse.ir.program import Program

_LARGEST_EXPRESSION = 120  # nodes, counted as a tree
_DEGREE_TO_COPY = 4  # from which it pays to copy sources into rows that start on a cache line

Fusion = Callable[
    [Recipe, Step, Input, Step], Step | None
]  # of a map, with the step that makes one of its reads


def simplified(recipe: Recipe) -> Recipe:
    _fuse(recipe, _into_weights)
    _merge_siblings(recipe)
    recipe.steps = [each for step in recipe.steps for each in _with_sources_prepared(recipe, step)]
    _fuse(recipe, _into_map)
    _fuse(recipe, _into_finish)
    return recipe.compacted()


def _sole_makers(recipe: Recipe, step: Step) -> dict[Input, Step]:
    """For the reads that take a whole value, row by row, which nothing else uses."""
    uses, makers = (
        Counter(each.value for s in recipe.steps for each in s.inputs),
        {s.out: s for s in recipe.steps},
    )
    return {
        read: makers[each.value]
        for each, read in step.reads()
        if each.value in makers
        and uses[each.value] == 1
        and each == recipe.whole(each.value)
        and read.domain is Domain.TARGET
    }


def _fuse(recipe: Recipe, fusion: Fusion) -> None:
    at = 0
    while at < len(recipe.steps):
        step = recipe.steps[at]
        makers = _sole_makers(recipe, step) if step.kind == "map" else {}
        fused = next(
            filter(None, (fusion(recipe, step, read, maker) for read, maker in makers.items())), None
        )
        if fused is None:
            at += 1
            continue
        gone = [maker for maker in makers.values() if all(each.value != maker.out for each in fused.inputs)]
        labels = dict.fromkeys(part for each in (*gone, step) for part in each.label.split(", "))
        recipe.steps[at] = replace(fused, out=step.out, label=", ".join(labels), module=gone[0].module)
        recipe.steps, at = (
            [each for each in recipe.steps if not any(each is old for old in gone)],
            at - len(gone),
        )


def _into_weights(recipe: Recipe, step: Step, read: Input, product: Step) -> Step | None:
    """A bias, a scale for each feature, or a second product."""
    assert step.program is not None
    top = step.program.message
    if product.kind != "product" or not (
        isinstance(top, Apply) and top.op in ("add", "mul") and read in top.operands
    ):
        return None
    other, weight = top.operands[top.operands[0] == read], recipe.constants[product.inputs[-1].value]
    if recipe.shapes[step.out] != recipe.shapes[product.out]:
        return None
    second = _sole_makers(recipe, step).get(other)  # type: ignore[call-overload]
    if (
        second
        and second is not product
        and (second.kind, top.op, second.density, product.density) == ("product", "add", 1, 1)
    ):
        more = recipe.constants[second.inputs[-1].value]
        if more.shape[1] != weight.shape[1]:
            return None
        both = recipe.new_constant(np.vstack([weight[:-1], more[:-1], weight[-1:] + more[-1:]]))
        return replace(product, inputs=(*product.inputs[:-1], *second.inputs[:-1], both))
    if isinstance(other, Const):
        row = np.array([other.value], np.float32)
    elif (
        isinstance(other, Input)
        and (each := step.inputs[int(other.name)]).value in recipe.constants
        and recipe.shapes[each.value][0] == 1
    ):
        row = recipe.constants[each.value][0, each.start :][: each.width]
    else:
        return None
    with np.errstate(all="ignore"):
        folded = weight * row if top.op == "mul" else np.vstack([weight[:-1], weight[-1] + row])
    usable = step.heads == 1 and np.isfinite(folded).all()
    return replace(product, inputs=(*product.inputs[:-1], recipe.new_constant(folded))) if usable else None


def _merge_siblings(recipe: Recipe) -> None:
    """Products of the same mostly-zero input scan it once."""
    siblings = [step for step in recipe.steps[:-1] if step.density < 1]
    if len(siblings) < 2:
        return
    weight = recipe.new_constant(np.hstack([recipe.constants[step.inputs[-1].value] for step in siblings]))
    merged = recipe.new_value(recipe.shapes[INPUT][0], weight.width)
    starts = dict(
        zip(
            (s.out for s in siblings),
            np.cumsum([0, *(s.inputs[-1].width for s in siblings)]).tolist(),
            strict=False,
        )
    )

    def moved(each: Slice) -> Slice:
        return Slice(merged, starts[each.value] + each.start, each.width) if each.value in starts else each

    rest = (
        replace(step, inputs=tuple(map(moved, step.inputs)))
        for step in recipe.steps
        if step.out not in starts
    )
    recipe.steps = [replace(siblings[0], out=merged, inputs=(siblings[0].inputs[0], weight)), *rest]


def _with_sources_prepared(recipe: Recipe, step: Step) -> Iterator[Step]:
    """What depends on the source alone is computed once for it, into compact rows."""
    graph, program = None if step.graph is None else recipe.graphs[step.graph], step.program
    if graph is None or program is None or graph.num_edges < 1.5 * graph.num_sources:
        yield step
        return
    inputs = {read: each for each, read in step.reads()}
    message, panels = split_packed(program.message) if program.score is None else (program.message, {})
    panels |= {
        read: read
        for read in replace(program, message=message).inputs
        if read.wide and read.domain is Domain.SOURCE and read not in panels
    }
    for read, expr in panels.items():
        if isinstance(expr, Input):
            inputs[read] = each = inputs[expr]
            loose = each != recipe.whole(each.value) or (
                each.value == INPUT and each.width % 16 and each.width > 4
            )
            if not loose or graph.num_edges < _DEGREE_TO_COPY * graph.num_sources:
                continue
        own = {old: replace(old, domain=Domain.TARGET) for old in inputs if old.domain is Domain.SOURCE}
        rowwise = Program("map", rewrite(expr, own.get))  # type: ignore[arg-type]
        mapping, slices = renamed(rowwise, {own.get(old, old): each for old, each in inputs.items()})
        out = recipe.new_value(graph.num_sources, step.heads * step.width)
        label = "copy" if isinstance(expr, Input) else "source scale"
        yield Step("map", out, slices, label, step.module, mapping, step.heads, step.width)
        inputs[read] = recipe.whole(out)
    program, slices = renamed(replace(program, message=message), inputs)
    yield replace(step, program=program, inputs=slices)


def _size(expr: Expr) -> int:
    return 1 + sum(map(_size, expr.operands))


def _around(step: Step, read: Input, maker: Step, inner: Expr) -> tuple[Expr, dict[Input, Slice]]:
    """The map's message with `inner` in place of `read`, and the slices of both steps."""
    assert step.program is not None
    outer = {old: replace(old, name=f"outer {old.name}") for _, old in step.reads()}
    message = rewrite(step.program.message, lambda node: inner if node == read else outer.get(node))  # type: ignore[call-overload]
    return message, {old: each for each, old in maker.reads()} | {
        outer[old]: each for each, old in step.reads()
    }


def _into_map(recipe: Recipe, step: Step, read: Input, maker: Step) -> Step | None:
    if (
        maker.kind != "map"
        or maker.program is None
        or (maker.heads, maker.width, maker.program.wide) != (step.heads, step.width, read.wide)
    ):
        return None
    message, inputs = _around(step, read, maker, maker.program.message)
    program, slices = renamed(Program("map", message), inputs)
    return replace(step, program=program, inputs=slices) if _size(message) <= _LARGEST_EXPRESSION else None


def _into_finish(recipe: Recipe, step: Step, read: Input, maker: Step) -> Step | None:
    """The sum is still in registers then."""
    program = maker.program
    if maker.kind != "sparse" or program is None or step.program is None or step.program.sums_features:
        return None
    plain = (program.domain, program.reduce, program.score) == (Domain.TARGET, "sum", None) and program.wide
    if not (plain and read.wide and (maker.heads, maker.width) == (step.heads, step.width)):
        return None
    epilogue, inputs = _around(step, read, maker, program.epilogue or Total())
    program, slices = renamed(replace(program, epilogue=epilogue), inputs)
    return (
        replace(maker, program=program, inputs=slices)
        if _size(epilogue) <= _LARGEST_EXPRESSION // 4
        else None
    )
