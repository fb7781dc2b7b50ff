"""Validated copies of a caller's CSR arrays, for the walks and for graclus."""

from typing import Any

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.indices import as_integers, checked_copy, index_dtype


def as_vector(indices: Any, name: str) -> np.ndarray:
    array = as_integers(indices, name)
    if array.ndim != 1:
        raise GraphError(f"{name} must have one dimension, but has shape {array.shape}")
    return array


def checked_pointers(pointers: Any, count: int, name: str) -> np.ndarray:
    """An int64 copy of pointers that rise from 0 to `count`."""
    copy = as_vector(pointers, name).astype(np.int64)
    if not len(copy) or copy[0] != 0 or copy[-1] != count:
        found = f"runs from {copy[0]} to {copy[-1]}" if len(copy) else "is empty"
        raise GraphError(f"{name} must run from 0 to {count}, but {found}")
    falls = copy[1:] < copy[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise GraphError(f"{name} must be sorted, but falls from {copy[at]} to {copy[at + 1]} at entry {at}")
    return copy


def checked_rows(pointers: Any, columns: Any) -> tuple[np.ndarray, np.ndarray]:
    """Copies of a square matrix's pointers and columns, both of one type."""
    columns = as_vector(columns, "col")
    pointers = checked_pointers(pointers, len(columns), "rowptr")
    dtype = index_dtype(len(pointers), len(columns))
    return pointers.astype(dtype, copy=False), checked_copy(columns, len(pointers) - 1, "target", dtype)
