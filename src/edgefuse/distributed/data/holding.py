"""One worker's part of the graph, as the sharded tensors that the closure gets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.comm.rendezvous import Meeting
from edgefuse.distributed.data import digests, pieces
from edgefuse.distributed.data.folder import Folder
from edgefuse.distributed.data.pieces import IDS, InMemory, Pieces
from edgefuse.distributed.data.tables import ENDS, tables_of
from edgefuse.distributed.tensor.placing import sharded
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import Space, World, name_of
from edgefuse.graph.partitioning.metis import has_metis

_PIECES_A_WORKER = 4


def pieces_of(data: Any, meeting: Meeting) -> tuple[Pieces, str]:
    """And a digest of the data, which must be the same on every worker."""
    if isinstance(data, str | os.PathLike):
        folder = Folder(Path(data))
        return folder, name_of(folder.digests)
    schema, contents = tables_of(data)
    count = 1 if meeting.count == 1 else meeting.count * _PIECES_A_WORKER
    made = meeting.from_first(
        "cut", lambda: pieces.labels_for(schema, contents, count, has_metis()).tobytes()
    )
    labels = np.frombuffer(bytearray(made), np.int32)
    if len(labels) != sum(table.size for table in schema.tables if not table.ends):
        raise ValueError("the workers were given graphs of different sizes; each must load the same data")
    columns = {
        f"{at}/{name}": t.t() if name == ENDS else t
        for at, own in enumerate(contents)
        for name, t in own.items()
    }
    shared = [schema.shared, *(table.shared for table in schema.tables)]
    columns |= {
        f"shared {at}": each for at, each in enumerate(tensors_in(shared)) if each.layout == torch.strided
    }
    return InMemory(schema, contents, labels, count), state.digest("", columns) if meeting.count > 1 else ""


class Holding:
    def __init__(self, source: Pieces, world: World, shares: Sequence[float], device: torch.device) -> None:
        self._schema, self._columns, spaces = source.schema, [], list[Space]()
        contents = pieces.load(source, shares, world.group.rank)
        self.nbytes = sum(tensor.nbytes for own in contents for tensor in own.values())
        self._ids = [own.pop(IDS) for own in contents]
        self._rows = [{name: rows.to(device) for name, rows in own.items()} for own in contents]
        for at, (table, own) in enumerate(zip(source.schema.tables, self._rows, strict=True)):
            ids, targets = self._ids[at], spaces[table.ends[1]] if table.ends else None
            space = Space(world, f"table {at}", table.size, len(ids), table.size, ids.detach, targets)
            spaces.append(space)
            world.nodes += [] if table.ends else [space]
            columns = {}
            for name, rows in own.items():
                tensor = sharded(rows.t(), space, 1) if name == ENDS else sharded(rows, space)
                columns[name] = tensor.named(f"{at}/{name}") if isinstance(tensor, Sharded) else tensor
            self._columns.append(columns)
        self._spaces = spaces

    def data(self) -> Any:
        for space in self._spaces:
            space.world.note(space)
        return self._schema.assembled(self._columns)

    def digests(self) -> dict[str, str]:
        """Of each of the whole data's attributes. Inside a call."""
        sums = [
            {name: digests.sum_of_rows(rows, ids) for name, rows in own.items()}
            for ids, own in zip(self._ids, self._rows, strict=True)
        ]
        return digests.of_data(self._schema, sums, self._spaces[0].world.group)

    def changed(self) -> str | None:
        """The name of a tensor that has been written to."""
        named = ((at, name, tensor) for at, own in enumerate(self._columns) for name, tensor in own.items())
        return next(
            (name for at, name, t in named if isinstance(t, Sharded) and t.token != f"{at}/{name}"), None
        )
