"""Puts the wrappers into PyG and takes them out again."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch_geometric.utils
from torch_geometric.nn import Aggregation, MessagePassing
from torch_geometric.nn.conv import gcn_conv

from edgefuse.backends.cpu import recycling
from edgefuse.core import compat, overrides, stand_ins, step_clock
from edgefuse.pyg import (
    compilers,
    dense_modules,
    dropout,
    gathers,
    graph_functions,
    interception,
    layer_calls,
    negative_sampling,
    preconditions,
    replacements,
    torch_products,
)
from edgefuse.pyg.loaders import hgt
from edgefuse.pyg.loaders import installation as sampling
from edgefuse.pyg.optimisers import adam, sparse_adam
from edgefuse.pyg.registry import FAST_PATHS, STAGED_PATHS
from edgefuse.pyg.stand_ins import availability, clusters, geometry, segments, sparse_tensors, workers
from edgefuse.pyg.typed import installation as typed
from edgefuse.runtime import topologies

# These never import PyG's functions by value, and are most of what a process has loaded.
_LIBRARIES = ("torch", "numpy", "scipy", "sympy", "mpmath", "networkx", "pandas", "edgefuse")
_UNRELATED = sys.stdlib_module_names.union(_LIBRARIES)

_PYG_SPMM = functools.partial(graph_functions.sparse_product, "torch_geometric.utils.spmm")
_TORCH_SPARSE_SPMM = functools.partial(graph_functions.sparse_product, "torch_sparse.matmul")
_LOOP_HELPERS = ("add_self_loops", "add_remaining_self_loops", "remove_self_loops")


@functools.cache
def drift() -> str | None:
    """What has moved in PyG since the fast paths were written, if anything has."""
    paths: list[tuple[Any, Any]] = [*FAST_PATHS.items(), *STAGED_PATHS.items()]
    for kind, path in paths:
        if not hasattr(kind.forward, "__code__") or not kind.forward.__module__.startswith(
            "torch_geometric."
        ):
            continue  # someone replaced it, which each call checks
        if (
            list(inspect.signature(kind.forward).parameters)[1:]
            != list(inspect.signature(path.run).parameters)[1:]
        ):
            return f"{kind.__name__}.forward takes other arguments"
    missing = [name for name in preconditions.LAYER_METHODS if not hasattr(MessagePassing, name)]
    return f"MessagePassing.{missing[0]} is gone" if missing else None


def set_options(static_graphs: bool) -> None:
    topologies.static_graphs = static_graphs


def install() -> ExitStack:
    """Closing the result undoes it all."""
    undo = ExitStack()
    # PyG generates `propagate` on each subclass and TorchScript reads `forward`, so `__call__` is the place.
    _CALL.install(undo)
    _CHECK_INPUT.install(undo)
    _GATHER.install(undo)
    if replacements.is_stock_code(aggregate := Aggregation.__call__):
        overrides.override(undo, Aggregation, "__call__", _aggregation(aggregate))

    utils = torch_geometric.utils
    ours: dict[Any, Any] = {utils.spmm: _PYG_SPMM, utils.softmax: graph_functions.softmax}
    ours |= dict.fromkeys(
        (gcn_conv.gcn_norm, *(getattr(utils, name) for name in _LOOP_HELPERS)), graph_functions.remembered
    )
    ours |= negative_sampling.wrappers()
    products = sys.modules.get("torch_sparse.matmul")
    if products is not None and not stand_ins.is_stand_in(products):
        ours[products.spmm] = _TORCH_SPARSE_SPMM  # `matmul`, `@` and their kin all end in this function
    swaps = {
        stock: _function(
            stock, replacement, replacement in (graph_functions.softmax, graph_functions.remembered)
        )
        for stock, replacement in ours.items()
        if replacement is _TORCH_SPARSE_SPMM or replacements.is_stock_code(stock)
    }
    swaps |= segments.swaps() | compilers.swaps()
    rebind(swaps)
    undo.callback(rebind, {wrapper: function for function, wrapper in swaps.items()})

    adam.install(undo)
    sparse_adam.install(undo)
    availability.install(undo)
    clusters.install(undo)
    compilers.install(undo)
    dropout.install(undo)
    gathers.install(undo)
    torch_products.install(undo)
    geometry.install(undo)
    dense_modules.install(undo)
    sampling.install(undo)
    hgt.install(undo)
    typed.install(undo)
    workers.offer_stand_ins(undo)
    sparse_tensors.install(undo)
    undo.callback(recycling.release)
    layer_calls.active = True
    undo.callback(setattr, layer_calls, "active", False)
    step_clock.set_patched(True)
    undo.callback(step_clock.set_patched, False)
    return undo


class _MethodHook:
    """Our wrapper on one method of MessagePassing, which others may wrap or restore in any order."""

    def __init__(self, name: str, wrap: Callable[[Any], Any]) -> None:
        self._name = name
        self._wrap = functools.cache(wrap)  # so that patching again does not make torch.compile start over
        self._beneath: dict[Any, Any] = {}  # each wrapper of ours, and what it took the place of
        self._above: Any = None  # someone else's wrapper, which was on top of ours when we left

    def install(self, undo: ExitStack) -> None:
        found = vars(MessagePassing).get(self._name)
        if found is None or found is not self._above:
            stock = self._beneath.get(found, found)
            wrapper = self._wrap(stock or layer_calls.inherited_call)
            self._beneath[wrapper] = stock
            setattr(MessagePassing, self._name, wrapper)
        undo.callback(self._remove)

    def _remove(self) -> None:
        found = vars(MessagePassing).get(self._name)
        if found not in self._beneath:
            # Ours stays beneath it and runs stock, unless someone has put back what was there before.
            self._above = None if found in self._beneath.values() else found
        elif self._beneath[found] is None:
            delattr(MessagePassing, self._name)
        else:
            setattr(MessagePassing, self._name, self._beneath[found])


_CALL = _MethodHook("__call__", layer_calls.layer_call)
_GATHER = _MethodHook("_index_select_safe", interception.wrap_gather)
_CHECK_INPUT = _MethodHook("_check_input", interception.wrap_check_input)
_aggregation = functools.cache(interception.wrap_aggregation)
_function = functools.cache(interception.wrap_function)


def rebind(swaps: dict[Callable[..., Any], Callable[..., Any]]) -> None:
    """Replace functions under whatever name any module has imported them."""
    compat.hand_on_scripted_overloads(swaps)
    by_identity = {id(old): new for old, new in swaps.items()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _UNRELATED or not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        if not by_identity.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update(
                {key: by_identity[id(old)] for key, old in list(namespace.items()) if id(old) in by_identity}
            )
