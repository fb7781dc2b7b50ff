"""`load_partition`: a partition's folder as a PyG graph for a loader, with its features left in the files.

`sampled/features.py` makes the workers of a job serve those rows to each other.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.distributed.data.folder import Folder
from edgefuse.distributed.data.pieces import IDS
from edgefuse.distributed.data.tables import ENDS

_ALL = slice(None)


@dataclass(eq=False)
class StoredColumn:
    """One attribute of one type of node."""

    folder: Folder
    table: int
    name: str
    pieces: Tensor  # that each node is in
    places: Tensor  # of each node in its piece
    out_degrees: Tensor  # which tell how often each is sampled
    serve: Callable[[Tensor], Tensor] | None = None  # a job's faster way to the rows of some nodes

    def new_rows(self, count: int) -> Tensor:
        dtype, shape = self.folder.schema.tables[self.table].columns[self.name]
        return torch.empty((count, *shape), dtype=getattr(torch, dtype), device="cpu")

    def read_piece(self, piece: int) -> tuple[Tensor, Tensor]:
        """Its nodes, and their rows."""
        read = self.folder.reader(piece)
        return read(self.table, IDS, _ALL).long(), read(self.table, self.name, _ALL)

    def read(self, nodes: Tensor) -> Tensor:
        """Their rows, from the files."""
        rows = self.new_rows(len(nodes))
        pieces, order = self.pieces[nodes].sort()
        found, counts = pieces.unique_consecutive(return_counts=True)
        for piece, positions in zip(found.tolist(), order.split(counts.tolist()), strict=False):
            stored = self.folder.reader(piece)(self.table, self.name, _ALL)
            rows[positions] = stored[self.places[nodes[positions]]]
        return rows


class StoredRows(Tensor):
    """It has a shape and a dtype. Its rows can be selected, as a loader does, and nothing else works."""

    column: StoredColumn
    __torch_function__ = internals.no_torch_function

    def __new__(cls, column: StoredColumn) -> "StoredRows":
        like = column.new_rows(0)
        shape = (len(column.pieces), *like.shape[1:])
        tensor = internals.make_wrapper_subclass(cls, shape, dtype=like.dtype, device="cpu")
        tensor.column = column
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.column.name} of shape {list(self.shape)}, in a partition's folder>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        aten = torch.ops.aten
        match args:
            case (StoredRows() as stored, 0, Tensor() as nodes) if op is aten.index_select.default:
                pass
            case (StoredRows() as stored, [Tensor() as nodes]) if op is aten.index.Tensor:
                pass
            case _:
                raise TypeError(
                    f"these features stay in a partition's folder, so {op} cannot read them whole. Select rows, "
                    "as a loader does, or leave their name out of load_partition's `features`"
                )
        column = stored.column
        nodes = torch.arange(len(stored), device="cpu")[nodes] if nodes.dtype is torch.bool else nodes
        rows = (column.serve or column.read)(nodes.reshape(-1).long())
        return rows.view(*nodes.shape, *rows.shape[1:])


def load_partition(folder: str | os.PathLike[str], features: Sequence[str] = ("x",)) -> Any:
    """The `Data` or `HeteroData` that `partition` wrote, for a `NeighborLoader` or a `LinkNeighborLoader`.

    The nodes' attributes that `features` names stay in the folder. When `shard` is given such a loader, each machine
    holds a share of them, and fetches the rest from the others. The edges and all other attributes are read whole.
    """
    internals.SHARDING.require()
    source = Folder(Path(folder))
    tables = source.schema.tables
    names = [features] if isinstance(features, str) else list(features)
    known = sorted({name for table in tables if not table.ends for name in table.columns})
    if missing := [name for name in names if name not in known]:
        raise ValueError(f"features names {missing[0]!r}, but the nodes in {folder} have {known}")
    columns: list[dict[str, Tensor]] = []
    for table in tables:
        whole = {name: kind for name, kind in table.columns.items() if table.ends or name not in names}
        own = {
            name: torch.empty((table.size, *shape), dtype=getattr(torch, dtype), device="cpu")
            for name, (dtype, shape) in whole.items()
        }
        if table.ends:
            own[ENDS] = own[ENDS].view(2, table.size).t()
        columns.append(own)
    counts = source.schema.node_counts
    pieces = [torch.empty(count, dtype=torch.int16, device="cpu") for count in counts]
    places = [torch.empty(count, dtype=torch.int32, device="cpu") for count in counts]
    for piece in range(len(source.work)):
        read = source.reader(piece)
        for at, table in enumerate(tables):
            ids = read(at, IDS, _ALL).long()
            for name, tensor in columns[at].items():
                tensor[ids] = read(at, name, _ALL).to(tensor.dtype)
            if not table.ends:
                pieces[at][ids] = piece
                places[at][ids] = torch.arange(len(ids), dtype=torch.int32, device="cpu")
    out_degrees = [torch.zeros(count, dtype=torch.int32, device="cpu") for count in counts]
    for table, own in zip(tables, columns, strict=True):
        if table.ends:
            own[ENDS] = own[ENDS].t()
            out_degrees[table.ends[0]] += own[ENDS][0].bincount(minlength=counts[table.ends[0]])
    for at, table in enumerate(tables[: len(counts)]):
        for name in filter(table.columns.__contains__, names):
            column = StoredColumn(source, at, name, pieces[at], places[at], out_degrees[at])
            columns[at][name] = StoredRows(column)
    return source.schema.assembled(columns)
