"""Notices when a program has replaced a function that stock's code calls and a fast path would not.

Quantisation replaces `F.linear`, and Monte Carlo dropout `F.dropout`. The layer's own code must then run.
"""

import functools
from types import BuiltinFunctionType
from typing import Any

import torch
from torch.nn import functional
from torch.utils._device import DeviceContext
from torch_geometric.nn.aggr import base as aggregations

_PYG_FUNCTIONS = ("gcn_norm", "softmax", "spmm", "add_self_loops", "remove_self_loops")
_METHODS = ("forward", "message", "message_and_aggregate", "edge_update")
_TORCH_MODULES = {"F": functional, "torch": torch}  # by the names that PyG imports them under

gathers_over_stock: set[Any] = set()  # our own wrappers of PyG's gather, which replace nothing


def is_stock_code(function: Any) -> bool:
    """Whether it was written in PyG or torch.nn. `functools.wraps` copies a name, but not the globals."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("torch_geometric.", "torch.nn."))


@torch.compiler.assume_constant_result  # which the compiler runs as it is, once for each function it is given
def is_torch_function(function: Any, name: str) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("torch.") and function.__code__.co_name == name


@functools.cache
def _names_in(*functions: Any) -> tuple[tuple[str, str], ...]:
    names = {name for function in functions for name in function.__code__.co_names}
    return tuple(
        (alias, name)
        for alias, module in _TORCH_MODULES.items()
        if alias in names
        for name in sorted(names)
        if name.islower() and callable(vars(module).get(name))
    )


@torch.compiler.assume_constant_result
def _torch_functions_of(kind: type) -> tuple[tuple[str, str], ...]:
    """Such as ("F", "leaky_relu"), for each function of torch's that the layer's methods name."""
    return _names_in(*(getattr(kind, method) for method in _METHODS))


@torch.compiler.assume_constant_result
def _replaced_in_pyg(kind: Any) -> str:
    home = kind.forward.__globals__
    replaced = [name for name in _PYG_FUNCTIONS if name in home and not is_stock_code(home[name])]
    replaced += [alias for alias, module in _TORCH_MODULES.items() if home.get(alias, module) is not module]
    if replaced:
        return f"{replaced[0]} was replaced in {home['__name__']}"
    if not (is_stock_code(kind._index_select_safe) or kind._index_select_safe in gathers_over_stock):
        return "its _index_select_safe method was replaced"
    return "" if is_stock_code(aggregations.scatter) else f"scatter was replaced in {aggregations.__name__}"


def _foreign_mode() -> str:
    for mode in torch.overrides._get_current_function_mode_stack():
        if not (isinstance(mode, DeviceContext) or type(mode).__module__.startswith("edgefuse.")):
            return f"{type(mode).__name__} may replace any of torch's functions"
    return ""


def found_for(kind: type) -> str:
    """What was replaced that this kind of layer calls, or "". The layer's methods must be stock's."""
    for alias, name in _torch_functions_of(kind):
        if not is_torch_function(getattr(_TORCH_MODULES[alias], name), name):
            return f"{alias}.{name} was replaced"
    return _replaced_in_pyg(kind) or _foreign_mode()
