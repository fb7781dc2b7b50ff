"""The function that was really called, for our implementations of `__torch_function__`.

Torch looks that function up again by its name. If the program has wrapped `F.relu` or `Tensor.relu`, we are
handed the wrapper, which is already running. Calling it would apply it twice.
"""

import sys
from types import BuiltinFunctionType, FrameType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor

_COMPILED = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
_HANDLER = torch.overrides.handle_torch_function.__code__


def original(function: Any) -> Any:
    """To be called within `__torch_function__`, with the function that it was given."""
    if type(function) in _COMPILED:
        return function
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    handler = frame and frame.f_back
    if handler is None or handler.f_code is not _HANDLER or handler.f_back is None:
        return _method_behind(function)  # torch's C++ made the call
    code, home = handler.f_back.f_code, handler.f_back.f_globals
    if getattr(function, "__code__", None) is code or code.co_freevars:
        return function
    is_in_its_place = any(function is names.get(code.co_name) for names in (home, vars(Tensor)))
    return FunctionType(code, home, argdefs=_defaults(handler.f_back)) if is_in_its_place else function


def _defaults(frame: FrameType) -> tuple[Any, ...]:
    """Torch may hand on fewer arguments than the running call has, and the original's own defaults are gone."""
    code = frame.f_code
    return tuple(frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])


def _method_behind(function: Any) -> Any:
    is_torchs = getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")
    name = (
        None if is_torchs else next((name for name, each in vars(Tensor).items() if each is function), None)
    )
    return function if name is None else getattr(Tensor.__base__, name, function)
