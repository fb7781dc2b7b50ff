"""Reads NumPy's and SciPy's .npz and .npy files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import other_formats
from edgefuse.graph.files.source import Contents, check_memory, open_bytes
from edgefuse.graph.indices import as_count, as_integers
from edgefuse.graph.matrices import Matrix

MAGIC = (b"PK\x03\x04", b"\x93NUMPY")
_ENDPOINT_NAMES = (("row", "col"), ("src", "dst"), ("source", "target"), ("sources", "targets"))
_WEIGHT_NAMES = ("edge_weight", "edge_weights", "weight", "weights", "data")
_PER_NODE_NAMES = ("x", "y", "node_features", "node_labels", "features", "labels")

Arrays = Mapping[str, np.ndarray]


def read(path: Path) -> Contents:
    try:
        with open_bytes(path) as file:
            arrays = np.load(file, allow_pickle=False)
            if not isinstance(arrays, np.ndarray):
                other_formats.check_zip(arrays.zip.namelist())
            return _parse({"edges": arrays} if isinstance(arrays, np.ndarray) else arrays)
    except GraphError:
        raise
    except (ValueError, TypeError, KeyError, MemoryError, zipfile.BadZipFile) as error:
        raise GraphError(f"its arrays cannot be read: {error}") from None


def _parse(arrays: Arrays) -> Contents:
    kind = arrays["format"].astype(str).item() if "format" in arrays else "csr"
    prefix = next((each for each in ("", "adj_", "adj_matrix.") if f"{each}indptr" in arrays), None)
    if kind in ("bsr", "dia"):
        raise GraphError(f"the matrix is in {kind} format; save it after .tocsr()")
    if prefix is not None:
        sizes = _checked_sizes(arrays[f"{prefix}shape"], 0, f"{prefix}shape")
        pointers = arrays[f"{prefix}indptr"]
        indices = arrays[f"{prefix}indices"]
        if kind == "csc":
            columns, rows = Matrix(indices, pointers, None, sizes, "columns").coordinates()
        else:
            columns, rows = Matrix(pointers, indices, None, sizes, "rows").coordinates()
        return Contents(rows, columns, sizes, _weights(arrays, len(rows), (f"{prefix}data",)))

    sources, targets = _edges(arrays)
    stated = next((name for name in ("shape", "num_nodes", *_PER_NODE_NAMES) if name in arrays), None)
    if stated is None:
        count: object = max(int(sources.max()), int(targets.max())) + 1 if len(sources) else 0
    else:
        count = len(arrays[stated]) if stated in _PER_NODE_NAMES else arrays[stated]
    sizes = _checked_sizes(count, len(sources), stated or "its largest id")
    return Contents(sources, targets, sizes, _weights(arrays, len(sources), _WEIGHT_NAMES))


def _edges(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    for ends in _ENDPOINT_NAMES:
        if set(ends) <= set(arrays):
            sources, targets = (as_integers(arrays[name], name) for name in ends)
            if sources.ndim != 1 or sources.shape != targets.shape:
                raise GraphError(f"{' and '.join(ends)} have shapes {sources.shape} and {targets.shape}")
            return sources, targets
    names = [name for name in ("edge_index", "coords", "edges", "edge_list") if name in arrays]
    names = names or list(arrays)
    if not names or (len(names) > 1 and len(names) == len(arrays) and "edge_index" not in names):
        raise GraphError(f"it holds {', '.join(arrays) or 'nothing'}; name the array of edges edge_index")
    edges = as_integers(arrays[names[0]], names[0])
    if edges.ndim != 2 or 2 not in edges.shape:
        raise GraphError(f"{names[0]} has shape {list(edges.shape)}, but needs [2, edges] or [edges, 2]")
    if edges.shape == (2, 2) and names[0] not in ("edge_index", "coords"):
        raise GraphError(
            "a 2 by 2 array could list its edges either way; name it edge_index, with sources in row 0"
        )
    sources, targets = edges if len(edges) == 2 else edges.T
    return sources, targets


def _checked_sizes(counts: object, edges: int, name: str) -> tuple[int, int]:
    sources, targets = (as_count(count, name) for count in np.broadcast_to(np.asarray(counts), 2))
    check_memory(max(sources, targets), edges, name)
    return sources, targets


def _weights(arrays: Arrays, edges: int, names: tuple[str, ...]) -> np.ndarray | None:
    name = next((name for name in names if name in arrays), None)
    if name is None:
        return None
    weights = arrays[name]
    if weights.dtype.kind not in "biuf" or weights.shape not in ((edges,), (edges, 1)):
        raise GraphError(
            f"{name} is {weights.dtype} {list(weights.shape)}, but there must be {edges} real weights"
        )
    return weights.reshape(edges).astype(np.float32 if weights.dtype == np.float32 else np.float64)
