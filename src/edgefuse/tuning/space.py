"""The CPU's schedules for a task on a graph: the rule that picks the first, and the race's challengers."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np

from edgefuse.backends.cpu.edge_batches import gains_by_batching
from edgefuse.backends.cpu.lowering import native_lanes
from edgefuse.backends.cpu.runner import Runner, can_stream, heads_in, needs_edge_ids, packed_panels
from edgefuse.backends.cpu.schedule import LARGEST_TILE, Schedule
from edgefuse.graph.indices import LOOKAHEAD
from edgefuse.graph.layouts import Rows
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Apply, Domain, walk
from edgefuse.ir.program import Task
from edgefuse.jit.target import host

T = TypeVar("T")

# What a tile of packed sources may fill of each typical cache. The race corrects for the real ones.
_L3_BYTES = 8 << 20
_L2_BYTES = 512 << 10
_L1_BYTES = 64 << 10
_MIN_EDGES_PER_TILE = 4  # in a row, on average: below that, loading and storing partial sums costs more
_MAX_NARROW_ROW_BYTES = 128
_PREFETCH_EDGES = 32
_SHORT_ROW_EDGES = 8
_LONG_ROW_EDGES = 16
_MAX_EDGES_TO_REORDER = 1 << 26  # the reordered rows are another copy of the edges
_NEAR_DIAGONAL_NODES = 4096
_LOCALITY_SAMPLE_EDGES = 512
_DETAILS = ("prefetch", "stream")  # the fields that do not change which memory is read, or in which order


@dataclass(frozen=True)
class BaseSpace:
    """What the search spaces of the CPU and the GPU share."""

    task: Task
    rows: int
    columns: int
    edges: int

    @functools.cached_property
    def _degree(self) -> float:
        return self.edges / max(self.rows, 1)

    def timed(self, call: Callable[[], T]) -> tuple[T, float]:
        started = time.perf_counter()
        return call(), time.perf_counter() - started

    def graph_key(self) -> dict[str, int | bool]:
        """Graphs that agree on this share their stored choices."""
        sizes = {"rows": self.rows, "columns": self.columns, "degree": self._degree}
        return {name: 1 << round(math.log2(max(size, 1))) for name, size in sizes.items()}


@dataclass(frozen=True)
class Space(BaseSpace):
    schedule_type: ClassVar[type] = Schedule
    max_challengers: ClassVar[int] = 12
    min_budget_seconds: ClassVar[float] = 0.1  # for about five compiles, which a step's races share
    compiles_in_bind: ClassVar[bool] = False
    # Raise this when a schedule comes to walk the edges in another way, so that stored races are run again.
    revision: ClassVar[int] = 1

    local: bool  # most sources lie near their targets, and are in cache without any help
    is_renumbered: bool = False

    @classmethod
    def of(cls, task: Task, topology: Topology) -> "Space":
        reverse = task.program.domain is Domain.SOURCE
        rows = topology.rows(reverse)
        local = topology.memo.once(("local", reverse), lambda: _is_local(rows))
        return cls(task, rows.num_rows, rows.num_columns, topology.num_edges, local, rows.is_renumbered)

    def machine(self) -> dict[str, str]:
        return {"cpu": f"{host().cpu} {host().vector_name}"}

    def runner(self, topology: Topology, schedule: Schedule) -> Runner:
        return Runner(self.task, topology, schedule)

    def needs_order(self, schedule: Schedule) -> bool:
        return bool(schedule.order)

    def repeats(self, schedule: Schedule, best: Schedule, loser: Schedule) -> bool:
        """Whether it makes the change to `best` that has lost before, when only some detail was different."""
        same = {name: value for name, value in vars(schedule).items() if value == getattr(best, name)}
        return replace(loser, **{name: same[name] for name in _DETAILS if name in same}) == schedule

    def extra_layout(self, best: Schedule, schedule: Schedule) -> tuple[object, ...] | None:
        """A key for the layout that a challenger needs and the best schedule does not hold, if there is one."""
        needs = (schedule.tile, schedule.order) not in ((0, 0), (0, best.order), (best.tile, best.order))
        return (self.task.program.domain, schedule.tile, schedule.order) if needs else None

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
        if self.is_renumbered:  # a batch reads few of a table's rows, and in no order
            schedule = replace(schedule, tile=0, pack=0, order=0)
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
        """A schedule whose packed tiles fit a cache of that size."""
        panel = min(256 // (host().vector_bytes // self._lanes), self._widest_panel)
        tile = 1 << max(6, int(math.log2(cache_bytes / max(self._row_bytes(panel), 256))))
        prefetch = _PREFETCH_EDGES // 2 if cache_bytes == _L3_BYTES else 0
        return self.fit(Schedule(panel, tile, pack=1, prefetch=prefetch, batch=self._batch))

    def _narrow_tiles(self) -> Schedule | None:
        """For narrow rows that overflow L2. Each edge then waits for L3, which takes far longer than its addition."""
        row_bytes = self._row_bytes(self._width)
        if self.local or row_bytes > _MAX_NARROW_ROW_BYTES or not self._exceeds(self.columns, 4 * _L2_BYTES):
            return None
        tile = min(1 << int(math.log2(2 * _L2_BYTES / row_bytes)), LARGEST_TILE)
        tiled = self.fit(Schedule(self._width, tile, pack=1, prefetch=0))
        is_worth_it = tiled.tile and self._is_plain_gather and self._worth_tiling(tiled.tile, _LONG_ROW_EDGES)
        return tiled if is_worth_it else None

    def _worth_tiling(self, tile: int, min_edges: float = _MIN_EDGES_PER_TILE) -> bool:
        return self._degree / self._tiles(tile) >= min_edges

    @functools.cached_property
    def _untiled_panel(self) -> int:
        """On short rows or costly edges one pass beats two, even if a few sums then live on the stack."""
        if self._degree < _LONG_ROW_EDGES or gains_by_batching(self.task.program):
            return self._lanes * host().registers
        return self._lanes * host().registers // 2

    @functools.cached_property
    def _batch(self) -> int:
        """Enough edges to fill two vectors, as long as few lanes lie idle at a row's end and the code stays short."""
        edges = min(8, 2 * self._lanes // heads_in(self.task, self._untiled_panel), int(self._degree))
        if self.task.program.sums_features:  # each edge's dot product is unrolled
            edges = min(edges, 512 // max(min(self._width, self._untiled_panel), self.task.width, 1))
        return max(1, edges)

    def _exceeds(self, nodes: int, cache_bytes: int) -> bool:
        """Whether the features of so many nodes overflow a cache of that size."""
        return nodes * self._row_bytes(self._width) > cache_bytes

    def rule(self) -> Schedule:
        """The schedule that runs first, and the only one when tuning is off."""
        has_long_rows = self._degree >= _LONG_ROW_EDGES
        misses_l3 = self._exceeds(self.columns, _L3_BYTES)
        if misses_l3 and has_long_rows and not (self.local or self.task.program.sums_features):
            tiled = self._tiled(_L3_BYTES)
            if self._worth_tiling(tiled.tile):
                return tiled
        if narrow := self._narrow_tiles():
            return narrow
        is_unaligned = self._width % self._lanes != 0 and self._width > self._lanes // 2
        pack = int(has_long_rows and (is_unaligned or self.task.result != self.task.arithmetic))
        prefetch = 0
        if self._exceeds(self.columns, _L2_BYTES):
            prefetch = _PREFETCH_EDGES if misses_l3 else _PREFETCH_EDGES // 2
        stream = int(self._exceeds(self.rows, 2 * _L3_BYTES))
        return self.fit(Schedule(self._untiled_panel, 0, pack, prefetch, stream=stream, batch=self._batch))

    def challengers(self, best: Schedule) -> list[Schedule]:
        """Other kinds of schedule first, then the neighbours of the best so far."""
        fitted = dict.fromkeys(map(self.fit, [*self._other_kinds(best), *self._neighbours(best)]))
        fitted.pop(best, None)
        return [schedule for schedule in fitted if self._may_win(schedule, best)]

    def _may_win(self, schedule: Schedule, best: Schedule) -> bool:
        """Rules out those that move more memory than they can save, which are also the slowest to try."""
        if schedule.tile and not self._worth_tiling(schedule.tile):
            return False
        if schedule.prefetch > best.prefetch and not self._exceeds(self.columns, _L2_BYTES):
            return False
        if best.stream and schedule == replace(best, stream=0) and self._exceeds(self.rows, 4 * _L3_BYTES):
            return False
        if not self._is_plain_gather:
            return True
        # Packing and each further panel are a pass over the nodes, which only many edges for each node repay.
        if schedule.pack > best.pack and self.edges < _LONG_ROW_EDGES * self.columns:
            return False
        return self._degree >= _LONG_ROW_EDGES or schedule.panel >= min(best.panel, self._widest_panel)

    @functools.cached_property
    def _is_plain_gather(self) -> bool:
        """Whether an edge costs little more than the reading of its source's row."""
        program = self.task.program
        ops = {node.op for node in walk(program.message) if isinstance(node, Apply)}
        return ops <= {"add", "sub", "mul"} and not (program.sums_features or gains_by_batching(program))

    @functools.cached_property
    def _waits_for_additions(self) -> bool:
        """Whether a row has so few vectors, and so many edges, that the latency of its additions limits it."""
        return self._width <= 2 * self._lanes and self._degree >= _LONG_ROW_EDGES

    @functools.cached_property
    def _line_features(self) -> int:
        """How many features fill a cache line."""
        return 64 * self._lanes // host().vector_bytes

    def _other_kinds(self, best: Schedule) -> Iterator[Schedule]:
        prefetch = _PREFETCH_EDGES if self._exceeds(self.columns, _L2_BYTES) else 0
        plain = Schedule(self._untiled_panel, 0, 0, prefetch, stream=best.stream, batch=best.batch)
        may_reorder = self.edges < _MAX_EDGES_TO_REORDER
        is_plain_reduction = self._is_plain_gather and self.task.program.domain is not Domain.EDGE
        is_in_cache = not self._exceeds(self.columns, 4 * _L2_BYTES)
        if may_reorder and is_plain_reduction and is_in_cache and self._waits_for_additions:
            rows = 4 if self._degree >= 3 * _LONG_ROW_EDGES else 2
            pack = int(best.pack or self._width < self._lanes)
            yield Schedule(self._untiled_panel, 0, pack, prefetch=0, order=1, rows=rows)
        yield from map(self._tiled, (_L1_BYTES, _L2_BYTES, _L3_BYTES))
        yield plain
        if (not self.local or self._degree < _SHORT_ROW_EDGES) and may_reorder:
            reordered = replace(plain if best.tile else best, order=1)
            if self._exceeds(self.columns, 4 * _L2_BYTES):
                yield reordered
            if self._waits_for_additions and not self._exceeds(self.columns, _L3_BYTES):
                # Reordering puts rows of similar length side by side.
                yield from (replace(reordered, rows=rows) for rows in (2, 4))
        if self._exceeds(self.columns, _L3_BYTES):  # a narrow panel of all sources may still fit
            lines = 1 if self.columns * 128 > _L3_BYTES else 2
            yield replace(plain, panel=lines * self._line_features, pack=1)

    def _neighbours(self, best: Schedule) -> Iterator[Schedule]:
        """Those that gain most often come first, since a race may not reach the last."""
        if self._exceeds(self.rows, _L3_BYTES // 2):
            yield replace(best, stream=1 - best.stream)
        yield from (replace(best, batch=n) for n in (best.batch * 2, best.batch // 2) if 1 <= n <= 8)
        narrower = 1 << max(0, (best.panel - 1).bit_length() - 1)
        widest = self._lanes * host().registers
        panels = [n for n in (narrower, 2 * best.panel) if self._line_features <= n <= widest]
        if best.tile and 2 * best.panel in panels:  # as many bytes, in half the passes
            yield replace(best, panel=2 * best.panel, tile=best.tile // 2)
        distances = (best.prefetch // 2 & -16, 2 * best.prefetch or _PREFETCH_EDGES // 2)
        yield from (replace(best, prefetch=n) for n in distances if n <= LOOKAHEAD)
        yield replace(best, pack=1 - best.pack)
        yield from (replace(best, tile=n) for n in (best.tile * 2, best.tile // 2))
        yield from (replace(best, panel=n) for n in panels)

    def graph_key(self) -> dict[str, int | bool]:
        return super().graph_key() | {"local": self.local}


def _is_local(rows: Rows) -> bool:
    """Whether many of a sample of the edges lie near the diagonal of the adjacency matrix."""
    if rows.num_columns <= 4 * _NEAR_DIAGONAL_NODES or not len(rows.columns):
        return False
    positions = np.linspace(0, len(rows.columns) - 1, _LOCALITY_SAMPLE_EDGES).astype(rows.pointers.dtype)
    positions = np.minimum(positions, len(rows.columns) - 1)
    diagonal = (np.searchsorted(rows.pointers, positions, "right") - 1) * (rows.num_columns / rows.num_rows)
    return bool((abs(rows.columns[positions] - diagonal) < _NEAR_DIAGONAL_NODES).mean() > 0.45)
