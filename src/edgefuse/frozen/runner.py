"""A schedule bound to a number of threads, and the memory that its runs use."""

from collections.abc import Sequence

import numpy as np
import torch

from edgefuse.backends.cpu import memory
from edgefuse.frozen import counts, driver
from edgefuse.frozen.calls import calls_of
from edgefuse.frozen.driver import Call, Chain
from edgefuse.frozen.stages import WHOLE_SHARE, Group, Staging
from edgefuse.graph.layouts import address
from edgefuse.jit.compiler import compiled
from edgefuse.jit.launch import thread_count

FEWEST_CYCLES = 60_000  # for a second thread to be worth waking


class Runner:
    """Runs on several threads at once each take an arena of their own, which is kept for the next."""

    def __init__(
        self, stages: Sequence[Sequence[Chain]], threads: int, arena_bytes: int, scratch_bytes: int = 0
    ) -> None:
        self.threads, self._stages, self._table = threads, stages, driver.tables(stages, threads)
        self._kernel, self._idle = (
            compiled(driver.drive),
            list[tuple[dict[str, int], np.ndarray, torch.Tensor]](),
        )
        self._sizes = (arena_bytes, scratch_bytes)
        self._idle.append(self._new_arena())

    def _new_arena(self) -> tuple[dict[str, int], np.ndarray, torch.Tensor]:
        (arena_bytes, scratch_bytes), threads = self._sizes, self.threads
        counters = np.zeros((1 + len(self._stages) * (threads + 1)) * driver.LINE, np.int64)
        arena = memory.empty((arena_bytes + threads * scratch_bytes + 64,), torch.uint8)
        start = -(-arena.data_ptr() // 64) * 64
        arguments = {
            "table": address(self._table),
            "threads": threads,
            "counters": address(counters),
            "arena": start,
        }
        arguments |= {
            "scratch": start + arena_bytes,
            "scratch bytes": scratch_bytes,
            "yield": driver.yield_address(),
        }
        return arguments, counters, arena

    def run(self, x: int, out: int, nodes: int = 0) -> None:
        try:
            taken = self._idle.pop()
        except IndexError:
            taken = self._new_arena()
        arguments, counters, _ = taken
        counters.fill(0)
        arguments["input"], arguments["output"], arguments["nodes"] = x, out, nodes
        self._kernel.launch(self.threads, arguments)
        self._idle.append(taken)


class Whole:
    """Runs of every row."""

    def __init__(self, staging: Staging) -> None:
        self.staging, recipe = staging, staging.recipe
        self._calls: dict[int, list[Call]] = {
            s.out: calls_of(recipe, s, staging.homes.__getitem__) for s in recipe.steps
        }
        self._cycles = {step.out: counts.cycles(recipe, step) for step in recipe.steps}
        self.cycles = sum(
            rows * a_row + edges * an_edge for (rows, a_row), (edges, an_edge) in self._cycles.values()
        )
        self._runner: Runner | None = None

    def threads_of(self, offered: int) -> int:
        return offered if self.cycles >= FEWEST_CYCLES else 1

    def bounds(self, group: Group, threads: int) -> list[int]:
        """Shares of equal work."""
        work = np.zeros(group.rows + 1)
        for step in group.tiled + group.steps:
            (_, a_row), (_, an_edge) = self._cycles[step.out]
            work += a_row * np.arange(group.rows + 1)
            if step.graph is not None:
                work += an_edge * self.staging.recipe.graphs[step.graph].rows().pointers
        return [0, *np.searchsorted(work, work[-1] * np.arange(1, threads) / threads).tolist(), group.rows]

    def runner(self, offered: int) -> Runner:
        """Only the latest is kept, or a program that changes its threads would hold an arena for each count."""
        runner, threads, staging = self._runner, self.threads_of(offered), self.staging
        if runner is None or runner.threads != threads:
            stages = [
                [chain for group in stage.values() for chain in self._chains(group, threads)]
                for stage in staging.stages
            ]
            runner = self._runner = Runner(stages, threads, staging.arena_bytes, staging.scratch_bytes)
        return runner

    def run(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is contiguous float32 of the recipe's shape."""
        recipe = self.staging.recipe
        out = memory.empty(recipe.output_shape, torch.float32)
        self.runner(thread_count()).run(x.data_ptr(), out.data_ptr())
        return out

    def _chains(self, group: Group, threads: int) -> list[Chain]:
        parts = ((group.tiled, WHOLE_SHARE), (group.steps, group.block))
        bounds = self.bounds(group, threads)
        return [
            Chain([call for step in steps for call in self._calls[step.out]], bounds, block)
            for steps, block in parts
            if steps
        ]
