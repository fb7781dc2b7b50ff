"""`read_graph`: tells the format from the content, and builds the Graph."""

import lzma
import os
import zlib
from pathlib import Path

import numpy as np
import torch

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import archives, edge_lists, market
from edgefuse.graph.files.source import Contents, open_bytes, open_text
from edgefuse.graph.graph import Graph


def read_graph(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    weights: bool = True,
    text_ids: bool = False,
) -> Graph:
    """The graph in a Matrix Market file, a SciPy or NumPy .npz, or an edge list, compressed or not.

    A matrix's rows, and a list's first column, are the sources. `node_ids` gives the file's own id of each node,
    and the file's weights become the default ones unless `weights` is False.

    For an edge list, `delimiter` and `header` replace the guess, and `text_ids` keeps all ids as text.
    A file that is damaged or could be read in two ways raises a ValueError that names the cause and the line.
    """
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter) == 1):
        raise ValueError(f"delimiter must be one character, but is {delimiter!r}")
    path = Path(path)
    path.open("rb").close()  # so that a missing file is the usual OSError
    try:
        contents = _contents(path, edge_lists.Options(delimiter, header, weights, text_ids))
        graph = Graph(np.stack([contents.sources, contents.targets]), contents.sizes)
    except (GraphError, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise GraphError(f"{path}: {error}") from None
    graph._ids = contents.ids
    if weights and contents.weights is not None:
        with torch.inference_mode(False):
            graph._weight = torch.from_numpy(contents.weights).clone()
    return graph


def _contents(path: Path, options: edge_lists.Options) -> Contents:
    with open_bytes(path) as file:
        if file.read(8).startswith(archives.MAGIC):
            return archives.read(path)
    with open_text(path, fallback=True) as text:
        start = text.read(1024)
    if market.BANNER.search(start):
        return market.read(path)
    if ".mtx" in path.suffixes:  # as an edge list, its line of sizes would be an edge
        raise GraphError("line 1 must begin with %%MatrixMarket; if this is an edge list, rename it")
    return edge_lists.read(path, options)
