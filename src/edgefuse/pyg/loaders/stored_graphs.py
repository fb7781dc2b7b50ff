"""Reads the columns of a batch straight from an InMemoryDataset's storage, without making a `Data` for each graph.

Such a dataset caches the graphs that it has given out, and gives those again even if its storage has been replaced
since. Our batches follow that cache wherever it differs from the storage.
"""

import copy
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset
from torch_geometric.data import Data, InMemoryDataset
from torch_geometric.data.separate import separate

from edgefuse.graph.content import unwrapped
from edgefuse.graph.indices import as_array
from edgefuse.pyg import replacements
from edgefuse.pyg.loaders import collation
from edgefuse.pyg.loaders.collation import NUM_NODES, Column, attributes_of
from edgefuse.pyg.preconditions import Unsupported

_METHODS = ("__getitem__", "get", "len", "indices")
_CHANGED = "graphs in the dataset's cache differ from its storage"
_form_of = operator.attrgetter("dtype", "requires_grad")
_shape_of = operator.attrgetter("shape")


@dataclass
class _Uncached:
    """The graphs that stock would have put into a dataset's cache, and the storage that it would have cut them from."""

    cache: list[Any]
    storage: Any
    slices: dict[str, Tensor]
    is_read: np.ndarray

    def is_current(self, dataset: Any) -> bool:
        before = (*attributes_of(self.storage).values(), *self.slices.values())
        now = (*attributes_of(dataset._data).values(), *dataset.slices.values())
        return len(before) == len(now) and all(map(operator.is_, before, now))

    def fill_cache(self) -> None:
        for at in self.is_read.nonzero()[0].tolist():
            if self.cache[at] is None:
                self.cache[at] = separate(Data, self.storage, at, self.slices, decrement=False)


_uncached: dict[int, _Uncached] = {}  # by the dataset's identity


def is_stored(dataset: Any) -> bool:
    return is_stored(dataset.dataset) if type(dataset) is Subset else isinstance(dataset, InMemoryDataset)


def columns_at(dataset: Any, positions: Sequence[int]) -> dict[str, Column]:
    """What `collation.columns_of` gives for the dataset's items at these positions."""
    while type(dataset) is Subset:
        positions = _looked_up(dataset.indices, positions)
        dataset = dataset.dataset
    _check_dataset(dataset)
    numbers = _looked_up(dataset.indices(), positions)
    count = dataset.len()
    if min(numbers) < 0 or max(numbers) >= count:
        raise Unsupported("an index is negative or out of range")
    uncached = _uncached_of(dataset, count)
    picks = np.array(numbers, np.int64)
    stored = attributes_of(dataset._data)
    cuts = {key: cuts for key, cuts in dataset.slices.items() if key in stored}
    if NUM_NODES in cuts:
        raise Unsupported("the dataset stores num_nodes like any other attribute")
    columns = {key: _picked(key, stored[key], cuts[key], picks, count) for key in cuts}
    if (nodes := vars(dataset._data.stores[0]).get("_num_nodes")) is not None:
        columns[NUM_NODES] = collation.entries(NUM_NODES, list(map(nodes.__getitem__, numbers)), int)
    _check_cached(dataset, numbers, columns)
    uncached.is_read[picks] = True
    return columns


def _looked_up(indices: Any, positions: Sequence[int]) -> list[int]:
    try:
        if set(map(type, positions)) <= {int, np.int64}:
            return list(map(operator.index, map(indices.__getitem__, positions)))
    except (IndexError, TypeError):
        pass
    raise Unsupported("an index is not a whole number, or is out of range")


def _check_dataset(dataset: Any) -> None:
    for name in _METHODS:
        method = getattr(type(dataset), name)
        is_inherited = method is getattr(InMemoryDataset, name) and name not in vars(dataset)
        if not (is_inherited and replacements.is_stock_code(method)):
            raise Unsupported(f"the dataset has its own {name} method")
    if hasattr(type(dataset), "__getitems__") or "__getitems__" in vars(dataset):
        raise Unsupported("the dataset has its own __getitems__ method")
    if dataset.transform is not None:
        raise Unsupported("the dataset has a transform")
    if type(dataset._data) is not Data or type(dataset.slices) is not dict or dataset.len() < 2:
        raise Unsupported("the dataset does not store several graphs of the class Data")


