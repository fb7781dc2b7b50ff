"""Finds the torch function that was really called. Each of our `__torch_function__` methods starts with this.

Torch looks up the function that it passes to `__torch_function__` by name. So if the program has wrapped `F.relu` or
`Tensor.relu`, we are handed the wrapper, which is already running. Calling it would apply it twice.
"""

import functools
import gc
import os
import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgefuse.core.call_sites import CallSite, call_stack

# The code between torch's call of `__torch_function__` and this module: ours, and that of `torch.compiler.disable`.
_ON_THE_WAY = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(torch.__path__[0], "_dynamo", ""),
)
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
# Where torch looks those names up. A wrapper in any other place, such as `torch.relu`, never reaches us.
_OWNERS = (Tensor, functional, torch.functional, torch.nn.init, torch.autograd)


def original(function: Any) -> Any:
    """Torch's own function if `function` is a wrapper that has taken its place, and otherwise `function` itself."""
    if type(function) in _COMPILED:
        return function
    if _is_unwrapped(function) and list(vars(functional).values()).count(function) < 2:
        return function
    places = [
        (owner, name) for owner in _OWNERS for name, value in list(vars(owner).items()) if value is function
    ]
    # After `F.relu = F.silu`, only the calling line tells silu from a reference to relu that was saved before.
    site = _dispatching_site() if places else None
    for owner, name in places:
        if len(places) == 1 or site is None or site.code.co_name == name:
            found = _UNWRAPPED_AT_IMPORT.get((owner, name)) or _find_replaced(owner, name)
            if found is None and site is not None and site.code.co_name == name:  # `gc.freeze` has hidden it
                return FunctionType(site.code, vars(sys.modules[site.module]))
            return found or function
    return function


def _dispatching_site() -> CallSite | None:
    """The line of torch's Python function that handed its call to us, or None if torch's C++ did."""
    sites = call_stack(skip=_ON_THE_WAY)
    is_from_python = next(sites).code is torch.overrides.handle_torch_function.__code__
    return next(sites) if is_from_python else None


def _is_unwrapped(function: Any) -> bool:
    """Whether it is a Python function that calls `__torch_function__` itself, or an undecorated one of torch's."""
    if type(function) is not FunctionType:
        return False
    is_torchs = function.__globals__.get("__name__", "").startswith("torch.")
    return _dispatches(function) or (is_torchs and not hasattr(function, "__wrapped__"))


def _dispatches(function: FunctionType) -> bool:
    return "handle_torch_function" in function.__code__.co_names


@functools.cache
def _find_replaced(owner: Any, name: str) -> Any:
    """A Python function that was replaced before this module was imported, or else a compiled method of `Tensor`.

    Only the wrapper still refers to such a function, so this searches the heap for it, once.
    """
    qualified_name = f"Tensor.{name}" if owner is Tensor else name
    for each in gc.get_objects():
        has_name = type(each) is FunctionType and each.__code__.co_qualname == qualified_name
        if has_name and _dispatches(each) and (owner is Tensor or each.__globals__ is vars(owner)):
            return each
    return getattr(Tensor.__base__, name, None) if owner is Tensor else None


_UNWRAPPED_AT_IMPORT = {
    (owner, name): value for owner in _OWNERS for name, value in vars(owner).items() if _is_unwrapped(value)
}
