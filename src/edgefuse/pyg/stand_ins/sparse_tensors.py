"""Makes PyG accept the stand-in for torch-sparse, with `WITH_TORCH_SPARSE` left off.

Without the real package PyG defines placeholder classes that only raise, and every module holds them by value. They
stay where they are: ours become their subclasses, and their constructors and functions lead to ours. TorchScript
still compiles the placeholders' own source.
"""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.transforms import ToSparseTensor

from edgefuse.core import compat, internals, stand_ins
from edgefuse.core.overrides import override, wrap
from edgefuse.extensions import sparse
from edgefuse.extensions.sparse import SparseStorage, SparseTensor
from edgefuse.extensions.sparse.adjacency import as_adjacency
from edgefuse.extensions.sparse.operators import OPERATORS
from edgefuse.pyg.stand_ins import sparse_loaders


def install(undo: ExitStack) -> None:
    placeholders = torch_geometric.typing
    if placeholders.WITH_TORCH_SPARSE or "cat" in vars(placeholders.torch_sparse):  # real, or ours already
        return

    classes = {placeholders.SparseTensor: SparseTensor, placeholders.SparseStorage: SparseStorage}
    for placeholder, ours in classes.items():
        if not issubclass(ours, placeholder):
            ours.__bases__ = (*ours.__bases__, placeholder)
        constructor = _scriptable_wrapper(placeholder.__init__, functools.partial(_construct_as, ours))
        override(undo, placeholder, "__init__", constructor)
        for name, method in inspect.getmembers(ours, inspect.ismethod):
            override(undo, placeholder, name, _forwarder(placeholder, name, method))
    for name, function in stand_ins.exports(sparse).items():
        override(undo, placeholders.torch_sparse, name, _forwarder(placeholders.torch_sparse, name, function))
    for name, operator in OPERATORS.items():
        override(undo, torch.ops.torch_sparse, name, operator)
    wrap(undo, ToSparseTensor, "forward", _to_sparse_tensor)
    if not internals.EDGE_INDEX_SPMM.obstacle:
        module = sys.modules[EdgeIndex.__module__]
        override(undo, module, "_torch_sparse_spmm", _with_torch_sparse_flag(module._torch_sparse_spmm))
    sparse_loaders.install(undo)
    _allow_loading()


def _with_torch_sparse_flag(function: Any) -> Any:
    """A copy that alone sees `WITH_TORCH_SPARSE` on. PyG's own choice among its products stays as it is."""
    flags = types.SimpleNamespace(**vars(torch_geometric.typing) | {"WITH_TORCH_SPARSE": True})
    names = function.__globals__ | {"torch_geometric": types.SimpleNamespace(typing=flags)}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _construct_as(kind: type, placeholder: Any, /, *args: Any, **kwargs: Any) -> None:
    if type(placeholder) not in kind.__bases__:
        name = type(placeholder).__name__
        raise TypeError(f"{name} derives from PyG's placeholder; derive it from torch_sparse.{kind.__name__}")
    placeholder.__class__ = kind
    placeholder.__init__(*args, **kwargs)


def _scriptable_wrapper(stock: Any, ours: Callable[..., Any]) -> Any:
    """TorchScript reads the source of `__wrapped__`, and looks its names up in the wrapper's globals."""

    def template(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    wrapper = types.FunctionType(template.__code__, stock.__globals__, closure=template.__closure__)
    return functools.update_wrapper(wrapper, stock)


def _forwarder(placeholder: type, name: str, ours: Callable[..., Any]) -> Any:
    stock = vars(placeholder).get(name)
    if isinstance(stock, classmethod):
        return classmethod(
            _scriptable_wrapper(stock.__func__, lambda _, *args, **kwargs: ours(*args, **kwargs))
        )
    if isinstance(stock, staticmethod):
        return staticmethod(_scriptable_wrapper(stock.__func__, ours))
    return _Unscripted(ours)


class _Unscripted:
    """TorchScript compiles every function that it finds in a class, but not other callables."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


@functools.cache
def _allow_loading() -> None:
    """For `torch.load(weights_only=True)`, as PyG does for the original. From 2.6 on, under its names too."""
    torch.serialization.add_safe_globals([SparseTensor, SparseStorage])
    if compat.safe_globals_take_aliases():
        torch.serialization.add_safe_globals([(SparseTensor, "torch_sparse.tensor.SparseTensor")])
        torch.serialization.add_safe_globals([(SparseStorage, "torch_sparse.storage.SparseStorage")])


def _to_sparse_tensor(stock: Any, transform: Any, /, data: Any) -> Any:
    given = [
        (store, store.edge_index, store.get(transform.attr) if transform.attr is not None else None)
        for store in data.edge_stores
        if "edge_index" in store and transform.layout is None
    ]
    data = stock(transform, data)
    # A program that imports torch_sparse cannot run unpatched, so it has no results to keep.
    wants_sparse_tensor = stand_ins.is_stand_in(sys.modules.get("torch_sparse"))
    for store, edge_index, weight in given:
        exact = None
        if wants_sparse_tensor or store.adj_t._nnz() != edge_index.shape[1]:
            sources = edge_index[0].long()
            targets = edge_index[1].long()
            exact = SparseTensor(targets, None, sources, weight, store.adj_t.shape[:2])
        if wants_sparse_tensor:
            store.adj_t = exact
        elif type(store.adj_t) is Tensor:
            adjacency = as_adjacency(store.adj_t, weight is not None, exact)
            adjacency.replace_with = functools.partial(_replace_adjacency, weakref.ref(store))
    return data


def _replace_adjacency(holder: Callable[[], Any], old: Tensor, new: SparseTensor) -> None:
    store = holder()
    if store is not None and store.get("adj_t") is old:
        store.adj_t = new
