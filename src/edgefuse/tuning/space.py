"""The schedules worth trying for a task on a graph, and the rule that picks the first."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from edgefuse.backends.cpu.edge_batches import gains_by_batching
from edgefuse.backends.cpu.lowering import native_lanes
from edgefuse.backends.cpu.runner import Runner, can_stream, heads_in, needs_edge_ids, packed_panels
from edgefuse.backends.cpu.schedule import LARGEST_TILE, Schedule
from edgefuse.graph.indices import LOOKAHEAD
from edgefuse.graph.layouts import Rows
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Task
from edgefuse.jit.target import host

# What a tile of packed sources may fill of a typical last-level, second-level and first-level cache.
# The race corrects for the real ones.
_CACHE_BYTES = (8 << 20, 512 << 10, 64 << 10)
_FEWEST_EDGES_A_TILE = 4  # in a row, on average: below that, loading and storing partial sums costs more
_PREFETCH = 32
_SHORT_ROW, _LONG_ROW = 8, 16
_MOST_EDGES_TO_ORDER = 1 << 26  # the visiting order is another copy of the edges
_NEAR, _SAMPLE = 4096, 512


@dataclass(frozen=True)
class Space:
    schedule_type: ClassVar[type] = Schedule
    most_challengers: ClassVar[int] = 12
    # Raise this when a schedule comes to run other code, so that stored races are run again.
    revision: ClassVar[int] = 1

    task: Task
    rows: int
    columns: int
    edges: int
    local: bool  # most sources lie near their targets, and are in cache without any help

    @classmethod
    def of(cls, task: Task, topology: Topology) -> "Space":
        reverse = task.program.domain is Domain.SOURCE
        rows = topology.rows(reverse)
        local = topology.memo.once(("local", reverse), lambda: _is_local(rows))
        return cls(task, rows.num_rows, rows.num_columns, topology.num_edges, local)

    def machine(self) -> dict[str, str]:
        return {"cpu": f"{host().cpu} {host().vector_name}"}

    def runner(self, topology: Topology, schedule: Schedule) -> Runner:
        return Runner(self.task, topology, schedule)

    def timed(self, call: Callable[[], Tensor]) -> tuple[Tensor, float]:
        started = time.perf_counter()
        return call(), time.perf_counter() - started

    def needs_order(self, schedule: Schedule) -> bool:
        return bool(schedule.order)

    def layout_beyond(self, best: Schedule, schedule: Schedule) -> tuple[object, ...] | None:
        """What a challenger needs beyond the layouts that the best schedule holds."""
        needs = (schedule.tile, schedule.order) not in ((0, 0), (0, best.order), (best.tile, best.order))
        return (self.task.program.domain, schedule.tile, schedule.order) if needs else None

    @functools.cached_property
    def _degree(self) -> float:
        return self.edges / max(self.rows, 1)

    @functools.cached_property
    def _width(self) -> int:
        """The features of all heads."""
        return self.task.width * self.task.head_count

    @functools.cached_property
    def _lanes(self) -> int:
        return native_lanes(host(), self.task.arithmetic)

    @functools.cached_property
    def _widest_panel(self) -> int:
        """Half the registers hold sums. A max needs two for each vector."""
        return self._lanes * host().registers // (2 if self.task.program.reduce == "sum" else 4)

    def _row_bytes(self, panel: int) -> int:
        width = min(panel, self._width) * max(1, len(packed_panels(self.task)))
        return max(1, width) * host().vector_bytes // self._lanes

    def _tiles(self, tile: int) -> int:
        return -(-self.columns // tile) if tile else 1

    def fit(self, schedule: Schedule) -> Schedule:
        """The nearest schedule that can run here. Equal behaviour gets equal fields."""
        tile = schedule.tile
        while 0 < tile <= LARGEST_TILE and self._tiles(tile) * self.rows > 4 * self.edges + (1 << 16):
            tile *= 2  # its row pointers would outweigh the edges
        if tile >= self.columns or tile > LARGEST_TILE or needs_edge_ids(self.task) or self.task.program.also:
            tile = 0
        panel = max(1, min(schedule.panel, self._width))
        if panel >= self.task.width or not self.task.program.wide:
            panel = heads_in(self.task, panel) * max(self.task.width, 1)
        batch = 1 << schedule.batch.bit_length() - 1 if gains_by_batching(self.task.program) else 1
        schedule = replace(
            schedule,
            panel=panel,
            tile=tile,
            pack=schedule.pack if packed_panels(self.task) else 0,
            batch=batch,
            rows=1 if batch > 1 or self.task.program.domain is Domain.EDGE else schedule.rows,
        )
        return schedule if can_stream(self.task, schedule) else replace(schedule, stream=0)

    def _tiled(self, cache_bytes: int) -> Schedule:
        panel = min(256 // (host().vector_bytes // self._lanes), self._widest_panel)
        tile = 1 << max(6, int(math.log2(cache_bytes / max(self._row_bytes(panel), 256))))
        return self.fit(
            Schedule(
                panel, tile, 1, _PREFETCH // 2 if cache_bytes == _CACHE_BYTES[0] else 0, batch=self._batch
            )
        )

    def _worth_tiling(self, tile: int, fewest: float = _FEWEST_EDGES_A_TILE) -> bool:
        return self._degree / self._tiles(tile) >= fewest

    @functools.cached_property
    def _whole_row(self) -> int:
        """On short rows or costly edges one pass beats two, even if a few sums then live on the stack."""
        if self._degree < _LONG_ROW or gains_by_batching(self.task.program):
            return self._lanes * host().registers
        return self._lanes * host().registers // 2

    @functools.cached_property
    def _batch(self) -> int:
        """Enough edges to fill two vectors, as long as few lanes lie idle at a row's end and the code stays short."""
        lanes = 2 * self._lanes // heads_in(self.task, self._whole_row)
        unrolled = (
            512 // max(min(self._width, self._whole_row), self.task.width, 1)
            if self.task.program.sums_features
            else 8
        )
        return max(1, min(8, lanes, unrolled, int(self._degree)))

    def _exceeds(self, nodes: int, cache_bytes: int) -> bool:
        return nodes * self._row_bytes(self._width) > cache_bytes

    def rule(self) -> Schedule:
        width, tiled = self._width, self._tiled(_CACHE_BYTES[0])
        stream = int(self._exceeds(self.rows, 2 * _CACHE_BYTES[0]))
        spills = self._exceeds(self.columns, _CACHE_BYTES[0]) and not self.local
        if (
            spills
            and self._degree >= _LONG_ROW
            and self._worth_tiling(tiled.tile)
            and not self.task.program.sums_features
        ):
            return tiled
        ragged = width % self._lanes != 0 and width > self._lanes // 2
        pack = self._degree >= _LONG_ROW and (ragged or self.task.result != self.task.arithmetic)
        prefetch = _PREFETCH if self._exceeds(self.columns, _CACHE_BYTES[0]) else _PREFETCH // 2
        prefetch = prefetch if self._exceeds(self.columns, _CACHE_BYTES[1]) else 0
        return self.fit(Schedule(self._whole_row, 0, int(pack), prefetch, stream=stream, batch=self._batch))

    def challengers(self, best: Schedule) -> list[Schedule]:
        """Other kinds of schedule first, then the neighbours of the best so far."""
        line, spills = 64 * self._lanes // host().vector_bytes, self._exceeds(self.columns, _CACHE_BYTES[0])
        plain = Schedule(self._whole_row, 0, 0, _PREFETCH, stream=best.stream, batch=best.batch)
        kinds = [plain, *map(self._tiled, _CACHE_BYTES)]
        if spills:
            kinds.append(
                replace(plain, panel=line * (1 if self.columns * 128 > _CACHE_BYTES[0] else 2), pack=1)
            )
        if (not self.local or self._degree < _SHORT_ROW) and self.edges < _MOST_EDGES_TO_ORDER:
            if self._exceeds(self.columns, 4 * _CACHE_BYTES[1]):
                kinds.append(replace(plain if best.tile else best, order=1))
            if (
                self._width <= 2 * self._lanes and self._degree >= _LONG_ROW
            ):  # rows of like length, side by side
                kinds.append(replace(plain if best.tile else best, order=1, rows=4))
        neighbours = [replace(best, pack=1 - best.pack)]
        neighbours += [
            replace(best, batch=batch) for batch in (best.batch * 2, best.batch // 2) if 1 <= batch <= 8
        ]
        neighbours += [
            replace(best, prefetch=ahead)
            for ahead in (2 * best.prefetch or _PREFETCH // 2, best.prefetch // 2 & -16)
            if ahead <= LOOKAHEAD
        ]
        narrower = 1 << max(0, (best.panel - 1).bit_length() - 1)
        panels = [
            panel for panel in (narrower, 2 * best.panel) if line <= panel <= self._lanes * host().registers
        ]
        if best.tile and 2 * best.panel in panels:  # as many bytes, in half the passes
            neighbours.append(replace(best, panel=2 * best.panel, tile=best.tile // 2))
        neighbours += [replace(best, panel=panel) for panel in panels]
        neighbours += [replace(best, tile=tile) for tile in (best.tile * 2, best.tile // 2)]
        if self._exceeds(self.rows, _CACHE_BYTES[0] // 2):
            neighbours.append(replace(best, stream=1 - best.stream))
        fitted = dict.fromkeys(map(self.fit, kinds + neighbours))
        return [
            s
            for s in fitted
            if s != best and (not s.tile or self._worth_tiling(s.tile, _FEWEST_EDGES_A_TILE / 2))
        ]

    def likeness(self) -> dict[str, int | bool]:
        """Graphs that agree on this share their stored choices."""
        sizes = {"rows": self.rows, "columns": self.columns, "degree": self._degree}
        return {name: 1 << round(math.log2(max(size, 1))) for name, size in sizes.items()} | {
            "local": self.local
        }


def _is_local(rows: Rows) -> bool:
    if rows.num_columns <= 4 * _NEAR or not len(rows.columns):
        return False
    positions = np.linspace(0, len(rows.columns) - 1, _SAMPLE).astype(rows.pointers.dtype)
    positions = np.minimum(positions, len(rows.columns) - 1)
    diagonal = (np.searchsorted(rows.pointers, positions, "right") - 1) * (rows.num_columns / rows.num_rows)
    return bool((abs(rows.columns[positions] - diagonal) < _NEAR).mean() > 0.45)
