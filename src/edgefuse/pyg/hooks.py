"""Puts the wrappers into PyG and takes them out again."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch_geometric.utils
from torch_geometric.nn import GCNConv, MessagePassing

from edgefuse.pyg import guards, recognition, wrappers
from edgefuse.pyg.layers import FAST_PATHS

# These never import a sparse product by value, and are most of what a process has loaded.
_UNRELATED = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "scipy",
    "sympy",
    "mpmath",
    "networkx",
    "pandas",
    "edgefuse",
}


@functools.cache
def drift() -> str | None:
    """What has moved in PyG since the fast paths were written, if anything has."""
    for kind, path in FAST_PATHS.items():
        if not hasattr(kind.forward, "__code__") or not kind.forward.__module__.startswith(
            "torch_geometric."
        ):
            continue  # someone replaced it, which each call checks
        if (
            list(inspect.signature(kind.forward).parameters)[1:]
            != list(inspect.signature(path).parameters)[1:]
        ):
            return f"{kind.__name__}.forward takes other arguments"
    bare = MessagePassing()
    private = (*guards.LAYER_HOOKS, *guards.LAYER_METHODS, "fuse", "aggr_module", "SUPPORTS_FUSED_EDGE_INDEX")
    missing = [name for name in private if not hasattr(bare, name)]
    missing += [
        name for name in ("_cached_edge_index", "_cached_adj_t") if name not in GCNConv.__annotations__
    ]
    return f"{missing[0]} is gone" if missing else None


def set_options(static_graphs: bool) -> None:
    recognition.static_graphs = static_graphs


def install() -> ExitStack:
    """Closing the result undoes it all."""
    undo = ExitStack()
    # PyG generates `propagate` on each subclass and TorchScript reads `forward`, so `__call__` is the place.
    if "__call__" in vars(MessagePassing):
        stock = vars(MessagePassing)["__call__"]
        undo.callback(setattr, MessagePassing, "__call__", stock)
    else:
        stock = _inherited_call
        undo.callback(delattr, MessagePassing, "__call__")
    MessagePassing.__call__ = _layer_call(stock)

    products = {"torch_geometric.utils.spmm": torch_geometric.utils.spmm}
    if "torch_sparse.matmul" in sys.modules:  # `matmul`, `@` and their kin all end in this function
        products["torch_sparse.matmul"] = sys.modules["torch_sparse.matmul"].spmm
    swaps = {function: _sparse_product(function, name) for name, function in products.items()}
    _rebind(swaps)
    undo.callback(_rebind, {wrapper: function for function, wrapper in swaps.items()})

    wrappers.active = True
    undo.callback(setattr, wrappers, "active", False)
    return undo


# One wrapper for each function, so that patching again does not make torch.compile start over.
_layer_call = functools.cache(wrappers.layer_call)
_sparse_product = functools.cache(wrappers.sparse_product)


def _inherited_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(MessagePassing, layer).__call__(*args, **kwargs)  # looked up each time: torch.fx swaps it


def _rebind(swaps: dict[Callable[..., Any], Callable[..., Any]]) -> None:
    """Replace functions under whatever name any module has imported them."""
    by_identity = {id(old): new for old, new in swaps.items()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _UNRELATED or not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        if not by_identity.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update(
                {key: by_identity[id(old)] for key, old in list(namespace.items()) if id(old) in by_identity}
            )
