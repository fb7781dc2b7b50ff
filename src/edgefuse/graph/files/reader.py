"""`read_graph`: detects a file's format from its content, calls that format's reader, and builds the Graph."""

import lzma
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import adjacency_lists, archives, edge_lists, market, metis, other_formats
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.source import Contents, open_bytes
from edgefuse.graph.graph import Graph

_HEAD_CHARACTERS = 1 << 14  # enough to detect the format
_SUFFIXES = {".adjlist": "adjacency", ".metis": "metis"}


def read_graph(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: Sequence[str | int] | None = None,
    bipartite: bool | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    weights: bool = True,
    text_ids: bool = False,
    encoding: str | None = None,
) -> Graph:
    """The graph in an edge list, an adjacency list, or a Matrix Market, METIS, .npz or .npy file, compressed or not.

    A matrix's rows, and a list's first column, are the sources. `node_ids` gives the file's own id of each node,
    and the file's weights become the default ones unless `weights` is False.

    A file that is damaged or could be read in two ways raises a ValueError that names the cause, and the option
    that settles it:

    format: "edges", "adjacency" or "metis".
    columns: an edge list's source, target and optionally weight, each by name or by position from 0.
    bipartite: whether a list's sources and targets are two kinds of node, each with its own ids.
    delimiter, header: replace the guess.
    text_ids: keeps all ids as text.
    encoding: of a file that is not UTF-8, 16 or 32.
    """
    options = Options(Path(path), format, columns, bipartite, delimiter, header, weights, text_ids, encoding)
    options.path.open("rb").close()  # so that a missing file is the usual OSError
    try:
        contents = _contents(options)
        graph = Graph(np.stack([contents.sources, contents.targets]), contents.sizes)
    except (GraphError, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise GraphError(f"{options.path}: {error}") from None
    graph._ids = contents.ids
    if weights and contents.weights is not None:
        with torch.inference_mode(False):
            graph._weight = torch.from_numpy(contents.weights).clone()
    return graph


def _contents(options: Options) -> Contents:
    with open_bytes(options.path) as file:
        head = file.read(512)
    if head.startswith(archives.MAGIC):
        _check_unused(options, "a NumPy file")
        return archives.read(options.path)
    other_formats.check_bytes(head)
    with options.open_text() as text:
        start = text.read(_HEAD_CHARACTERS)
    if re.search(r"[\x00-\x08]", start[:1024]):
        raise GraphError("it is no text, .npz or .npy file; save it as an edge list in UTF-8")
    if market.BANNER.search(start[:1024]):
        _check_unused(options, "a Matrix Market file")
        return market.read(options)
    if options.is_edge_list:
        return edge_lists.read(options)
    suffixes = [each.lower() for each in options.path.suffixes]
    if options.format is None:
        other_formats.check_text(start)
        if ".mtx" in suffixes:  # as an edge list, its line of sizes would be an edge
            raise GraphError(
                "line 1 must begin with %%MatrixMarket; if this is an edge list, pass format='edges'"
            )
    kind = options.format or next((_SUFFIXES[each] for each in suffixes if each in _SUFFIXES), None)
    if kind == "adjacency":
        return adjacency_lists.read(options)
    found = metis.read(options) if kind == "metis" else metis.recognise(options)
    if found is None:
        return edge_lists.read(options)
    _check_unused(replace(options, format=None), "a METIS file")
    return found


def _check_unused(options: Options, what: str) -> None:
    """Refuses options that do not apply: ignoring one would give another graph than the caller asked for."""
    for name in ("format", "columns", "bipartite"):
        if getattr(options, name):
            raise GraphError(
                f"it is {what}, so {name}={getattr(options, name)!r} does not apply; leave it out"
            )
