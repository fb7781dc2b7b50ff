"""A graph's nodes in pieces, each edge with its target. `LocalGraph` loads a range of them, which may split a piece."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from edgefuse.distributed.data.tables import ENDS, Contents, Schema
from edgefuse.graph.partitioning import partitioner

# Reads rows of one piece's column: a table's own, or one of these.
Reader = Callable[[int, str, slice], Tensor]
IDS = "_ids"  # each row's id
WORK = "_work"  # each node's work
POINTERS = "_pointers"  # where each target's edges start
_NODE_WORK = 4  # in edges


class Pieces(Protocol):
    schema: Schema
    work: list[int]  # of each piece

    def reader(self, piece: int) -> Reader: ...


def _node_work(schema: Schema, contents: Contents) -> list[Tensor]:
    work = [torch.full((count,), _NODE_WORK) for count in schema.node_counts]
    for table, columns in zip(schema.tables, contents, strict=True):
        if table.ends:
            of_targets = work[table.ends[1]]
            of_targets += torch.bincount(columns[ENDS][:, 1].cpu(), minlength=len(of_targets))
    return work


def labels_for(schema: Schema, contents: Contents, count: int, metis: bool) -> np.ndarray:
    """The piece of every node, one type after another."""
    starts = [0, *itertools.accumulate(schema.node_counts)]
    dtype: Any = np.int32 if starts[-1] < 2**31 else np.int64

    def node_ids(side: int) -> np.ndarray:
        parts = [
            columns[ENDS][:, side].cpu().numpy().astype(dtype) + dtype(starts[table.ends[side]])
            for table, columns in zip(schema.tables, contents, strict=True)
            if table.ends and count > 1
        ]
        return np.concatenate(parts or [np.empty(0, dtype)])

    weights = torch.cat(_node_work(schema, contents)).numpy()
    return partitioner.cut(node_ids(0), node_ids(1), weights, count, metis).astype(np.int32)


class InMemory:
    """Pieces of the caller's own tensors, which are not copied until they are read."""

    def __init__(self, schema: Schema, contents: Contents, labels: np.ndarray, count: int) -> None:
        self.schema = schema
        self._contents = contents
        self._work = _node_work(schema, contents)
        node_pieces = torch.from_numpy(labels).long()
        by_table = node_pieces.split(schema.node_counts)
        self.work = node_pieces.new_zeros(count).index_add_(0, node_pieces, torch.cat(self._work)).tolist()
        self._order: list[Tensor] = []  # of each table's rows, by piece
        self._starts: list[list[int]] = []  # of each piece, in that order
        self._pointers: dict[int, Tensor] = {}
        for at, (table, columns) in enumerate(zip(schema.tables, contents, strict=True)):
            small = torch.int32 if table.size < 2**31 else torch.int64
            if table.ends is None:
                keys = by_table[at]
                counts = torch.bincount(keys, minlength=count)
                self._starts.append([0, *counts.cumsum(0).tolist()])
            else:
                nodes = self._order[table.ends[1]]
                keys = nodes.argsort().to(nodes.dtype)[columns[ENDS][:, 1].cpu()]
                degrees = torch.bincount(keys, minlength=len(nodes))
                self._pointers[at] = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
                self._starts.append(self._pointers[at][self._starts[table.ends[1]]].tolist())
            self._order.append(keys.argsort(stable=True).to(small))

    def reader(self, piece: int) -> Reader:
        def read(table: int, column: str, rows: slice) -> Tensor:
            start, end = self._starts[table][piece : piece + 2]
            if column == POINTERS:
                first, last = self._starts[self.schema.tables[table].ends[1]][piece : piece + 2]  # type: ignore[index]
                return (self._pointers[table][first : last + 1] - start)[rows]
            ids = self._order[table][start:end][rows]
            values = self._work[table] if column == WORK else self._contents[table].get(column)
            return ids if values is None else values[ids.to(values.device)]

        return read


def _row_ranges(pieces: Pieces, start: float, end: float) -> Iterator[tuple[int, list[slice]]]:
    """The rows of each table, in each piece that lies between these shares of all the work."""
    bounds = [0, *itertools.accumulate(pieces.work)]
    low, high = (round(share * bounds[-1]) for share in (start, end))
    for piece, (before, after) in enumerate(itertools.pairwise(bounds)):
        if max(low, before) >= min(high, after):
            continue
        read = pieces.reader(piece)
        rows: list[slice] = []
        for at, table in enumerate(pieces.schema.tables):
            if table.ends is None:
                work = read(at, WORK, slice(None)).cumsum(0)
                shares = [min(max((edge - before) / (after - before), 0), 1) for edge in (low, high)]
                total = int(work[-1]) if len(work) else 0
                goals = torch.tensor([round(share * total) for share in shares])
                rows.append(slice(*torch.searchsorted(work, goals, right=True).tolist()))
            else:
                pointers = read(at, POINTERS, slice(None))
                nodes = rows[table.ends[1]]
                rows.append(slice(int(pointers[nodes.start]), int(pointers[nodes.stop])))
        yield piece, rows


def load(pieces: Pieces, shares: Sequence[float], rank: int) -> Contents:
    """The columns of each table, for one of the workers among whom the work is divided by `shares`."""
    bounds = [edge / sum(shares) for edge in (0, *itertools.accumulate(shares))]
    ranges = list(_row_ranges(pieces, bounds[rank], bounds[rank + 1]))
    contents = []
    for at, table in enumerate(pieces.schema.tables):
        rows = sum(found[at].stop - found[at].start for _, found in ranges)
        own = {
            name: torch.empty((rows, *shape), dtype=getattr(torch, dtype))
            for name, (dtype, shape) in table.columns.items()
        }
        if table.ends:
            own[ENDS] = own[ENDS].view(2, rows).t()
        own[IDS] = torch.empty(rows, dtype=torch.int32 if table.size < 2**31 else torch.int64)
        contents.append(own)
    filled = [0] * len(contents)
    for piece, found in ranges:
        read = pieces.reader(piece)
        for at, rows_here in enumerate(found):
            start = filled[at]
            filled[at] += rows_here.stop - rows_here.start
            for name, tensor in contents[at].items() if filled[at] > start else ():
                tensor[start : filled[at]] = read(at, name, rows_here)
    return contents
