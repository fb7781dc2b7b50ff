"""The frozen executor: a plan's stages bound to a number of threads, and the memory that its runs use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from edgefuse.backends.cpu import memory
from edgefuse.frozen import counts, driver
from edgefuse.frozen.calls import calls_of
from edgefuse.frozen.driver import Chain
from edgefuse.frozen.stages import WHOLE_SHARE, Group, Stages
from edgefuse.frozen.steps import graph_of
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

MIN_CYCLES_FOR_THREADS = 60_000  # for a second thread to be worth waking


class _Arena(NamedTuple):
    arguments: dict[str, int]
    counters: np.ndarray
    memory: torch.Tensor


class Runner:
    """Runs on several threads at once each take an arena of their own, which is kept for the next."""

    def __init__(
        self, stages: Sequence[Sequence[Chain]], threads: int, arena_bytes: int, scratch_bytes: int = 0
    ) -> None:
        self.threads = threads
        self._stages = stages
        self._table = driver.tables(stages, threads)
        self._kernel = compiled(driver.drive)
        self._arena_bytes = arena_bytes
        self._scratch_bytes = scratch_bytes
        self._idle = [self._new_arena()]

    def _new_arena(self) -> _Arena:
        counters = np.zeros((1 + len(self._stages) * (self.threads + 1)) * driver.COUNTERS_A_LINE, np.int64)
        arena = memory.empty((self._arena_bytes + self.threads * self._scratch_bytes + 64,), torch.uint8)
        start = -(-arena.data_ptr() // 64) * 64
        arguments = {
            "table": address(self._table),
            "threads": self.threads,
            "counters": address(counters),
            "arena": start,
            "scratch": start + self._arena_bytes,
            "scratch bytes": self._scratch_bytes,
            "slots": 0,
            "slot count": 0,
            "yield": driver.yield_address(),
        }
        return _Arena(arguments, counters, arena)

    def rows_at(self, offset: int, rows: int, stride: int) -> torch.Tensor:
        """A part of the arena, for a caller whose runs never overlap."""
        (arena,) = self._idle
        start = arena.arguments["arena"] - arena.memory.data_ptr() + offset
        return arena.memory[start : start + 4 * rows * stride].view(torch.float32).view(rows, stride)

    def run(
        self,
        x: int,
        out: int,
        nodes: int = 0,
        more: np.ndarray | None = None,
        table: np.ndarray | None = None,
    ) -> None:
        """`more` has the addresses of the results after the first. A `table` has no more stages than its own."""
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = self._new_arena()
        arena.counters.fill(0)
        arena.arguments.update(input=x, output=out, nodes=nodes)
        if table is not None:
            arena.arguments["table"] = address(table)
        if more is not None:
            arena.arguments.update({"slots": address(more), "slot count": len(more)})
        self._kernel.launch(self.threads, arena.arguments)
        self._idle.append(arena)


class FullRun:
    """Runs of every row."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self._calls = {step: calls_of(step, stages.locations) for step in stages.graph.steps}
        self._cycles = {step: counts.cycles(step) for step in stages.graph.steps}
        self._is_small = sum(each.total for each in self._cycles.values()) < MIN_CYCLES_FOR_THREADS
        self._runner: Runner | None = None

    def threads_of(self, offered: int) -> int:
        return 1 if self._is_small else offered

    def bounds(self, group: Group, threads: int, rows: range | None = None) -> list[int]:
        """Shares of equal work, of all its rows or of these."""
        rows = range(group.rows) if rows is None else rows
        work = np.zeros(len(rows) + 1)
        for step in group.tiled + group.steps:
            work += self._cycles[step].a_row * np.arange(len(rows) + 1)
            if graph := graph_of(step):
                pointers = graph.rows().pointers[rows.start : rows.stop + 1]
                work += self._cycles[step].an_edge * (pointers - pointers[0])
        inner = rows.start + np.searchsorted(work, work[-1] * np.arange(1, threads) / threads)
        return [rows.start, *inner.tolist(), rows.stop]

    def runner(self, offered: int) -> Runner:
        """Only the latest is kept, or a program that changes its threads would hold an arena for each count."""
        runner = self._runner
        threads = self.threads_of(offered)
        if runner is None or runner.threads != threads:
            chains = [
                [chain for group in groups.values() for chain in self.chains(group, threads)]
                for groups in self.stages.groups
            ]
            runner = self._runner = Runner(
                chains, threads, self.stages.arena_bytes, self.stages.scratch_bytes
            )
        return runner

    def run(self, x: torch.Tensor) -> list[torch.Tensor]:
        """`x` is contiguous float32 of the graph's input shape."""
        outs = [memory.empty(shape, torch.float32) for shape in self.stages.graph.output_shapes]
        more = np.array([out.data_ptr() for out in outs[1:]], np.int64) if len(outs) > 1 else None
        self.runner(thread_count()).run(x.data_ptr(), outs[0].data_ptr(), more=more)
        return outs

    def chains(self, group: Group, threads: int, rows: range | None = None) -> list[Chain]:
        parts = ((group.tiled, WHOLE_SHARE), (group.steps, group.block))
        bounds = self.bounds(group, threads, rows)
        return [
            Chain([call for step in steps for call in self._calls[step]], bounds, block)
            for steps, block in parts
            if steps
        ]