def _uncached_of(dataset: Any, count: int) -> _Uncached:
    if getattr(dataset, "_data_list", None) is None:
        dataset._data_list = [None] * count
    cache = dataset._data_list
    if type(cache) is not list or len(cache) != count:
        raise Unsupported(_CHANGED)
    found = _uncached.get(id(dataset))
    if found is None:
        weakref.finalize(dataset, _uncached.pop, id(dataset), None)
    elif found.cache is cache:
        if found.is_current(dataset):
            return found
        found.fill_cache()
    found = _Uncached(cache, copy.copy(dataset._data), dict(dataset.slices), np.zeros(count, bool))
    _uncached[id(dataset)] = found
    return found


def _picked(key: str, values: Any, cuts: Any, picks: np.ndarray, count: int) -> Column:
    dim = collation.layout_of(key).dim
    if type(values) is list and len(values) == count:
        return collation.entries(key, list(map(values.__getitem__, picks.tolist())), str)
    collation.check_tensor(key, values)
    if values.requires_grad or not values.dim():
        raise Unsupported(f"{key} needs a gradient, or has no dimensions")
    if type(cuts) is not Tensor or cuts.shape != (count + 1,) or cuts.is_floating_point():
        raise Unsupported(f"the dataset's slices of {key} do not have an entry for each graph")
    bounds = as_array(cuts).astype(np.int64, copy=False)
    starts = bounds[picks]
    ends = bounds[picks + 1]
    sizes = ends - starts
    if (starts | sizes | (values.shape[dim] - ends)).min() < 0:
        raise Unsupported(f"the dataset's slices do not fit {key}")
    places = collation.starts_of(sizes)
    index = (starts - places[:-1]).repeat(sizes)
    index += np.arange(places[-1])
    return Column(values.index_select(dim, unwrapped(index)), sizes)


def _check_cached(dataset: Any, numbers: list[int], columns: dict[str, Column]) -> None:
    """A cached graph must still consist of views of the storage, which then shows whatever was written to them."""
    graphs = list(map(dataset._data_list.__getitem__, numbers))
    kinds = set(map(type, graphs))
    if kinds == {type(None)}:
        return
    if not kinds <= {Data, type(None)}:
        raise Unsupported(_CHANGED)
    places = [at for at, graph in enumerate(graphs) if graph is not None]
    attributes = list(map(attributes_of, map(graphs.__getitem__, places)))
    if set(map(tuple, attributes)) != {tuple(columns)}:
        raise Unsupported(_CHANGED)
    for key, (values, sizes) in columns.items():
        parts = list(map(operator.itemgetter(key), attributes))
        if type(values) is list:
            expected = list(map(values.__getitem__, places))
            is_same = set(map(type, parts)) == {type(values[0])} and parts == expected
        else:
            starts = as_array(dataset.slices[key])[numbers][places].astype(np.int64)
            whole = attributes_of(dataset._data)[key]
            is_same = _are_views(parts, whole, collation.layout_of(key).dim, starts, sizes[places])
        if not is_same:
            raise Unsupported(_CHANGED)


def _are_views(parts: list[Any], whole: Tensor, dim: int, starts: np.ndarray, sizes: np.ndarray) -> bool:
    if set(map(type, parts)) != {Tensor} or set(map(_form_of, parts)) != {_form_of(whole)}:
        return False
    shapes = np.tile(whole.shape, (len(parts), 1))
    shapes[:, dim] = sizes
    addresses = whole.data_ptr() + starts * (whole.stride(dim) * whole.element_size())
    addresses[~shapes.all(1)] = 0  # as torch gives for a tensor with no elements
    try:
        return (
            list(map(Tensor.data_ptr, parts)) == addresses.tolist()
            and list(map(_shape_of, parts)) == list(map(tuple, shapes.tolist()))
            and set(map(Tensor.stride, parts)) == {whole.stride()}
        )
    except RuntimeError:  # a sparse tensor has no address
        return False
