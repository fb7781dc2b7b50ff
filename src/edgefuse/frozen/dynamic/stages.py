"""A dynamic plan's schedule. Its calls name each buffer by a slot, so only the slots change as the arena grows."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from edgefuse.frozen.calls import Arguments, Location, calls_of
from edgefuse.frozen.driver import Base, Call, Chain, Word, slot
from edgefuse.frozen.dynamic import kernels
from edgefuse.frozen.dynamic.graph import DynamicGraph
from edgefuse.frozen.preparations import Kind, Preparation, RequestEdges
from edgefuse.frozen.stages import Arena, StagePlan, constant_locations, lay_out
from edgefuse.frozen.steps import ONE_THREAD, reads, row_count
from edgefuse.graph.indices import LOOKAHEAD
from edgefuse.ir.expressions import Expr
from edgefuse.jit.compiler import compiled

_REQUEST = Base.NODES  # the base that is the address of the request's table

RowCounts = Mapping[int, int]  # by size


class _Need(NamedTuple):
    words: Callable[[RowCounts], int]
    first: int  # stage
    lives_as: Hashable  # the value whose last use is its own


def _layout_words(edges: RequestEdges) -> dict[str, Callable[[RowCounts], int]]:
    def entries(rows: RowCounts) -> int:
        return rows[edges.num_edges] + edges.adds_loops * rows[edges.num_targets] + LOOKAHEAD

    return {
        "pointers": lambda rows: rows[edges.num_targets] + 2,
        "columns": entries,
        "ids": entries,
        "ends": lambda rows: 2 * rows[edges.num_edges],
    }


class DynamicStages(StagePlan):
    graph: DynamicGraph

    def __init__(self, graph: DynamicGraph) -> None:
        locations = constant_locations(graph)
        for at, argument in enumerate(graph.arguments):
            locations[argument] = Location(Word(slot(at)), argument.width)
        super().__init__(graph, locations)
        self.needs: dict[Hashable, _Need] = {}  # in the order of their slots, which follow the arguments'
        for output, stage in self.in_arena:
            stride = output.width if output.key in graph.results else output.stride
            self._add(output.key, stride, _Need(_words_of(output.rows, stride), stage, output.key))
        for step in graph.preparations:
            for name, words in _layout_words(step.edges).items() if step.edges else ():
                self._add(
                    (step.edges, name), 0, _Need(words, self.stage_of[step], None if name == "ends" else step)
                )
        self._calls = {step: self._calls_of(step) for step in graph.steps}

    def _add(self, key: Hashable, stride: int, need: _Need) -> None:
        self.locations[key] = Location(Word(slot(len(self.graph.arguments) + len(self.needs))), stride)
        self.needs[key] = need

    def arena_for(self, rows: RowCounts) -> Arena:
        return lay_out(
            {
                key: self.lifetime(need.lives_as, 4 * need.words(rows), need.first)
                for key, need in self.needs.items()
            }
        )

    def chains(self, threads: int) -> list[list[Chain]]:
        alone = [0, *[1] * threads]
        stages: list[list[Chain]] = []
        for groups in self.groups:
            stages.append([])
            for rows, group in sorted(groups.items()):
                calls = [call for step in group.steps for call in self._calls[step]]
                counted = None if rows == ONE_THREAD else Word(_REQUEST, 8 * self.count_at(rows))
                stages[-1].append(Chain(calls, alone, group.block, counted))
        return stages

    def count_at(self, size: int) -> int:
        """In the request's table."""
        return kernels.COUNTS_AT + self.graph.places[size]

    def _calls_of(self, step: Expr) -> list[Call]:
        if not isinstance(step, Preparation):
            return calls_of(step, self.locations)
        places = self.graph.places
        arguments: Arguments = {"request": Word(_REQUEST), "sizes": len(places)}
        arguments |= {"step": self.graph.steps.index(step) + 1, "rows": places[row_count(step)]}
        arguments |= {f"term {at}": places[size] for at, size in enumerate(step.terms)}
        arguments |= self.locations[step].arguments("out")
        for read in reads(step):
            arguments |= self.locations[read.value].arguments(read.input.name, read.start)
            arguments["operand rows"] = places[row_count(read.value)]
        if step.defines is not None:
            arguments["defines"] = places[step.defines]
        if edges := step.edges:
            arguments |= {name: self.locations[edges, name].start for name in _layout_words(edges)}
            sizes = {"sources": edges.num_sources, "targets": edges.num_targets, "edges": edges.num_edges}
            arguments |= {name: places[size] for name, size in sizes.items()}
        return [Call(compiled(*_generator(step)), arguments)]


def _words_of(size: int, stride: int) -> Callable[[RowCounts], int]:
    return lambda rows: rows[size] * stride


def _generator(step: Preparation) -> tuple[Callable[..., None], *tuple[Hashable, ...]]:
    defines = step.defines is not None
    if edges := step.edges:
        return kernels.sort_edges, edges.has_sources, edges.has_targets, edges.adds_loops
    match step.kind:
        case Kind.INTEGERS | Kind.EDGE_LIST:
            return kernels.copy_integers, step.kind is Kind.EDGE_LIST, step.width
        case Kind.COUNT | Kind.SUM:
            return kernels.add_sizes, len(step.terms), defines
        case Kind.EXTENT | Kind.SAME_EXTENT | Kind.LAST:
            return kernels.find_extent, step.operands[0].width, defines, step.kind is Kind.LAST
    return (kernels.number_rows if step.kind is Kind.RANGE else kernels.list_nonzero,)
