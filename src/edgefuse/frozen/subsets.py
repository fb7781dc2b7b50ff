"""Runs for some rows of the result. The same native call first lists the rows that each step must compute."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from edgefuse.frozen import counts, kernels
from edgefuse.frozen.calls import Home, calls_of
from edgefuse.frozen.driver import Base, Call, Chain, Word
from edgefuse.frozen.recipe import Recipe, Step
from edgefuse.frozen.runner import FEWEST_CYCLES, Runner
from edgefuse.frozen.stages import WHOLE_SHARE, given_homes, lay_out, shapes_written, stride_for
from edgefuse.graph.layouts import address
from edgefuse.ir.expressions import Domain
from edgefuse.jit.compiler import compiled

_ASKED, _FIRST_ROW = -1, -2  # the lists that are given
_SAME = ("same", 0)

Need = tuple[int, tuple[str, int]]  # a list, and the way from its rows to others: a kind and a graph


@dataclass(frozen=True)
class _List:
    size: int  # the rows of the values that it picks from
    needs: tuple[Need, ...]


class Subsets:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._lists, self._first_row = recipe, list[_List](), np.array([1, 0], np.int64)
        self._of_step: dict[int, int] = {}
        self._trace()
        # Each step is a stage, after the one that makes the lists. Pages that no listed row touches cost nothing.
        last_use = {each.value: at for at, step in enumerate(recipe.steps) for each in step.inputs}
        end, homes, needs = len(recipe.steps), given_homes(recipe), dict[Hashable, tuple[int, int, int]]()
        strides = {}
        for at, step in enumerate(recipe.steps):
            for value, (rows, width) in shapes_written(recipe, step).items():
                strides[value] = stride_for(width)
                needs[value] = (4 * rows * strides[value], at, last_use.get(value, end if value > 0 else at))
        needs |= {
            (part, at): (8 * (each.size + 1), 0, end)
            for at, each in enumerate(self._lists)
            for part in ("list", "places")
        }
        self._buffers, self._arena_bytes = lay_out(needs)
        homes |= {value: Home(self._in_arena(value), stride) for value, stride in strides.items()}
        self._listing = [
            self._extend(at, need, fresh=not n)
            for at, each in enumerate(self._lists)
            for n, need in enumerate(each.needs)
        ]
        lists, result = [self._word(self._of_step[step.out]) for step in recipe.steps], recipe.steps[-1].out
        self._calls = [
            (calls_of(recipe, step, homes.__getitem__, each), each)
            for step, each in zip(recipe.steps, lists, strict=True)
        ]
        ends: dict[str, Word | int] = {
            "x0": homes[result].start,
            "x0 stride": strides[result],
            "list": Word(Base.NODES),
        }
        ends |= {"out": Word(Base.OUTPUT), "out stride": recipe.shapes[result][1]}
        self._calls.append(([Call(compiled(kernels.hand_out), ends)], Word(Base.NODES)))
        self._runners: dict[int, Runner] = {}
        self._cycles_a_node = self._expected_cycles()

    def _list_for(self, size: int, needs: set[Need]) -> int:
        (only, way), wanted = min(needs), _List(size, tuple(sorted(needs)))
        if len(needs) == 1 and way == _SAME and only != _ASKED:  # those asked for may repeat
            return only
        if wanted not in self._lists:
            self._lists.append(wanted)
        return self._lists.index(wanted)

    def _trace(self) -> None:
        recipe, needs = self._recipe, defaultdict[int, set[Need]](set)
        needs[recipe.steps[-1].out].add((_ASKED, _SAME))
        for step in reversed(recipe.steps):
            if not needs[step.out]:
                needs[step.out].add((_FIRST_ROW, _SAME))
            rows, graph = self._list_for(recipe.shapes[step.out][0], needs[step.out]), step.graph or 0
            if step.keeps_edges:
                rows = self._list_for(recipe.rows_of(step), {(rows, ("target", graph))})
            self._of_step[step.out] = rows
            ways = {Domain.TARGET: _SAME, Domain.SOURCE: ("sources", graph), Domain.EDGE: ("edges", graph)}
            for each, read in step.reads():
                needs[each.value].add(
                    (rows, ways[read.domain]) if read.domain in ways else (_FIRST_ROW, _SAME)
                )

    def _in_arena(self, key: Hashable) -> Word:
        return Word(Base.ARENA, self._buffers[key].offset)

    def _word(self, at: int) -> Word:
        given = {_ASKED: Word(Base.NODES), _FIRST_ROW: Word(Base.NONE, address(self._first_row))}
        return given[at] if at in given else self._in_arena(("list", at))

    def _extend(self, at: int, need: Need, fresh: bool) -> Call:
        (source, (way, number)), pointers, entries, index = need, None, None, "int64"
        if way != "same":
            graph = self._recipe.graphs[number]
            rows, index = graph.rows(), graph.index_dtype.name
            pointers = None if way == "target" else rows.pointers
            entries = (
                graph.edges()[1].astype(index)
                if way == "target"
                else rows.columns
                if way == "sources"
                else rows.ids
            )
        arguments: dict[str, Word | int] = {
            "list": self._word(source),
            "into": self._word(at),
            "fresh": int(fresh),
        }
        arguments |= {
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
        for at, each in enumerate(self._lists):
            graphs = (
                (rows, None if way in ("same", "target") else self._recipe.graphs[n])
                for rows, (way, n) in each.needs
            )
            lengths[at] = min(
                each.size,
                sum(lengths[rows] * (g.num_edges / g.num_targets if g else 1) for rows, g in graphs),
            )

        def of(step: Step) -> float:
            (rows, a_row), (edges, an_edge) = counts.cycles(self._recipe, step)
            return lengths[self._of_step[step.out]] * (a_row + an_edge * edges / rows)

        return sum(map(of, self._recipe.steps))

    def runner(self, offered: int, nodes: int) -> Runner:
        threads = offered if nodes * self._cycles_a_node >= 2 * FEWEST_CYCLES else 1
        if (runner := self._runners.get(threads)) is None:
            alone = [0, *[1] * threads]
            stages = [[Chain(self._listing, alone, 1)]]
            stages += [
                [Chain(calls, alone, WHOLE_SHARE, rows if rows.base else None)] for calls, rows in self._calls
            ]
            runner = Runner(stages, threads, self._arena_bytes)
            self._runners = {count: kept for count, kept in self._runners.items() if count == 1} | {
                threads: runner
            }
        return runner
