"""The arguments of `read_graph`, checked once and passed to each reader of text."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from edgefuse.graph.files.source import open_bytes

FORMATS = ("edges", "adjacency", "metis")


@dataclass(frozen=True)
class Options:
    path: Path
    format: str | None
    columns: Sequence[str | int] | None
    bipartite: bool | None
    delimiter: str | None
    header: bool | None
    weights: bool
    text_ids: bool
    encoding: str | None

    def __post_init__(self) -> None:
        if self.delimiter is not None and not (isinstance(self.delimiter, str) and len(self.delimiter) == 1):
            raise ValueError(f"delimiter must be one character, but is {self.delimiter!r}")
        if self.format not in (None, *FORMATS):
            raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, but is {self.format!r}")
        if self.columns is not None and not _are_columns(self.columns):
            raise ValueError(
                "columns must be the source, the target and optionally the weight, each a different name or "
                f"position from 0, but is {self.columns!r}"
            )
        if self.columns is not None and self.format not in (None, "edges"):
            raise ValueError(f"columns are for an edge list, so they cannot go with format={self.format!r}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding must be a name such as 'cp1252', but is {self.encoding!r}") from None

    def open_text(self) -> IO[str]:
        """With any line ends, and by default in UTF-8, 16 or 32.

        Bytes that do not decode become surrogates. They do no harm in a comment, and `node_ids` refuses them in an id.
        """
        with open_bytes(self.path) as file:
            encoding = self.encoding or json.detect_encoding(file.read(4))
        return io.TextIOWrapper(open_bytes(self.path), encoding, "surrogateescape")

    @property
    def is_edge_list(self) -> bool:
        """Whether the caller has said so, which ends all doubt about what kind of file this is."""
        return self.format == "edges" or self.columns is not None


def _are_columns(columns: object) -> bool:
    return (
        isinstance(columns, tuple | list)
        and len(columns) in (2, 3)
        and all(isinstance(each, str) or (type(each) is int and each >= 0) for each in columns)
        and len(set(columns)) == len(columns)
    )
