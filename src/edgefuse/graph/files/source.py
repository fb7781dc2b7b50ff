"""What all readers share: opening a file however it was saved, and what they return."""

import bz2
import gzip
import io
import json
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from edgefuse.core import limits
from edgefuse.core.errors import GraphError

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BYTES_PER_NODE, _BYTES_PER_EDGE = 24, 40  # while a graph is read and sorted


@dataclass(frozen=True)
class Contents:
    sources: np.ndarray
    targets: np.ndarray
    sizes: tuple[int, int]
    weights: np.ndarray | None = None
    ids: Any = 0  # an array, a pair of them, or the id of node 0


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        head = file.read(8)
    return next((opener for magic, opener in _COMPRESSED.items() if head.startswith(magic)), open)(path, "rb")


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """With any line ends, and by default in UTF-8, 16 or 32.

    Bytes that do not decode become surrogates. They do no harm in a comment, and `node_ids` refuses them in an id.
    """
    with open_bytes(path) as file:
        head = file.read(4)
    return io.TextIOWrapper(open_bytes(path), encoding or json.detect_encoding(head), "surrogateescape")


def is_symmetric(sources: np.ndarray, targets: np.ndarray) -> bool:
    """Whether every edge is listed as often as its reverse."""
    forward, backward = np.lexsort((targets, sources)), np.lexsort((sources, targets))
    is_mirrored = np.array_equal(sources[forward], targets[backward])
    return is_mirrored and np.array_equal(targets[forward], sources[backward])


def check_memory(nodes: int, edges: int, where: str) -> None:
    needed = nodes * _BYTES_PER_NODE + edges * _BYTES_PER_EDGE
    available = limits.total_memory()
    if needed > available:
        raise GraphError(
            f"{where} makes it {nodes:,} nodes and {edges:,} edges, which need {needed // 10**9:,} GB; "
            f"this process may use {available // 10**9:,}"
        )
