"""What all readers share: opening a file however it was saved, and what they return."""

import bz2
import codecs
import gzip
import io
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from edgefuse.core.errors import GraphError

_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_MARKS = {
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    codecs.BOM_UTF8: "utf-8-sig",
}
_BYTES_A_NODE, _BYTES_AN_EDGE = 24, 40  # while a graph is read and sorted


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


def open_text(path: Path, fallback: bool = False) -> IO[str]:
    """With any line ends. `fallback` reads what is not UTF-8 as Windows writes it."""
    with open_bytes(path) as file:
        head = file.read(1024)
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if encoding is None and b"\0" in head:
        raise GraphError("it is no text, .npz or .npy file; save it as an edge list in UTF-8")
    if encoding is None and fallback:
        return io.TextIOWrapper(open_bytes(path), "cp1252", "surrogateescape")
    return io.TextIOWrapper(open_bytes(path), encoding or "utf-8")


def check_memory(nodes: int, edges: int, where: str) -> None:
    needed, available = nodes * _BYTES_A_NODE + edges * _BYTES_AN_EDGE, psutil.virtual_memory().total
    if needed > available:
        raise GraphError(
            f"{where} makes it {nodes:,} nodes and {edges:,} edges, which need {needed // 10**9:,} GB; "
            f"this machine has {available // 10**9:,}"
        )
