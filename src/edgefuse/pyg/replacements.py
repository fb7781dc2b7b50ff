"""Notices when a program has replaced a function that stock's code calls and a fast path would not.

Quantisation replaces `F.linear`, and Monte Carlo dropout `F.dropout`. The layer's own code must then run.
"""

import functools
import inspect
import sys
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import Aggregation, MessagePassing
from torch_geometric.nn.aggr import base as aggregations
from torch_geometric.nn.conv import gcn_conv
from torch_geometric.utils import softmax

from edgefuse.core import compat, internals

_METHODS = ("forward", "message", "message_and_aggregate", "edge_update")
_TORCH_MODULES = {"F": functional, "torch": torch}  # by the names that PyG imports them under
_SOFTMAX = sys.modules[softmax.__module__]
# Functions of PyG's that a layer's own module imports, and those that stock calls on the way from any layer.
_IMPORTED = ("gcn_norm", "get_laplacian", "softmax", "spmm", "add_self_loops", "remove_self_loops")
_ON_THE_WAY = (
    *((torch.nn.Module, name) for name in ("__call__", "_call_impl")),
    *((MessagePassing, name) for name in ("_collect", "_lift", "_index_select")),
    *((Aggregation, name) for name in ("__call__", "reduce")),
    (aggregations, "scatter"),
)
_IN_GCN_NORM = ((gcn_conv, "scatter"), (gcn_conv, "add_remaining_self_loops"))

gathers_over_stock: set[Any] = set()  # our own wrappers of PyG's and torch's gathers, which replace nothing
calls_over_stock: set[Any] = set()  # the same for the `__call__` of the dense and the typed modules


def is_stock_code(function: Any) -> bool:
    """Whether it was written in PyG or torch.nn. `functools.wraps` copies a name, but not the globals."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("torch_geometric.", "torch.nn."))


@compat.constant_when_compiled  # which the compiler runs as it is, once for each function it is given
def is_torch_function(function: Any, name: str) -> bool:
    if isinstance(function, BuiltinFunctionType | MethodDescriptorType):
        return function.__name__ == name
    if any(function is ours for ours in gathers_over_stock):
        return True
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("torch.") and function.__code__.co_name == name


@functools.cache
def _names_in(*functions: Any) -> tuple[tuple[str, str], ...]:
    names = sorted({name for function in functions for name in function.__code__.co_names})
    return tuple(
        (alias, name)
        for alias, module in _TORCH_MODULES.items()
        if alias in names
        for name in names
        if name.islower() and callable(found := vars(module).get(name)) and not isinstance(found, type)
    )


@functools.cache
def _tensor_methods_in(*functions: Any) -> frozenset[str]:
    names = {name for function in functions for name in function.__code__.co_names}
    return frozenset(name for name in names if callable(getattr(Tensor.__base__, name, None)))


def _replaced_method(*functions: Any) -> str:
    """Torch defines few of a tensor's methods in Python, so a replacement stands out in the class."""
    for name in _tensor_methods_in(*functions):
        if name in vars(Tensor) and not is_torch_function(getattr(Tensor, name), name):
            return f"Tensor.{name} was replaced"
    return ""


def _replaced_among(places: tuple[tuple[Any, str], ...]) -> str:
    for owner, name in places:
        function = getattr(owner, name)
        if not is_stock_code(function) or (isinstance(owner, ModuleType) and function.__name__ != name):
            return f"{owner.__name__}.{name} was replaced"
    return ""


def found_in_softmax() -> str:
    return _replaced_among(((_SOFTMAX, "scatter"),)) or _replaced_method(inspect.unwrap(_SOFTMAX.softmax))


def called_by(function: Any) -> tuple[Any, ...]:
    """The functions that it calls by their global names. A result that we remember holds only for these."""
    found = map(function.__globals__.get, function.__code__.co_names)
    return tuple(each for each in found if callable(each))


def is_linear_stock(kind: type) -> bool:
    """Whether calling a Linear of this class ends in torch's own product."""
    return is_torch_function(functional.linear, "linear") and _is_way_to_linear_stock(kind)


@compat.constant_when_compiled
def _is_way_to_linear_stock(kind: Any) -> bool:
    return is_call_stock(kind) and sys.modules[kind.__module__].F is functional


def is_call_stock(kind: Any) -> bool:
    """Whether calling a module of this class leads straight to its hooks and its forward."""
    is_ours = any(kind.__call__ is ours for ours in calls_over_stock)
    return is_stock_code(torch.nn.Module.__call__ if is_ours else kind.__call__) and is_stock_code(
        kind._call_impl
    )


@compat.constant_when_compiled
def _torch_functions_of(kind: type) -> tuple[tuple[str, str], ...]:
    """Such as ("F", "leaky_relu"), for each function of torch's that the layer's methods name."""
    return _names_in(*(getattr(kind, method) for method in _METHODS))


@compat.constant_when_compiled
def _replaced_in_pyg(kind: Any) -> str:
    home = kind.forward.__globals__
    for alias, module in _TORCH_MODULES.items():
        if home.get(alias, module) is not module:
            return f"{alias} was replaced in {home['__name__']}"
    imported = tuple((sys.modules[home["__name__"]], name) for name in _IMPORTED if name in home)
    if not (is_stock_code(kind._index_select_safe) or kind._index_select_safe in gathers_over_stock):
        return "its _index_select_safe method was replaced"
    return (
        _replaced_among(imported + _ON_THE_WAY + (_IN_GCN_NORM if "gcn_norm" in home else ()))
        or _replaced_method(*(getattr(kind, method) for method in _METHODS))
        or (found_in_softmax() if "softmax" in home else "")
    )


def foreign_mode() -> str:
    for mode in internals.function_modes():
        if not (isinstance(mode, internals.DeviceContext) or type(mode).__module__.startswith("edgefuse.")):
            return f"{type(mode).__name__} may replace any of torch's functions"
    return ""


def found_for(kind: type) -> str:
    """What was replaced that this kind of layer calls, or "". The layer's methods must be stock's."""
    for alias, name in _torch_functions_of(kind):
        if not is_torch_function(getattr(_TORCH_MODULES[alias], name), name):
            return f"{alias}.{name} was replaced"
    return _replaced_in_pyg(kind) or foreign_mode()
