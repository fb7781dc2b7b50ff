"""Validated copies of a caller's indices: the only indices that generated code ever follows."""

import ctypes
import operator
from typing import Any

import numpy as np
import torch

from edgefuse.core import internals, watch
from edgefuse.core.errors import GraphError
from edgefuse.graph.devices import uses_triton

# Graphs with this many nodes or edges store 64-bit indices. Offsets into features always take 64 bits.
INT32_LIMIT = 2**31 - 1
# Zeros after the last index, so that a kernel can look ahead without a bounds check.
LOOKAHEAD = 64

_BLOCK_EDGES = 1 << 16


def index_dtype(*counts: int) -> np.dtype:
    return np.dtype(np.int32 if max(counts) + LOOKAHEAD < INT32_LIMIT else np.int64)


def padded(count: int, dtype: Any) -> np.ndarray:
    """Room for `count` indices, with `LOOKAHEAD` zeros behind them."""
    buffer = np.empty(count + LOOKAHEAD, dtype)
    buffer[count:] = 0
    return buffer[:count]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A short-lived NumPy view. `numpy()` would forbid the tensor's owner ever to resize it."""
    if (recorder := watch.recorder.get()) is not None:
        recorder.escape("numpy", tensor)
    with internals.without_functorch():
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
        return np.from_dlpack(tensor) if tensor.numel() else torch.empty_like(tensor).numpy()


_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100  # PyBUF_READ


def memory_of(tensor: torch.Tensor) -> np.ndarray | None:
    """A contiguous tensor's bytes, or None. It is quicker than `as_array`, but does not keep the tensor alive."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or tensor.is_neg() or tensor.is_conj() or watch.recorder.get() is not None:
        return None
    start = tensor.data_ptr()
    return np.frombuffer(_view_of_memory(start, tensor.nbytes, _READ_ONLY), np.uint8) if start else None


def plain_index(index: Any) -> Any:
    """The tensor inside PyG's `Index` or `EdgeIndex`, and anything else as it is."""
    return index if type(index) is torch.Tensor or not hasattr(index, "as_tensor") else index.as_tensor()


def as_integers(indices: Any, name: str) -> np.ndarray:
    """A view of `indices` on the host, where that is possible."""
    if isinstance(indices, torch.Tensor):
        if indices.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor; build its graph with Graph.from_sparse")
        if indices.is_floating_point() or indices.is_complex():
            indices = indices.detach().to(torch.complex128 if indices.is_complex() else torch.float64)
        indices = as_array(plain_index(indices))
    array = np.asarray(indices)
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must hold integers, but starts with {array.flat[:1].tolist()[0]!r}; use .long()"
        )
    return array


def as_count(value: Any, name: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None
    if count < 0:
        raise GraphError(f"{name} must not be negative, but is {count}")
    return count


def as_indices(indices: Any, name: str) -> Any:
    """As `as_integers`, but a tensor that takes the GPU's path stays where it is."""
    is_usable = isinstance(indices, torch.Tensor) and indices.layout == torch.strided
    if is_usable and indices.dtype in (torch.int32, torch.int64) and uses_triton(indices.device):
        return plain_index(indices)
    return as_integers(indices, name)


def out_of_range(edge: int, role: str, node: int, count: int) -> GraphError:
    return GraphError(
        f"edge {edge} has {role} node {node}, but there are {count} {role} nodes, "
        "numbered from 0; check the edges and num_nodes"
    )


def check_nodes(nodes: np.ndarray, count: int, role: str, first_edge: int = 0) -> None:
    # On a short array these take less time than `min` and `max`.
    if len(nodes) and (nodes[nodes.argmin()] < 0 or nodes[nodes.argmax()] >= count):
        edge = int(np.argmax((nodes < 0) | (nodes >= count)))
        raise out_of_range(first_edge + edge, role, int(nodes[edge]), count)


def checked_copy(nodes: np.ndarray, count: int, role: str, dtype: np.dtype) -> np.ndarray:
    """A copy of `nodes`, every one of which is in range(count)."""
    copy = padded(len(nodes), dtype)
    for start in range(0, len(nodes), _BLOCK_EDGES):
        block = nodes[start : start + _BLOCK_EDGES].copy()  # what is checked is what is kept
        check_nodes(block, count, role, start)
        copy[start : start + _BLOCK_EDGES] = block
    return copy


def with_one_loop_each(sources: np.ndarray, targets: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Padded copies of the edges that are not loops, and then of a loop for each of the first so many `nodes`."""
    is_kept = sources != targets
    kept = int(np.count_nonzero(is_kept))
    looped = (padded(kept + nodes, sources.dtype), padded(kept + nodes, sources.dtype))
    for copy, end in zip(looped, (sources, targets), strict=True):
        copy[:kept] = end if kept == len(end) else end[is_kept]
        copy[kept:] = np.arange(nodes, dtype=copy.dtype)
    return looped


def expand_pointers(pointers: np.ndarray, rows: int, edges: int) -> np.ndarray:
    """The row of each entry of a compressed matrix."""
    if len(pointers) != rows + 1:
        raise GraphError(
            f"a compressed matrix of {rows} rows needs {rows + 1} pointers, but has {len(pointers)}"
        )
    lengths = np.diff(checked_pointers(pointers, edges, "the array of pointers"))
    return np.repeat(np.arange(rows, dtype=index_dtype(rows)), lengths)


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
