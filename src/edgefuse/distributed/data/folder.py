"""A partition on disk: an index, and one file for each piece. `partition` writes it, and `shard` reads it."""

import dataclasses
import hashlib
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash

from edgefuse.core import files, formats
from edgefuse.distributed import state
from edgefuse.distributed.data import pieces
from edgefuse.distributed.data.pieces import IDS, POINTERS, WORK, InMemory, Reader
from edgefuse.distributed.data.tables import ENDS, Contents, Schema, Table, tables_of
from edgefuse.graph.partitioning.metis import has_metis

INDEX = "index.safetensors"
_MAX_PIECES = 4096


def _name(piece: int) -> str:
    return f"piece-{piece:04}.safetensors"


@dataclasses.dataclass(frozen=True)
class Summary:
    folder: str
    nodes: int
    edges: int
    pieces: int
    method: str
    largest_piece: float  # its work over the mean
    cut: dict[int, float]  # the share of the edges that join two parts, for so many parts


def partition(
    data: Any, folder: str | os.PathLike[str], pieces: int = 64, *, metis: bool | None = None
) -> Summary:
    """Writes a PyG `Data` or `HeteroData` to a new folder, from which each worker of `shard` reads only its own rows.

    Any number of workers can read it, and the cut is best with several pieces for each. METIS makes the cut if
    `pymetis` is installed, unless `metis` is False.
    """
    if isinstance(pieces, bool) or not isinstance(pieces, int) or not 1 <= pieces <= _MAX_PIECES:
        raise ValueError(f"pieces must be a whole number from 1 to {_MAX_PIECES}, but is {pieces!r}")
    if metis and not has_metis():
        raise ValueError("METIS needs the package pymetis; install it, or do without")
    target = Path(folder).absolute()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"{target} exists already; remove it, or choose another folder")
    return _write(*tables_of(data), target, pieces, has_metis() if metis is None else metis)


def _write(schema: Schema, contents: Contents, target: Path, count: int, metis: bool) -> Summary:
    index = {"tables": [vars(table) for table in schema.tables], "shared": schema.shared}
    state.encoded(index, formats.PARTITION)  # which refuses what it cannot store, before the long part
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        labels = pieces.labels_for(schema, contents, count, metis)
        source = InMemory(schema, contents, labels, count)
        digests = []
        for piece in range(count):
            content = _piece_file(source, piece)
            files.replace(draft / _name(piece), content, durable=True)
            digests.append(xxhash.xxh3_128_hexdigest(content))
        index |= {"work": source.work, "digests": digests}
        files.replace(draft / INDEX, state.encoded(index, formats.PARTITION), durable=True)
        draft.replace(target)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    nodes = sum(schema.node_counts)
    edges = sum(table.size for table in schema.tables if table.ends)
    largest = max(source.work) * count / max(sum(source.work), 1)
    method = "METIS" if metis else "label propagation"
    return Summary(str(target), nodes, edges, count, method, largest, _cuts(schema, contents, labels, count))


def _piece_file(source: InMemory, piece: int) -> bytes:
    tensors = {}
    read = source.reader(piece)
    for at, table in enumerate(source.schema.tables):
        for name in (*table.columns, IDS, POINTERS if table.ends else WORK):
            column = read(at, name, slice(None)).cpu()
            if name == ENDS and max(source.schema.node_counts) < 2**31:
                column = column.int()
            tensors[f"{at}/{name}"] = column.clone(memory_format=torch.contiguous_format)
    return safetensors.torch.save(tensors)


def _cuts(schema: Schema, contents: Contents, labels: Any, count: int) -> dict[int, float]:
    by_table = torch.from_numpy(labels).split(schema.node_counts)
    between = torch.zeros(count * count, dtype=torch.long)
    for table, columns in zip(schema.tables, contents, strict=True):
        for block in columns[ENDS].cpu().split(1 << 22) if table.ends else ():
            ends = [by_table[table.ends[side]][block[:, side]] for side in (0, 1)]  # type: ignore[index]
            between += torch.bincount(ends[0] * count + ends[1], minlength=count * count)
    parts = {each: torch.arange(count) * each // count for each in (2, 4, 8, 16, 64) if each <= count}
    edges = max(int(between.sum()), 1)
    between = between.view(count, count)
    return {each: int(between[own[:, None] != own].sum()) / edges for each, own in parts.items()}


class Folder:
    """Checks each piece's digest when it first reads it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._checked = set[int]()
        if not (folder / INDEX).is_file():
            raise FileNotFoundError(f"{folder} holds no {INDEX}; write it with `edgefuse partition`")
        try:
            index = state.decoded((folder / INDEX).read_bytes(), formats.PARTITION)
        except formats.FormatError as error:
            raise ValueError(f"cannot read {folder / INDEX}: it {error}") from None
        self.schema = Schema([Table(**table) for table in index["tables"]], index["shared"])
        self.work = index["work"]
        self.digests = index["digests"]

    def reader(self, piece: int) -> Reader:
        path = self._folder / _name(piece)
        if piece not in self._checked:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
            if digest.hexdigest() != self.digests[piece]:
                raise ValueError(
                    f"{path} does not match its digest; copy it again, or partition the graph anew"
                )
            self._checked.add(piece)
        stored = safetensors.safe_open(path, "pt")
        return lambda table, column, rows: stored.get_tensor(f"{table}/{column}")[rows]
