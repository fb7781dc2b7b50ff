"""One worker's part of the graph, as the sharded tensors that a closure gets. `ProcessGroup` loads it for each view."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.comm.rendezvous import Rendezvous
from edgefuse.distributed.data import pieces
from edgefuse.distributed.data.folder import Folder
from edgefuse.distributed.data.pieces import IDS, InMemory, Pieces
from edgefuse.distributed.data.tables import ENDS, tables_of
from edgefuse.distributed.tensor.placement import from_local
from edgefuse.distributed.tensor.row_sharding import ShardContext, Sharding, name_of
from edgefuse.distributed.tensor.sharded import Sharded, StaticKey
from edgefuse.graph.partitioning.metis import has_metis

_PIECES_PER_WORKER = 4
_BLOCK_WORDS = 1 << 18


def pieces_of(data: Any, rendezvous: Rendezvous) -> tuple[Pieces, str]:
    """The data in pieces, and a digest of it, which must be the same on every worker."""
    if isinstance(data, str | os.PathLike):
        folder = Folder(Path(data))
        return folder, name_of(folder.digests)
    schema, contents = tables_of(data)
    count = 1 if rendezvous.count == 1 else rendezvous.count * _PIECES_PER_WORKER
    made = rendezvous.from_first(
        "cut", lambda: pieces.labels_for(schema, contents, count, has_metis()).tobytes()
    )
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
        self._shardings: list[Sharding] = []
        contents = pieces.load(source, shares, context.comm.rank)
        self._ids = [own.pop(IDS) for own in contents]
        self._rows = [{name: rows.to(device) for name, rows in own.items()} for own in contents]
        for at, (table, own) in enumerate(zip(source.schema.tables, self._rows, strict=True)):
            ids = self._ids[at]
            targets = self._shardings[table.ends[1]] if table.ends else None
            sharding = Sharding(context, f"table {at}", table.size, len(ids), table.size, ids.detach, targets)
            self._shardings.append(sharding)
            if not table.ends:
                context.nodes.append(sharding)
            columns = {}
            for name, rows in own.items():
                tensor = from_local(rows.t(), sharding, 1) if name == ENDS else from_local(rows, sharding)
                key = StaticKey(f"{at}/{name}")
                columns[name] = tensor.with_static_key(key) if isinstance(tensor, Sharded) else tensor
            self._columns.append(columns)

    def data(self) -> Any:
        for sharding in self._shardings:
            sharding.context.register(sharding)
        return self._schema.assembled(self._columns)

    def digests(self) -> dict[str, str]:
        """A collective that gives a digest of each attribute of the whole data, by which a checkpoint knows it.

        That of a column is a sum over its rows, so it depends neither on the cut nor on the number of workers.
        """
        comm = self._shardings[0].comm
        own_sums = [
            {name: sum_of_rows(rows, ids) for name, rows in own.items()}
            for ids, own in zip(self._ids, self._rows, strict=True)
        ]
        sums = comm.all_gather_object(own_sums)
        digests = {f"data.{name}": _of_value(value) for name, value in self._schema.shared.items()}
        for at, table in enumerate(self._schema.tables):
            owner = "data" if table.key is None else f"data[{table.key!r}]"
            digests |= {f"{owner}.{name}": _of_value(value) for name, value in table.shared.items()}
            if not table.ends:
                digests[f"{owner}.num_nodes"] = str(table.size)
            for name, (dtype, shape) in table.columns.items():
                total = sum(worker[at][name] for worker in sums) % 2**64
                digests[f"{owner}.{name}"] = name_of(dtype, list(shape), table.size, total)
        # A plain attribute, such as a path, may differ between machines.
        return comm.all_gather_object(digests)[0]

    def changed(self) -> str | None:
        """The name of a tensor that has been written to."""
        for at, own in enumerate(self._columns):
            for name, tensor in own.items():
                if isinstance(tensor, Sharded) and tensor.static_key != StaticKey(f"{at}/{name}"):
                    return name
        return None


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sum_of_rows(rows: Tensor, ids: Tensor) -> int:
    """The sum of a 64-bit hash of each row's bytes and id. Checkpoints store it, so it must never change."""
    if not rows.numel():
        return 0
    word = np.uint32 if rows.element_size() >= 4 else np.uint8
    width = rows[0].numel() * rows.element_size() // word().itemsize
    factors = _mixed(np.arange(1, width + 1, dtype=np.uint64)) | np.uint64(1)
    total = 0
    block_rows = max(_BLOCK_WORDS // width, 1)
    for block, block_ids in zip(rows.split(block_rows), ids.split(block_rows), strict=True):
        packed = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block)
        words = packed.view(-1).view(torch.uint8).numpy().view(word).reshape(len(block), width)
        keys = _mixed(block_ids.cpu().numpy().astype(np.uint64) + np.uint64(1))
        total += int(_mixed(words.astype(np.uint64) @ factors + keys).sum())
    return total


def _of_value(value: Any) -> str:
    try:
        return state.digest_of(value)
    except TypeError:  # it is, or holds, an object of some other class
        dense = [each for each in tensors_in(value) if each.layout == torch.strided]
        return state.digest_of([type(value).__name__, dense])
