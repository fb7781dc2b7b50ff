"""The search space of GPU schedules, and the rule that picks the first. It has the same methods as `space.Space`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from edgefuse.backends.triton.runner import Runner
from edgefuse.backends.triton.schedule import Schedule, panel_shape, power_of_two
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, walk
from edgefuse.ir.program import Task
from edgefuse.jit import triton_compiler
from edgefuse.tuning.space import BaseSpace, T

_THREADS_PER_WARP = 32
_ELEMENTS_PER_THREAD = 4  # one 128-bit load of float32
_MAX_BLOCK_ELEMENTS = 1 << 14  # beyond this, registers spill
# Features times edges. A shorter kernel takes under half a millisecond, and would not repay another compile.
_MIN_TIMED_WORK = 1 << 30
_SHORT_ROW_EDGES = 12


@dataclass(frozen=True)
class GpuSpace(BaseSpace):
    schedule_type: ClassVar[type] = Schedule
    max_challengers: ClassVar[int] = 5
    min_budget_seconds: ClassVar[float] = 2.0  # Triton takes about a second to compile each
    compiles_in_bind: ClassVar[bool] = True  # which knows the strides
    revision: ClassVar[int] = 1  # as in `Space`

    device: torch.device

    @classmethod
    def of(cls, task: Task, topology: Topology, device: torch.device) -> "GpuSpace":
        sizes = (topology.num_sources, topology.num_targets)
        rows, columns = sizes if task.program.domain is Domain.SOURCE else sizes[::-1]
        return cls(task, rows, columns, topology.num_edges, device)

    @functools.cached_property
    def is_small(self) -> bool:
        return self.edges * self.task.width * self.task.head_count < _MIN_TIMED_WORK

    def machine(self) -> dict[str, str]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "interpreter"
        return {"gpu": name}

    def runner(self, topology: Topology, schedule: Schedule) -> Runner:
        return Runner(self.task, topology.on(self.device), schedule)

    def timed(self, call: Callable[[], T]) -> tuple[T, float]:
        if self.device.type != "cuda":
            return super().timed(call)
        with torch.cuda.device(self.device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            out = call()
            end.record()
        end.synchronize()
        return out, start.elapsed_time(end) / 1e3

    def needs_order(self, schedule: Schedule) -> bool:
        return False

    def repeats(self, schedule: Schedule, best: Schedule, loser: Schedule) -> bool:
        return False

    def extra_layout(self, best: Schedule, schedule: Schedule) -> None:
        """All schedules walk one layout."""

    def fit(self, schedule: Schedule) -> Schedule:
        """The nearest schedule that can run here. Equal behaviour gets equal fields."""
        panel = math.prod(panel_shape(self.task, schedule.panel))
        block = max(1, min(power_of_two(schedule.block), _MAX_BLOCK_ELEMENTS // panel, 1024))
        unroll = 1 if self.task.program.domain is Domain.EDGE else max(1, min(schedule.unroll, 8))
        return Schedule(block, min(panel, 512), min(power_of_two(schedule.warps), 16), unroll)

    def rule(self) -> Schedule:
        """A vector for each thread, and as many edges in flight as short rows and the registers allow.

        Where a row is not whole vectors, or has heads, Triton spreads it over a program's warps. One is then faster.
        """
        heads, features = panel_shape(self.task)
        walks_rows = self.task.program.domain is not Domain.EDGE and self.edges > self.rows
        is_ragged = features > _ELEMENTS_PER_THREAD and self.task.width % _ELEMENTS_PER_THREAD != 0
        is_spread = walks_rows and (heads > 1 or is_ragged)
        warps = max(1 if is_spread else 4, heads * features // (8 * _ELEMENTS_PER_THREAD * _THREADS_PER_WARP))
        block = warps * _THREADS_PER_WARP * min(_ELEMENTS_PER_THREAD, features) // (heads * features)
        is_long = len(walk(*self.task.program.on_edges)) > 12
        has_short_rows = self.edges < _SHORT_ROW_EDGES * self.rows
        if not walks_rows:
            unroll = 1
        elif is_spread or not (is_long or has_short_rows):
            unroll = 4
        else:
            unroll = 2
        if triton_compiler.is_interpreted():  # whose time grows with programs and with idle lanes
            block = 256
            unroll = 2
        return self.fit(Schedule(block, heads * features, warps, unroll))

    def challengers(self, best: Schedule) -> list[Schedule]:
        neighbours = [
            replace(best, block=best.block * 2, panel=max(best.panel // 2, min(best.panel, 32))),
            replace(best, unroll=best.unroll // 2),
            replace(best, block=best.block // 2, warps=best.warps // 2),
            replace(best, unroll=best.unroll * 2),
            replace(best, block=best.block * 2),
        ]
        return [each for each in dict.fromkeys(map(self.fit, neighbours)) if each != best]
