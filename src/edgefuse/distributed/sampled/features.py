"""The features of a partition in a sampled job: each worker owns some pieces, and serves their rows to the others.

A machine holds one table of each attribute, with the rows that its workers own and then the hottest of the others.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import row_gather
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.data.stored_rows import StoredColumn
from edgefuse.distributed.sampled import shared_memory

_DEFAULT_CACHE_SHARE = 0.5  # of what the machine owns


def owners_of_pieces(column: StoredColumn, workers: int) -> Tensor:
    """The rank that owns each piece. Neighbouring pieces go together, and each rank gets about as many rows."""
    rows = column.pieces.bincount(minlength=len(column.folder.work))
    middles = rows.cumsum(0) - rows / 2
    return (middles.double() * workers / max(len(column.pieces), 1)).long().clamp(max=workers - 1)


class FeatureTable:
    """One attribute on one machine, for one membership."""

    def __init__(self, comm: Communicator, column: StoredColumn, cache_bytes: float | None) -> None:
        """A collective."""
        self.column = column
        self._comm = comm
        self._owners = owners_of_pieces(column, comm.size)
        self._slots = torch.full((len(column.pieces),), -1, dtype=torch.int32, device="cpu")
        with shared_memory.shared_file(comm) as file:
            self._holds_all = len(file.ranks) == comm.size
            self._fill(file, cache_bytes)
            comm.all_gather_object(None)  # all have written their share
        self._fetched_nodes = torch.empty(0, dtype=torch.long, device="cpu")  # in ascending order
        self._fetched_rows = column.new_rows(0)

    def _fill(self, file: shared_memory.SharedFile, cache_bytes: float | None) -> None:
        column = self.column
        row = column.new_rows(1)
        pieces = [piece for piece, owner in enumerate(self._owners.tolist()) if owner in file.ranks]
        is_owned = torch.isin(column.pieces, column.pieces.new_tensor(pieces))
        owned = int(is_owned.count_nonzero())
        room = owned * _DEFAULT_CACHE_SHARE if cache_bytes is None else cache_bytes / max(row.nbytes, 1)
        by_heat = column.out_degrees.masked_fill(is_owned, -1).argsort(descending=True, stable=True)
        hottest = by_heat[: int(min(room, len(is_owned) - owned))]
        count = owned + len(hottest)
        content = torch.frombuffer(file.mapped(shared_memory.padded(count * row.nbytes)), dtype=torch.uint8)
        self._rows = content[: count * row.nbytes].view(row.dtype).view(count, *row.shape[1:])
        start = 0
        for piece in pieces:
            nodes, rows = column.read_piece(piece)
            self._slots[nodes] = torch.arange(start, start + len(nodes), dtype=torch.int32, device="cpu")
            if self._owners[piece] == self._comm.rank:
                self._rows[start : start + len(nodes)] = rows
            start += len(nodes)
        self._slots[hottest] = torch.arange(owned, count, dtype=torch.int32, device="cpu")
        own_share = hottest.tensor_split(len(file.ranks))[file.ranks.index(self._comm.rank)]
        for nodes in own_share.split(1 << 20):
            self._rows[self._slots[nodes]] = column.read(nodes)

    def _held(self, slots: Tensor) -> Tensor:
        if row_gather.is_worthwhile(self._rows, len(slots)):
            return row_gather.gather(self._rows, slots.numpy())
        return self._rows.index_select(0, slots)

    def fetch(self, wanted: Sequence[Tensor]) -> None:
        """A collective. It gets the rows of these nodes that the machine lacks, each once."""
        if self._holds_all:
            return
        comm = self._comm
        nodes = torch.cat([self._fetched_nodes[:0], *wanted])
        nodes = nodes[self._slots[nodes] < 0].unique()
        owners, order = self._owners[self.column.pieces[nodes].long()].sort(stable=True)
        requests = nodes[order].split(owners.bincount(minlength=comm.size).tolist())
        asked = comm.post("feature ids", requests, nodes).wait()
        answers = comm.post("features", [self._held(self._slots[each]) for each in asked], self._rows).wait()
        self._fetched_nodes = nodes
        self._fetched_rows = self.column.new_rows(len(nodes))
        self._fetched_rows[order] = torch.cat(answers).view(self._fetched_rows.shape)

    def rows_of(self, nodes: Tensor) -> Tensor:
        """A row that nobody asked for in time, as by a loader's transform, is read from the folder."""
        slots = self._slots[nodes]
        absent = (slots < 0).nonzero().view(-1)
        rows = self._held(slots.clamp(min=0)) if len(self._rows) else self.column.new_rows(len(nodes))
        if len(absent):
            rows[absent] = self._remote(nodes[absent])
        return rows

    def _remote(self, nodes: Tensor) -> Tensor:
        places = torch.searchsorted(self._fetched_nodes, nodes)
        if int(places.max()) < len(self._fetched_nodes) and torch.equal(self._fetched_nodes[places], nodes):
            return self._fetched_rows[places]
        return self.column.read(nodes)


class Features:
    """The tables of a job's columns. They are filled anew when the workers change, as the owners then do."""

    def __init__(self, columns: Sequence[StoredColumn], cache_bytes: float | None) -> None:
        self._columns = columns
        self._cache_bytes = cache_bytes
        self._tables: list[FeatureTable] = []
        self._members: list[int] = []

    def tables_for(self, comm: Communicator, wanted: Sequence[StoredColumn]) -> list[FeatureTable]:
        """A collective. The columns divide the cache by their sizes."""
        if not any(column in wanted for column in self._columns):
            return []
        if not all(comm.all_gather_object(self._members == comm.members)):
            self._members = []
            self._tables = []
            sizes = [len(each.pieces) * each.new_rows(1).nbytes for each in self._columns]
            for column, size in zip(self._columns, sizes, strict=True):
                room = self._cache_bytes and self._cache_bytes * (size / max(sum(sizes), 1))
                self._tables.append(FeatureTable(comm, column, room))
            self._members = list(comm.members)
        return [table for table in self._tables if table.column in wanted]


@contextlib.contextmanager
def serving(tables: Sequence[FeatureTable], samples: Sequence[Any]) -> Iterator[None]:
    """A collective. Within it, the batches of these outputs of a sampler get their features from the tables."""
    try:
        for table in tables:
            column = table.column
            kind = column.folder.schema.tables[column.table].key
            found = (getattr(each, "node", None) for each in samples)
            nodes = [each.get(kind) if isinstance(each, dict) else each for each in found]
            table.fetch([each.long() for each in nodes if each is not None])
            column.serve = table.rows_of
        yield
    finally:
        for table in tables:
            table.column.serve = None
