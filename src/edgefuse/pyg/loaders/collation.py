"""Builds the `Batch` that PyG's `collate` would, from whole columns. `small_graphs.py` calls it for a DataLoader.

A *column* is one attribute of all the graphs in a batch, laid end to end.
"""

import copy
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.data.storage import N_KEYS

from edgefuse.graph.content import unwrapped
from edgefuse.pyg.preconditions import Unsupported

NUM_NODES = "num_nodes"
_MAX_DIMENSIONS = 3  # with more, torch.cat may put the channels last
_shape_of = operator.attrgetter("shape")
attributes_of = operator.attrgetter("_store._mapping")


class Column(NamedTuple):
    values: Any  # a new tensor, whose indices are not yet shifted; or a list with an entry for each graph
    sizes: np.ndarray  # of each graph's part


class Layout(NamedTuple):
    """How PyG joins the tensors under some key."""

    dim: int
    is_shifted: bool  # by the nodes of the graphs before


@functools.lru_cache(maxsize=1024)
def layout_of(key: str) -> Layout:
    if type(key) is not str or "batch" in key or key == "ptr":
        raise Unsupported(f"the attribute {key!r} has rules of its own")
    probe = Data(num_nodes=1)
    values = torch.zeros(2, 2, dtype=torch.int64)
    return Layout(probe.__cat_dim__(key, values), bool(probe.__inc__(key, values)))


def check_tensor(key: str, values: Any) -> None:
    is_plain = type(values) is Tensor and values.is_cpu and values.layout is torch.strided
    if not is_plain or values.is_nested or values.is_quantized or values.dim() > _MAX_DIMENSIONS:
        raise Unsupported(f"{key} is not a dense tensor on the CPU with up to {_MAX_DIMENSIONS} dimensions")
    if layout_of(key).is_shifted and values.dtype not in (torch.int32, torch.int64):
        raise Unsupported(f"{key} is shifted like an index, but is {values.dtype}")


def entries(key: str, values: list[Any], kind: type) -> Column:
    """For the strings or counts that stay in a list."""
    if set(map(type, values)) != {kind}:
        raise Unsupported(f"{key} is neither a tensor, a number nor a string in every graph")
    return Column(values, np.ones(len(values), np.int64))


def columns_of(graphs: Sequence[Any]) -> dict[str, Column]:
    """Each step maps over all graphs, as a loop would cost more."""
    if set(map(type, graphs)) != {Data}:
        raise Unsupported(f"its items are not all of the class Data (one is {type(graphs[0]).__name__})")
    attributes = list(map(attributes_of, graphs))
    if len(set(map(tuple, attributes))) > 1:
        raise Unsupported("its graphs differ in their attributes")
    return {key: _joined(key, list(map(operator.itemgetter(key), attributes))) for key in attributes[0]}


def _joined(key: str, parts: list[Any]) -> Column:
    layout = layout_of(key)
    kinds = set(map(type, parts))
    if key == NUM_NODES:
        return entries(key, parts, int)
    if kinds != {Tensor} and (layout.is_shifted or not kinds <= {int, float, bool}):
        return entries(key, parts, str)
    ones = np.ones(len(parts), np.int64)
    try:
        if kinds != {Tensor}:
            return Column(torch.tensor(parts), ones)
        check_tensor(key, parts[0])
        if not parts[0].dim() and layout.is_shifted:
            raise Unsupported(f"{key} is an index with no dimensions")
        if not parts[0].dim():
            return Column(torch.stack(parts), ones)
        values = torch.cat(parts, layout.dim)
    except (RuntimeError, ValueError, IndexError):
        raise Unsupported(f"the graphs' values of {key} do not fit together") from None
    check_tensor(key, values)
    sizes = map(operator.itemgetter(layout.dim), map(_shape_of, parts))
    return Column(values, np.fromiter(sizes, np.int64, len(parts)))


def _node_counts(columns: Mapping[str, Column]) -> np.ndarray:
    if NUM_NODES in columns:
        counts = np.array(columns[NUM_NODES].values, np.int64)
        if counts.min() < 0:
            raise Unsupported("a graph's num_nodes is negative")
        return counts
    key = next((key for key in columns if key in N_KEYS), None)
    if key not in ("x", "pos") or type(columns[key].values) is not Tensor or columns[key].values.dim() < 2:
        raise Unsupported("its graphs have neither num_nodes nor a matrix x or pos")
    return columns[key].sizes


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each part starts, and then where the last one ends."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=starts[1:])
    return starts


def _tensor(array: np.ndarray) -> Tensor:
    """In torch's own memory, which the program may resize or share."""
    return unwrapped(array).clone()


def _membership(sizes: np.ndarray) -> Tensor:
    return _tensor(np.arange(len(sizes), dtype=np.int64).repeat(sizes))


@functools.cache
def _empty_batch() -> Any:
    """Making one takes far longer than copying it."""
    return Batch(_base_cls=Data)


def batch_of(columns: Mapping[str, Column], followed: Collection[str], excluded: Collection[str]) -> Any:
    nodes = _node_counts(columns)
    first_nodes = starts_of(nodes)
    batch = copy.copy(_empty_batch())
    attributes = attributes_of(batch)
    private = vars(batch.stores[0])
    slices = {}
    shifts: dict[str, Tensor | None] = {}
    for key, (values, sizes) in columns.items():
        if key in excluded:
            continue
        if key == NUM_NODES:
            private["_num_nodes"] = values
            attributes[key] = sum(values)
            continue
        attributes[key] = values
        slices[key] = _tensor(starts_of(sizes))
        if type(values) is list:
            shifts[key] = None
        elif layout_of(key).is_shifted:
            shifts[key] = _tensor(first_nodes[:-1])
            values += unwrapped(first_nodes[:-1].repeat(sizes))
        else:
            shifts[key] = torch.zeros(len(nodes), dtype=torch.int64)
        if key in followed:
            attributes[f"{key}_batch"] = _membership(sizes)
            attributes[f"{key}_ptr"] = slices[key].clone()
    attributes["batch"] = _membership(nodes)
    attributes["ptr"] = _tensor(first_nodes)
    private.update(_num_graphs=len(nodes), _slice_dict=slices, _inc_dict=shifts)
    return batch
