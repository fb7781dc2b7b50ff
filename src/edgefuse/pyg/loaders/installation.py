"""Puts our sampler behind NeighborLoader and LinkNeighborLoader, and our batching behind DataLoader."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch_geometric.typing
from torch_geometric.loader import link_loader, node_loader
from torch_geometric.loader import utils as loader_utils
from torch_geometric.sampler import NeighborSampler, neighbor_sampler

from edgefuse.core import decisions, internals, settings
from edgefuse.core.errors import CompileError, GraphError
from edgefuse.core.overrides import override, wrap
from edgefuse.pyg.loaders import batches, index, neighbours, small_graphs
from edgefuse.runtime import cpu

# The constructor refuses times on edges and weights without these, which switch nothing else.
_FLAGS = ("WITH_EDGE_TIME_NEIGHBOR_SAMPLE", "WITH_WEIGHTED_NEIGHBOR_SAMPLE")

_samplers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that may have an index
_installed = False


def install(undo: ExitStack) -> None:
    small_graphs.install(undo)
    _install_sampler(undo)


def _install_sampler(undo: ExitStack) -> None:
    global _installed
    if _installed or internals.SAMPLING.obstacle:
        return
    _installed = True
    undo.callback(_uninstall)
    wrap(undo, NeighborSampler, "__init__", _construct)
    wrap(undo, NeighborSampler, "_sample", _sample)
    override(undo, NeighborSampler, "__getattr__", _missing_attribute)
    override(undo, NeighborSampler, "__getstate__", _get_state)
    override(undo, NeighborSampler, "__setstate__", _set_state)
    wrap(undo, neighbor_sampler, "to_csc", _to_csc)
    wrap(undo, neighbor_sampler, "to_hetero_csc", _to_hetero_csc)
    wrap(undo, loader_utils, "index_select", batches.index_select)
    for loader in (node_loader, link_loader):
        wrap(undo, loader, "filter_data", batches.filter_data)
        wrap(undo, loader, "filter_hetero_data", batches.filter_hetero_data)
    if not torch_geometric.typing.WITH_PYG_LIB:
        for flag in _FLAGS:
            override(undo, torch_geometric.typing, flag, True)


def install_permanently() -> None:
    _install_sampler(ExitStack())


def index_tensors(sampler: Any) -> list[Any]:
    """Those that our sampler reads, for workers to share. PyG's own are dropped, as our constructor does."""
    if not (_installed and isinstance(sampler, NeighborSampler)) or neighbours.fallback_reason(sampler):
        return []
    index.drop_csc_tensors(sampler)
    _samplers.add(sampler)
    edges = index.index_of(sampler).edges.values()
    return [tensor for each in edges for tensor in (each.pointers, each.sources)]


def _uninstall() -> None:
    """The indices go too, since copying one would install the overrides again."""
    global _installed
    _installed = False
    for sampler in list(_samplers):
        _restore(sampler)
        vars(sampler).pop(index.ATTRIBUTE, None)
    _samplers.clear()


def _restore(sampler: Any) -> None:
    if index.ATTRIBUTE in vars(sampler):
        index.restore_csc_tensors(sampler)


def _missing_attribute(sampler: Any, name: str) -> Any:
    if name in index.CSC_ATTRIBUTES:
        _restore(sampler)
    return object.__getattribute__(sampler, name)


def _get_state(sampler: Any) -> dict[str, Any]:
    """A sampler from before the patch needs an index too: unpickling it installs the overrides in a spawned worker."""
    if "temporal_strategy" in vars(sampler) and not neighbours.fallback_reason(sampler):
        _samplers.add(sampler)
        index.index_of(sampler)
    return vars(sampler)


def _set_state(sampler: Any, state: dict[str, Any]) -> None:
    """Of a copy, or in a spawned worker."""
    vars(sampler).update(state)
    if index.ATTRIBUTE in state:
        _samplers.add(sampler)


def _uses_our_sort() -> bool:
    """False where torch-sparse will probably sample, since it must get the order that stock gives it."""
    return settings.backend() != "reference" and not neighbours.has_only_torch_sparse()


def _to_csc(stock: Callable[..., Any], data: Any, **options: Any) -> Any:
    try:
        return neighbours.to_csc(stock, data, **options) if _uses_our_sort() else stock(data, **options)
    except CompileError:
        return stock(data, **options)


def _to_hetero_csc(
    stock: Callable[..., Any],
    data: Any,
    node_time_dict: Any = None,
    edge_time_dict: Any = None,
    **options: Any,
) -> Any:
    """The pointers, the sources and the permutations, each by edge type."""
    found = {}
    for kind, store in data.edge_items():
        times = {
            "src_node_time": (node_time_dict or {}).get(kind[0]),
            "edge_time": (edge_time_dict or {}).get(kind),
        }
        key = kind[::-1] if options.get("to_transpose") else kind
        try:
            found[key] = neighbor_sampler.to_csc(store, **times, **options)
        except GraphError as error:
            raise GraphError(f"in the edges of type {kind}, {error}") from None
    return tuple({key: parts[at] for key, parts in found.items()} for at in range(3))


def _construct(stock: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using '.*' without a 'pyg-lib' installation")
        stock(sampler, *args, **kwargs)
    if _uses_our_sort():
        index.drop_csc_tensors(sampler)
        _samplers.add(sampler)


def _sample(
    stock: Callable[..., Any], sampler: Any, /, seed: Any, seed_time: Any = None, **kwargs: Any
) -> Any:
    caller = decisions.named(type(sampler).__name__)
    if not (reason := neighbours.fallback_reason(sampler)):
        _samplers.add(sampler)
        try:
            out = neighbours.sample(sampler, seed, seed_time)
        except CompileError as error:
            if settings.backend() == "cpu":
                raise
            cpu.warn_of(error)
            reason = f"compiling failed: {error}"
        else:
            caller.ran("our neighbour sampler")
            return out
    caller.fell_back(reason)
    _restore(sampler)
    return stock(sampler, seed, seed_time, **kwargs)
