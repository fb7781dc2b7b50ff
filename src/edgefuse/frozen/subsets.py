"""Runs for some rows of the result. The same native call first lists the rows that each step must compute."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edgefuse.frozen import counts, kernels
from edgefuse.frozen.calls import Location, calls_of
from edgefuse.frozen.driver import Base, Call, Chain, Word
from edgefuse.frozen.runner import MIN_CYCLES_FOR_THREADS, Runner
from edgefuse.frozen.stages import WHOLE_SHARE, Lifetime, given_locations, lay_out, outputs_of
from edgefuse.frozen.steps import PlanGraph, graph_of, keeps_edges, loop_rows, reads, row_count
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Domain, Expr
from edgefuse.ir.primitives import concat
from edgefuse.jit.compiler import compiled

# Lists of rows are numbered, and these two are given.
_ASKED = -1
_FIRST_ROW = -2


class _Need(NamedTuple):
    """The rows that those of a list lead to: the "same" ones, or in a graph their "sources", "edges" or "target"."""

    list: int
    hop: str = "same"
    graph: int = 0


@dataclass(frozen=True)
class _List:
    size: int  # the rows of the values that it picks from
    needs: tuple[_Need, ...]


class SubsetRun:
    """Several results, which must have the same rows, come side by side."""

    def __init__(self, graph: PlanGraph) -> None:
        self._result = concat(graph.results)
        self._graph = graph = replace(graph, results=(self._result,))
        self._lists: list[_List] = []
        self._list_of: dict[Expr, int] = {}  # for each step
        self._first_row = np.array([1, 0], np.int64)
        self._trace_back()
        locations = self._lay_out()
        self._listing = [
            self._extension(at, need, fresh=need is each.needs[0])
            for at, each in enumerate(self._lists)
            for need in each.needs
        ]
        lists = [self._word(self._list_of[step]) for step in graph.steps]
        self._calls = [
            (calls_of(step, locations, rows), rows) for step, rows in zip(graph.steps, lists, strict=True)
        ]
        ends = locations[self._result].arguments("x0") | {"list": Word(Base.NODES)}
        ends |= Location(Word(Base.OUTPUT), self._result.width).arguments("out")
        self._calls.append(([Call(compiled(kernels.copy_listed_rows), ends)], Word(Base.NODES)))
        self._runners: dict[int, Runner] = {}
        self._cycles_a_node = self._expected_cycles()

    def _lay_out(self) -> dict[Hashable, Location]:
        """Each step is a stage, after the one that makes the lists. Pages that no listed row touches cost nothing."""
        steps = self._graph.steps
        last_use: dict[Hashable, int] = {
            read.value: at for at, step in enumerate(steps) for read in reads(step)
        }
        last_use[self._result] = len(steps)
        needs: dict[Hashable, Lifetime] = {}
        outputs = [(at, output) for at, step in enumerate(steps) for output in outputs_of(step)]
        for at, output in outputs:
            needs[output.key] = Lifetime(4 * output.rows * output.stride, at, last_use.get(output.key, at))
        for at, each in enumerate(self._lists):
            needs["list", at] = needs["places", at] = Lifetime(8 * (each.size + 1), 0, len(steps))
        self._buffers, self._arena_bytes = lay_out(needs)
        in_arena = {output.key: Location(self._in_arena(output.key), output.stride) for _, output in outputs}
        return given_locations(self._graph) | in_arena

    def _list_for(self, size: int, needs: set[_Need]) -> int:
        first = min(needs)
        wanted = _List(size, tuple(sorted(needs)))
        if len(needs) == 1 and first.hop == "same" and first.list != _ASKED:  # those asked for may repeat
            return first.list
        if wanted not in self._lists:
            self._lists.append(wanted)
        return self._lists.index(wanted)

    def _trace_back(self) -> None:
        needs: defaultdict[Expr, set[_Need]] = defaultdict(set)
        needs[self._result].add(_Need(_ASKED))
        for step in reversed(self._graph.steps):
            topology = graph_of(step)
            number = self._graph.topologies.index(topology) if topology else 0
            rows = self._list_for(row_count(step), needs[step])
            if keeps_edges(step):
                rows = self._list_for(loop_rows(step), {_Need(rows, "target", number)})
            self._list_of[step] = rows
            by_domain = {
                Domain.TARGET: _Need(rows),
                Domain.SOURCE: _Need(rows, "sources", number),
                Domain.EDGE: _Need(rows, "edges", number),
                Domain.SHARED: _Need(_FIRST_ROW),
            }
            for read in reads(step):
                needs[read.value].add(by_domain[read.input.domain])

    def _in_arena(self, key: Hashable) -> Word:
        return Word(Base.ARENA, self._buffers[key].offset)

    def _word(self, at: int) -> Word:
        given = {_ASKED: Word(Base.NODES), _FIRST_ROW: Word(Base.NONE, address(self._first_row))}
        return given[at] if at in given else self._in_arena(("list", at))

    def _extension(self, at: int, need: _Need, fresh: bool) -> Call:
        """The call that adds to a list the rows of one need."""
        pointers = entries = None
        index = "int64"
        if need.hop != "same":
            topology = self._graph.topologies[need.graph]
            index = topology.index_dtype.name
            if need.hop == "target":
                entries = topology.edges()[1].astype(index)
            else:
                rows = topology.rows()
                pointers = rows.pointers
                entries = rows.columns if need.hop == "sources" else rows.ids
        arguments: dict[str, Word | int] = {
            "list": self._word(need.list),
            "into": self._word(at),
            "fresh": int(fresh),
            "places": self._in_arena(("places", at)),
            "pointers": address(pointers),
            "entries": address(entries),
        }
        return Call(
            compiled(kernels.extend, index, pointers is not None, entries is not None), arguments, entries
        )

    def _expected_cycles(self) -> float:
        """For one node of average degree."""
        lengths = {_ASKED: 1.0, _FIRST_ROW: 1.0}

        def length(need: _Need) -> float:
            if need.hop in ("same", "target"):
                return lengths[need.list]
            topology = self._graph.topologies[need.graph]
            return lengths[need.list] * topology.num_edges / topology.num_targets

        for at, each in enumerate(self._lists):
            lengths[at] = min(each.size, sum(map(length, each.needs)))
        return sum(
            lengths[rows] * counts.cycles(step).total / loop_rows(step)
            for step, rows in self._list_of.items()
        )

    def runner(self, offered: int, nodes: int) -> Runner:
        threads = offered if nodes * self._cycles_a_node >= 2 * MIN_CYCLES_FOR_THREADS else 1
        if (runner := self._runners.get(threads)) is None:
            alone = [0, *[1] * threads]
            stages = [[Chain(self._listing, alone, 1)]]
            stages += [
                [Chain(calls, alone, WHOLE_SHARE, rows if rows.base else None)] for calls, rows in self._calls
            ]
            runner = Runner(stages, threads, self._arena_bytes)
            serial = {count: kept for count, kept in self._runners.items() if count == 1}
            self._runners = serial | {threads: runner}
        return runner
