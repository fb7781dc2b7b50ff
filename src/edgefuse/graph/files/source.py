"""What all readers share: opening a file however it was compressed, and what they return."""

import bz2
import gzip
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from edgefuse.core import limits
from edgefuse.core.errors import GraphError

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BYTES_PER_NODE = 24  # while a graph is read and sorted
_BYTES_PER_EDGE = 40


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


def is_symmetric(sources: np.ndarray, targets: np.ndarray) -> bool:
    """Whether every edge is listed as often as its reverse."""
    forward = np.lexsort((targets, sources))
    backward = np.lexsort((sources, targets))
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
