"""`Topology`: the validated edges of one graph, with every layout of them that is in use. All kernels run on one."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import process, watch
from edgefuse.core.errors import GraphError
from edgefuse.graph import layouts, row_order, small_layouts
from edgefuse.graph.content import Owned
from edgefuse.graph.devices import cacheable, is_gpu, uses_triton
from edgefuse.graph.indices import as_array, checked_copy, index_dtype, with_one_loop_each
from edgefuse.graph.layouts import Rows, Tiles
from edgefuse.graph.memo import Memo
from edgefuse.graph.resident import Resident, with_loops

Indices = np.ndarray | Tensor

_BLOCK_EDGES = 1 << 22
_LayoutKey = tuple[bool, int, bool]  # the arguments of `Topology.layout`


class Topology:
    """Immutable. With `reverse` a layout has a row for each source, otherwise for each target.

    Given tensors, it stays on their device, and the edges are copied to the host only when they are needed there.
    """

    is_part = (
        False  # of another, cut out for the rows that are read. The program never gets its kernels' results
    )

    @watch.point("prepare")
    def __init__(
        self, sources: Indices, targets: Indices, num_sources: int, num_targets: int, loops: int | None = None
    ) -> None:
        """With `loops`, the given self loops make way for one at each of the first so many nodes, which come last."""
        if loops is not None and loops > min(num_sources, num_targets):
            raise GraphError(f"{loops} self loops do not fit {num_sources} sources and {num_targets} targets")
        self.num_sources = num_sources
        self.num_targets = num_targets
        self.index_dtype = index_dtype(num_sources, num_targets, len(sources) + (loops or 0))
        self.memo = Memo()
        self._resident = None
        self._edge_list: tuple[np.ndarray, np.ndarray] | None = None  # until the first layout replaces it
        if isinstance(sources, Tensor) and isinstance(targets, Tensor):
            dtype = getattr(torch, self.index_dtype.name)
            ends = (sources, targets) if loops is None else with_loops(sources, targets, loops)
            self._resident = Resident.checked(*ends, (num_sources, num_targets), dtype)
            self.num_edges = len(ends[0])
        else:
            copies = self._checked_copies(sources, targets)
            self._edge_list = copies if loops is None else with_one_loop_each(*copies, loops)
            self.num_edges = len(self._edge_list[0])
        self._rows: dict[bool, Rows] = {}
        self._derived: weakref.WeakValueDictionary[_LayoutKey, Any] = weakref.WeakValueDictionary()

    @classmethod
    def of_rows(cls, rows: Rows) -> "Topology":
        """From a layout by target that was cut from another topology's, and so needs no checking."""
        nothing = rows.columns[:0]
        topology = cls(nothing, nothing, rows.num_columns, rows.num_rows)
        topology.is_part = True
        topology.num_edges = len(rows.columns)
        topology.index_dtype = rows.columns.dtype
        topology._edge_list = None
        topology._rows[False] = rows
        return topology

    def _checked_copies(self, sources: Any, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        return (
            checked_copy(sources, self.num_sources, "source", self.index_dtype),
            checked_copy(targets, self.num_targets, "target", self.index_dtype),
        )

    def _copy_to_host(self) -> None:
        if self._resident and self._edge_list is None and not self._rows:
            ends = map(as_array, (self._resident.sources, self._resident.targets))
            self._edge_list = self._checked_copies(*ends)

    def on(self, device: torch.device) -> Resident:
        if self._resident and self._resident.device == device:
            return self._resident

        def upload() -> Resident:
            with cacheable():
                sources, targets = (
                    torch.from_numpy(e.astype(self.index_dtype)).to(device) for e in self.edges()
                )
            return Resident(sources, targets, (self.num_sources, self.num_targets))

        return self.memo.once(device, upload)

    def ends(self, device: torch.device) -> Tensor:
        """As `edges`, on any device."""
        if not is_gpu(device):
            return torch.from_numpy(self.edges()).to(device)
        return torch.stack([self.on(device).sources, self.on(device).targets]).long()

    def values(self, kind: str, dtype: str, device: torch.device) -> Tensor:
        """As `host_values`, but on that device if it is a GPU."""
        owned = self.on(device).values(kind, dtype) if uses_triton(device) else self.host_values(kind, dtype)
        return owned.tensor()

    def host_values(self, kind: str, dtype: str) -> Owned:
        """The "divisors" of a mean are each target's degree, or 1 if that is 0; its "scales" are degree ** -0.5, or 0.

        The "ranks" count, for each edge, the edges into its target that come before it in the caller's order.
        """
        return self.memo.once((kind, dtype), lambda: Owned(self._host_values(kind, dtype)))

    def _host_values(self, kind: str, dtype: str) -> np.ndarray:
        degrees = self.degrees()
        if kind == "ranks":
            ranks = np.empty(self.num_edges, dtype)
            starts = np.repeat(np.cumsum(degrees) - degrees, degrees)
            ranks[np.argsort(self.edges()[1], kind="stable")] = np.arange(self.num_edges) - starts
            return ranks
        divisors = np.maximum(degrees, 1)
        return (divisors if kind == "divisors" else (degrees > 0) / np.sqrt(divisors)).astype(dtype)

    def rows(self, reverse: bool = False) -> Rows:
        if reverse not in self._rows:
            with process.lock:
                self._copy_to_host()
                if self._edge_list is not None:
                    self._build_first_layout(reverse, *self._edge_list)
                    self._edge_list = None
                if reverse not in self._rows:
                    self._rows[reverse] = layouts.transposed(self._rows[not reverse])
        return self._rows[reverse]

    def _build_first_layout(self, reverse: bool, sources: np.ndarray, targets: np.ndarray) -> None:
        if small_layouts.is_small(self.num_sources, self.num_targets, self.num_edges):
            both = small_layouts.sorted_both_ways(sources, targets, self.num_sources, self.num_targets)
            self._rows = {False: both.by_target, True: both.by_source}
            return
        ends = {
            False: (targets, self.num_targets, sources, self.num_sources),
            True: (sources, self.num_sources, targets, self.num_targets),
        }
        for side in (reverse, not reverse):
            if rows := layouts.already_grouped(*ends[side]):
                self._rows[side] = rows
                return
        self._rows[reverse] = layouts.sorted_rows(*ends[reverse])

    def communities(self, reverse: bool) -> row_order.Communities:
        """Those that an ordered layout needs. Hold `process.lock` to use them."""
        key = ("communities", reverse and self.num_sources != self.num_targets)
        return self.memo.once(key, lambda: row_order.Communities(self.rows(reverse)))

    def layout(self, reverse: bool, tile: int, ordered: bool) -> Rows | Tiles:
        """Shared by all runners that hold it, and freed with the last of them, as when a schedule loses a race."""
        if not (tile or ordered):
            return self.rows(reverse)
        with process.lock:
            layout = self._derived.get((reverse, tile, ordered))
            if layout is None:
                if tile:
                    layout = layouts.tiled(self.layout(reverse, 0, ordered), tile)  # type: ignore[arg-type]
                else:
                    layout = row_order.reordered(self.rows(reverse), self.communities(reverse).labels())
                self._derived[reverse, tile, ordered] = layout
            return layout

    def edges(self) -> np.ndarray:
        """A new [2, edges] array of sources and targets, in the caller's order."""
        with process.lock:
            self._copy_to_host()
            if self._edge_list is not None:
                return np.stack(self._edge_list, dtype=np.int64)
            reverse, rows = next(iter(self._rows.items()))
        edges = np.empty((2, self.num_edges), np.int64)
        order = slice(None) if rows.ids is None else rows.ids
        edges[int(reverse), order] = rows.columns
        edges[int(not reverse), order] = np.repeat(np.arange(rows.num_rows), np.diff(rows.pointers))
        return edges

    def degrees(self) -> np.ndarray:
        """The number of edges into each target."""
        with process.lock:
            self._copy_to_host()
            if False in self._rows:
                return np.diff(self._rows[False].pointers)
            targets = self._rows[True].columns if self._edge_list is None else self._edge_list[1]
        counts = np.zeros(self.num_targets, np.int64)
        for start in range(0, self.num_edges, _BLOCK_EDGES):  # bincount would widen the whole array at once
            counts += np.bincount(targets[start : start + _BLOCK_EDGES], minlength=self.num_targets)
        return counts

    def diagonal(self) -> "Topology":
        """A loop on each target and no other edge, for programs that work row by row."""

        def build() -> Topology:
            count = self.num_targets
            nodes = torch.arange(count, device=self._resident.device) if self._resident else np.arange(count)
            return Topology(nodes, nodes, count, count)

        return self.memo.once("diagonal", build)

    @property
    def nbytes(self) -> int:
        with process.lock:
            parts = [*(self._edge_list or ()), *self._rows.values(), *self._derived.values()]
        return sum(part.nbytes for part in (*parts, self.memo, self._resident) if part is not None)
