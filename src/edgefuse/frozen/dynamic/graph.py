"""What a dynamic plan computes, and the checks that make it safe for any numbers of rows."""

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse.frozen import consistency
from edgefuse.frozen.consistency import require
from edgefuse.frozen.dynamic.inputs import Container, Content, RequestInput
from edgefuse.frozen.preparations import MAX_ROWS, Kind, Preparation, RequestEdges
from edgefuse.frozen.steps import StepGraph, graph_of, reads, row_count
from edgefuse.ir.expressions import Expr, walk

_COPIES = {Content.INTEGERS: Kind.INTEGERS, Content.MASK: Kind.INTEGERS, Content.EDGE_LIST: Kind.EDGE_LIST}


class Role(enum.StrEnum):
    NODES = "nodes"
    EDGES = "edges"
    GRAPHS = "graphs"


class Typical(NamedTuple):
    """What a size counts, and how many of those the user's sample had. Only choices of speed rest on it."""

    role: Role
    rows: int


def sizes_of(value: Expr) -> list[int]:
    """Every number of rows that computing it takes."""
    sizes = [row_count(value), *(value.terms if isinstance(value, Preparation) else ())]
    if edges := value.edges if isinstance(value, Preparation) else graph_of(value):
        sizes += [edges.num_sources, edges.num_targets, edges.num_edges]
    return sizes


def provider_key(preparation: Preparation) -> int | RequestEdges | None:
    return preparation.edges or preparation.defines


def needs_of(value: Expr) -> list[object]:
    """The sizes and edges that a preparation may have to provide."""
    return [*sizes_of(value), *filter(None, [graph_of(value)])]


@dataclass(frozen=True, kw_only=True)
class DynamicGraph(StepGraph):
    parameters: tuple[str, ...]
    takes_data: bool
    inputs: tuple[RequestInput, ...]  # first one for each of the `arguments`, and then the numbers
    containers: tuple[Container, ...]
    preparations: tuple[Preparation, ...]  # those that define a size, check one or sort edges, in their order
    typical: Mapping[int, Typical]  # of each size that is given, or is an extent

    @functools.cached_property
    def values(self) -> list[Expr]:
        return walk(*self.preparations, *self.results)

    @functools.cached_property
    def _providers(self) -> dict[object, Preparation]:
        return {key: each for each in self.preparations if (key := provider_key(each))}

    @functools.cached_property
    def given_sizes(self) -> list[int]:
        return list(dict.fromkeys(each.size for each in self.inputs))

    @functools.cached_property
    def dynamic_sizes(self) -> list[int]:
        return [*self.given_sizes, *(each.defines for each in self.preparations if each.defines is not None)]

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """Of each number of rows in a request's table: the dynamic sizes, and then those that never change."""
        sizes = [*self.dynamic_sizes, *(size for step in self.steps for size in sizes_of(step))]
        return {size: at for at, size in enumerate(dict.fromkeys(sizes))}

    def name_of(self, argument: Expr) -> str:
        return self.inputs[self.arguments.index(argument)].name

    def prerequisites(self, step: Expr) -> list[Preparation]:
        found = dict.fromkeys(map(self._providers.get, needs_of(step)))
        return [each for each in found if each is not None and each is not step]

    def most_rows(self, rows_of: Callable[[int], int]) -> dict[int, int]:
        """For each size, at most. `rows_of` has those that are given, and the extents."""
        rows = {size: size for size in self.places} | {size: rows_of(size) for size in self.given_sizes}
        for each in self.preparations:
            if each.kind is Kind.SUM:
                rows[each.defines or 0] = sum(rows[term] for term in each.terms)
            elif each.defines is not None:
                is_extent = each.kind is Kind.EXTENT
                rows[each.defines] = rows_of(each.defines) if is_extent else rows[row_count(each.operands[0])]
        return rows


def check(graph: DynamicGraph) -> None:
    """Raises ValueError. Two values have the same rows in every request exactly if they have the same size."""
    consistency.check_graph(graph)
    _check_inputs(graph)
    dynamic = graph.dynamic_sizes
    require(
        len(set(dynamic)) == len(dynamic) and min(dynamic) > 1,
        "a size is defined twice, or is that of one row",
    )
    require(all(size in dynamic or 1 <= size <= MAX_ROWS for size in graph.places), "a size is out of range")
    require(
        not any(row_count(each) in dynamic for each in graph.constants), "a constant has a request's rows"
    )
    extents = [each.defines for each in graph.preparations if each.kind is Kind.EXTENT]
    require(
        all(size in graph.typical for size in (*graph.given_sizes, *extents)), "a size has no typical value"
    )
    providers = [step for step in graph.steps if isinstance(step, Preparation) and provider_key(step)]
    layouts = [each.edges for each in providers if each.edges]
    is_listed = providers == [each for each in graph.preparations if provider_key(each)]
    is_sorted = len(set(layouts)) == len(layouts) and set(graph.topologies) <= set(layouts)
    require(is_listed and is_sorted, "its edges are not each sorted once")
    done: set[Expr] = set()
    for step in graph.steps:
        require(done.issuperset(graph.prerequisites(step)), "a step comes before its rows are known")
        if isinstance(step, Preparation) and step.defines is not None:
            read = [*step.terms, *map(row_count, step.operands)]
            require(step.defines not in read, "a size is defined by itself")
        done.add(step)
    for shape, result in zip(graph.output_shapes, graph.results, strict=True):
        has_rows_first = row_count(result) not in dynamic or shape[:1] == (row_count(result),)
        require(has_rows_first and not isinstance(result, Preparation), f"{shape} is not its shape")


def _check_inputs(graph: DynamicGraph) -> None:
    tensors = [each for each in graph.inputs if each.content is not Content.NUMBER]
    require(
        tensors and tensors == list(graph.inputs[: len(graph.arguments)]), "its inputs are not its arguments"
    )
    places = [each.parameter for each in graph.inputs] + [each.parameter for each in graph.containers]
    require(all(0 <= at < len(graph.parameters) for at in places), "an input has no parameter")
    copied_by = {}
    for each, argument in zip(tensors, graph.arguments, strict=True):
        fits = (each.size, each.width) == (row_count(argument), argument.width) and min(
            each.row_shape, default=1
        ) > 0
        require(fits and (not each.axis or len(each.row_shape) == 1), "an input has the wrong shape")
        copied_by[argument] = _COPIES.get(each.content)
    for step in graph.steps:
        copies = step.kind if isinstance(step, Preparation) and step.kind in _COPIES.values() else None
        kinds = {copied_by[read.value] for read in reads(step) if read.value in copied_by}
        require(kinds <= {copies}, "it reads integers as floats, or floats as integers")
