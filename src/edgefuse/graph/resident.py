"""A graph's edges and layouts on a GPU, built there with torch's ops. Each step waits for it once or twice."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from edgefuse.graph.content import Owned
from edgefuse.graph.devices import cacheable
from edgefuse.graph.indices import out_of_range
from edgefuse.graph.memo import Memo

PIECE = 128  # the fewest edges in a piece. It sets the order of a sum, so it is fixed and not tuned


@dataclass(frozen=True, eq=False)
class Pieces:
    """Rows, with the long ones cut into pieces, and sorted by length so that neighbours finish together.

    Each table has the columns (row, start, length, slot). In `walk` the start is a place in `columns`, and a piece of a
    cut row leaves its partial result in its slot; that of a whole row is -1. `join` has a line for each cut row, which
    starts at the row's first slot.
    """

    walk: Tensor
    join: Tensor
    slots: int
    columns: Tensor
    ids: Tensor | None  # the caller's number for the edge at each place; None if they are the same
    arranged: dict[Hashable, Tensor] = field(default_factory=dict)  # fixed edge values, in this order

    @property
    def nbytes(self) -> int:
        tensors = (self.walk, self.join, self.columns, self.ids, *list(self.arranged.values()))
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)


class Resident:
    """The edges on one device. The constructor takes valid indices that nobody else holds; `checked` takes any."""

    def __init__(
        self, sources: Tensor, targets: Tensor, sizes: tuple[int, int], piece: int | None = None
    ) -> None:
        self.sources = sources
        self.targets = targets
        self.sizes = sizes
        self.device = sources.device
        self._min_piece_edges = piece or PIECE
        self._memo = Memo()

    @classmethod
    def checked(
        cls, sources: Tensor, targets: Tensor, sizes: tuple[int, int], dtype: torch.dtype
    ) -> Resident:
        with cacheable():
            ends = torch.stack([sources, targets])  # what is checked is what is kept
            bounds = torch.stack(ends.aminmax(dim=1), 1).tolist() if len(sources) else []
            for (low, high), nodes, count, role in zip(
                bounds, ends, sizes, ("source", "target"), strict=False
            ):
                if low < 0 or high >= count:
                    edge = int(((nodes < 0) | (nodes >= count)).nonzero()[0])
                    raise out_of_range(edge, role, int(nodes[edge]), count)
            return cls(ends[0].to(dtype, copy=True), ends[1].to(dtype, copy=True), sizes)

    @property
    def nbytes(self) -> int:
        return self.sources.nbytes + self.targets.nbytes + self._memo.nbytes

    def pieces(self, reverse: bool) -> Pieces:
        return self._memo.once(reverse, lambda: self._cut(reverse))

    @cacheable()
    def _cut(self, reverse: bool) -> Pieces:
        rows, columns = (self.sources, self.targets) if reverse else (self.targets, self.sources)
        num_rows, num_columns = self.sizes if reverse else self.sizes[::-1]
        nodes = torch.arange(num_rows + 1, device=self.device)
        keys, ids = torch.sort(rows.long() * num_columns + columns, stable=True)
        pointers = torch.searchsorted(keys, nodes * num_columns)
        del keys
        degrees = pointers.diff()
        longest, moved = torch.stack(
            [degrees.amax() if num_rows else pointers[0], (ids[1:] < ids[:-1]).sum()]
        ).tolist()
        dtype = columns.dtype
        in_order = (columns[ids], ids.to(dtype)) if moved else (columns, None)
        if longest > self._min_piece_edges:
            walk, join, slots = self._tables_with_hubs(pointers, degrees)
        else:
            walk = torch.stack([nodes[:-1], pointers[:-1], degrees, torch.full_like(degrees, -1)], 1)
            join = walk[:0]
            slots = 0
        walk = walk.to(dtype)
        return Pieces(
            walk[walk[:, 2].argsort(descending=True, stable=True)], join.to(dtype), slots, *in_order
        )

    def _tables_with_hubs(self, pointers: Tensor, degrees: Tensor) -> tuple[Tensor, Tensor, int]:
        """`walk` in the order of the rows, `join`, and the number of slots."""
        # With the square root, neither a hub's pieces nor their number can keep the rest waiting.
        lengths = degrees.double().sqrt().ceil().long().clamp(min=self._min_piece_edges)
        parts = ((degrees + lengths - 1) // lengths).clamp(min=1)
        is_cut = parts > 1
        slots = parts * is_cut
        cut, all_slots = torch.stack([is_cut.sum(), slots.sum()]).tolist()  # in one transfer
        count = len(degrees) - cut + all_slots

        row = torch.repeat_interleave(parts, output_size=count)
        nth = torch.arange(count, device=self.device) - (parts.cumsum(0) - parts)[row]
        full_length = lengths[row]
        start = pointers[row] + nth * full_length
        first_slots = slots.cumsum(0) - slots
        length = torch.minimum(full_length, pointers[1:][row] - start)
        walk = torch.stack([row, start, length, torch.where(is_cut[row], first_slots[row] + nth, -1)], 1)
        hubs = parts.argsort(descending=True, stable=True)[:cut]
        return (
            walk,
            torch.stack([hubs, first_slots[hubs], parts[hubs], torch.full_like(hubs, -1)], 1),
            all_slots,
        )

    def values(self, kind: str, dtype: str) -> Owned:
        """The "divisors", "scales" or "ranks" that `Topology` describes."""
        return self._memo.once((kind, dtype), lambda: self._values(kind, getattr(torch, dtype)))

    @cacheable()
    def _values(self, kind: str, dtype: torch.dtype) -> Owned:
        targets = self.targets.long()
        degrees = targets.new_zeros(self.sizes[1]).index_add_(0, targets, torch.ones_like(targets))
        if kind == "ranks":
            in_order, order = targets.sort(stable=True)
            ranks = torch.arange(len(order), device=self.device) - (degrees.cumsum(0) - degrees)[in_order]
            return Owned(torch.empty_like(ranks).scatter_(0, order, ranks).to(dtype))
        divisors = degrees.clamp(min=1).double()
        return Owned((divisors if kind == "divisors" else (degrees > 0) / divisors.sqrt()).to(dtype))


def expanded(pointers: Tensor, rows: int, edges: int) -> Tensor | None:
    """The row of each entry of a compressed matrix, or None if its pointers are invalid."""
    lengths = pointers.long().diff()
    if len(lengths) != rows or not ((pointers[0] == 0) & (pointers[-1] == edges) & (lengths >= 0).all()):
        return None
    return torch.repeat_interleave(lengths, output_size=edges)


def with_loops(sources: Tensor, targets: Tensor, loops: int) -> tuple[Tensor, Tensor]:
    """The edges that are not loops, then a loop for each of the first `loops` nodes."""
    kept = (sources != targets).nonzero()[:, 0]
    nodes = torch.arange(loops, device=sources.device)
    return torch.cat([sources[kept].long(), nodes]), torch.cat([targets[kept].long(), nodes])
