"""Captures a dynamic plan's graph, twice and on different sizes, to find any number of rows that was taken as fixed."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from edgefuse.frozen.capture.recorder import Results
from edgefuse.frozen.dynamic.builder import DynamicBuilder
from edgefuse.frozen.dynamic.examples import Sample
from edgefuse.frozen.dynamic.graph import DynamicGraph, needs_of, provider_key, sizes_of
from edgefuse.frozen.dynamic.inputs import Content, RequestInput
from edgefuse.frozen.dynamic.recorder import DynamicRecorder
from edgefuse.frozen.preparations import Kind, Preparation, RequestEdges
from edgefuse.frozen.steps import optimised
from edgefuse.ir.expressions import Expr, Origin, Rows, walk
from edgefuse.ir.primitives import Concat, Data

_SECOND_GROWTH = 1.5


class _Capture(NamedTuple):
    build: DynamicBuilder
    inputs: list[RequestInput]
    preparations: list[Preparation]
    results: Results

    @property
    def values(self) -> list[Expr]:
        return walk(*self.preparations, *self.results.values)


def capture(model: object, sample: Sample) -> DynamicGraph:
    """Raises ValueError."""
    for name, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        if getattr(module, "cached", False) is True:
            raise ValueError(
                f"{name or type(model).__name__} has cached=True, and so keeps one graph; set it to False"
            )
    try:
        first, second = (_record(model, sample, growth, False) for growth in (1, _SECOND_GROWTH))
    except Exception:  # the model may need the same rows in tensors that seemed unrelated
        first, second = (_record(model, sample, growth, True) for growth in (1, _SECOND_GROWTH))
    _check_alike(first, second)
    return _graph(sample, first)


def _record(model: object, sample: Sample, growth: float, shares_sizes: bool) -> _Capture:
    example = sample.example(growth, shares_sizes)
    recorder = DynamicRecorder(model, example, shares_sizes)
    try:
        results = recorder.results_of(lambda: sample.run(example.arguments))
    except Exception as error:
        if recorder.refused is not None:
            raise recorder.refused from None
        raise ValueError(
            "the model fails on other numbers of rows, with "
            f"{type(error).__name__}: {error}. Each tensor among the arguments is an input whose rows vary, so "
            "close over one that is constant, and pass no number that counts rows"
        ) from error
    return _Capture(
        recorder.build, list(example.inputs), _needed(recorder.build.preparations, results.values), results
    )


def _needed(preparations: list[Preparation], results: list[Expr]) -> list[Preparation]:
    """A preparation needs only those before it."""
    needs = {need for value in walk(*results) if isinstance(value.domain, Rows) for need in needs_of(value)}
    needed = []
    for each in reversed(preparations):
        if provider_key(each) in needs or each.kind in (Kind.SAME_EXTENT, Kind.LAST):
            needed.append(each)
            needs.update(
                need for value in walk(each) if isinstance(value.domain, Rows) for need in needs_of(value)
            )
    return needed[::-1]


def _forms(capture: _Capture) -> list[Hashable]:
    """Each value's op, operands and constants, with a size given by its place among the sizes."""
    names = {size: f"size {at}" for at, size in enumerate(capture.build.sizes.typical)}
    places = {value: at for at, value in enumerate(capture.values)}

    def form(field: Any) -> Hashable:
        match field:
            case Expr():
                return places[field]
            case tuple():
                return tuple(map(form, field))
            case Rows(count):
                return names.get(count, count)
            case RequestEdges(sources, targets, edges):
                return tuple(names.get(each, each) for each in (sources, targets, edges))
        return repr(field) if isinstance(field, float) else field

    def of_value(value: Expr) -> Hashable:
        if isinstance(value, Data):
            return value.values.shape, value.values.tobytes()
        if isinstance(value, Preparation):
            sizes = tuple(names.get(each, each) for each in (*value.terms, value.defines or 0))
            return value.kind, sizes, form((value.operands, value.domain, value.width, value.edges))
        return type(value), *(form(getattr(value, name)) for name in value.__match_args__)

    shapes = tuple(tuple(names.get(size, size) for size in shape) for shape in capture.results.shapes)
    return [*map(of_value, capture.values), shapes]


def _check_alike(first: _Capture, second: _Capture) -> None:
    for at, (one, other) in enumerate(itertools.zip_longest(_forms(first), _forms(second))):
        if one != other:
            origins = (each.origin for each in first.values[at:] if each.origin)
            op, module = next(origins, Origin("the result"))
            raise ValueError(
                f"cannot freeze {op} in {module or 'the model'}: it depends on the number of nodes, edges or graphs "
                "in a way that a plan cannot follow, such as arithmetic on that number in Python"
            )


def _graph(sample: Sample, capture: _Capture) -> DynamicGraph:
    build = capture.build
    results = [Concat((each,)) if isinstance(each, Preparation) else each for each in capture.results.values]
    steps = optimised([*capture.preparations, *results])
    values = [each for each in walk(*steps) if isinstance(each.domain, Rows)]
    used = {build.arguments[each] for each in values if each in build.arguments}
    sizes = {size for each in values for size in sizes_of(each)} - {each.size for each in used}
    for each in capture.inputs:  # those that give only a number of rows
        if each.size in sizes and (each.content is Content.NUMBER or each in build.arguments.values()):
            used.add(each)
            sizes.remove(each.size)
    arguments = {argument: each for argument, each in build.arguments.items() if each in used}
    numbers = [each for each in capture.inputs if each in used and each.content is Content.NUMBER]
    count = len(capture.preparations)
    return DynamicGraph(
        arguments=tuple(arguments),  # type: ignore[arg-type]
        results=tuple(steps[count:]),
        output_shapes=tuple(capture.results.shapes),
        tree=capture.results.tree,
        parameters=sample.parameters,
        takes_data=sample.takes_data,
        inputs=(*arguments.values(), *numbers),
        containers=tuple(sample.containers),
        preparations=tuple(steps[:count]),  # type: ignore[arg-type]
        typical=dict(build.sizes.typical),
    )
