"""One worker's part of the graph, as the sharded tensors that a closure gets. `ProcessGroup` loads it for each view."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.comm.rendezvous import Rendezvous
from edgefuse.distributed.data import digests, pieces
from edgefuse.distributed.data.folder import Folder
from edgefuse.distributed.data.pieces import IDS, InMemory, Pieces
from edgefuse.distributed.data.tables import ENDS, tables_of
from edgefuse.distributed.tensor.placement import from_local
from edgefuse.distributed.tensor.row_sharding import ShardContext, Sharding, name_of
from edgefuse.distributed.tensor.sharded import Sharded, StaticKey
from edgefuse.graph.partitioning.metis import has_metis

_PIECES_PER_WORKER = 4


def pieces_of(data: Any, rendezvous: Rendezvous) -> tuple[Pieces, str]:
    """The data in pieces, and a digest of it, which must be the same on every worker."""
    if isinstance(data, str | os.PathLike):
        folder = Folder(Path(data))
        return folder, name_of(folder.digests)
    schema, contents = tables_of(data)
    count = 1 if rendezvous.count == 1 else rendezvous.count * _PIECES_PER_WORKER
    cut = functools.partial(pieces.labels_for, schema, contents, count)
    made = rendezvous.from_first("cut", lambda: cut(has_metis()).tobytes())
    labels = np.frombuffer(bytearray(made), np.int32)
    if len(labels) != sum(schema.node_counts):
        raise ValueError("the workers were given graphs of different sizes; each must load the same data")
    named = [(f"{at}/{name}", name, t) for at, own in enumerate(contents) for name, t in own.items()]
    columns = {key: t.t() if name == ENDS else t for key, name, t in named}
    shared = tensors_in([schema.shared, *(table.shared for table in schema.tables)])
    columns |= {f"shared {at}": each for at, each in enumerate(shared) if each.layout == torch.strided}
    digest = state.digest("", columns) if rendezvous.count > 1 else ""
    return InMemory(schema, contents, labels, count), digest


class LocalGraph:
    def __init__(
        self, source: Pieces, context: ShardContext, shares: Sequence[float], device: torch.device
    ) -> None:
        self._schema = source.schema
        self._columns = []
        self._rows = []
        self._shardings: list[Sharding] = []
        contents = pieces.load(source, shares, context.comm.rank)
        for at, (table, own) in enumerate(zip(source.schema.tables, contents, strict=True)):
            ids = own.pop(IDS)
            self._rows.append({name: rows.to(device) for name, rows in own.items()})
            targets = self._shardings[table.ends[1]] if table.ends else None
            sharding = Sharding(context, f"table {at}", table.size, len(ids), table.size, ids.detach, targets)
            self._shardings.append(sharding)
            if not table.ends:
                context.nodes.append(sharding)
            columns = {}
            for name, rows in self._rows[at].items():
                tensor = from_local(rows.t(), sharding, 1) if name == ENDS else from_local(rows, sharding)
                key = StaticKey(f"{at}/{name}")
                columns[name] = tensor.with_static_key(key) if isinstance(tensor, Sharded) else tensor
            self._columns.append(columns)

    def data(self) -> Any:
        for sharding in self._shardings:
            sharding.context.register(sharding)
        return self._schema.assembled(self._columns)

    def digests(self) -> dict[str, str]:
        """A collective that gives a digest of each attribute of the whole data."""
        return digests.of_data(self._schema, self._rows, self._shardings)

    def changed(self) -> str | None:
        """The name of a tensor that has been written to."""
        for at, own in enumerate(self._columns):
            for name, tensor in own.items():
                if isinstance(tensor, Sharded) and tensor.static_key != StaticKey(f"{at}/{name}"):
                    return name
        return None
