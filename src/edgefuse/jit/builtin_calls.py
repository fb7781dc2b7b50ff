"""Routes the calls of a function that is written in C to a Python function, while it stays the same object.

Replacing `torch.gather` would break a tensor subclass or a compiler's pass that knows the op by that object. A C
function that takes a tuple and a dict leaves its `vectorcall` pointer empty, and Python tries that pointer first.
"""

import ctypes
import functools
import string
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from edgefuse.jit import residency
from edgefuse.jit.compiler import function_from_text

_NAME = "call_handler"
_CALL = string.Template("""
define ptr @$name(ptr %function, ptr %arguments, i64 %count, ptr %keywords) {
  %handler = call ptr inttoptr (i64 $PyDict_GetItem to ptr)(ptr inttoptr (i64 $handlers to ptr), ptr %function)
  %result = call ptr inttoptr (i64 $PyObject_Vectorcall to ptr)(ptr %handler, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %result
}
""")

_handlers: dict[BuiltinFunctionType, Callable[..., Any]] = {}  # never emptied, as a call may be under way
_vectorcall_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyVectorcall_Function", ctypes.pythonapi)
)


@functools.cache
def _router() -> int:
    names = ("PyDict_GetItem", "PyObject_Vectorcall")
    c_api = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names}
    address = function_from_text(_CALL.substitute(c_api, name=_NAME, handlers=id(_handlers)), _NAME)
    residency.release()
    return address


def _words(function: object) -> Any:
    count = BuiltinFunctionType.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
    return (ctypes.c_void_p * count).from_address(id(function))


def route(function: object, handler: Callable[..., Any]) -> Callable[[], None]:
    """`function.__call__` still runs the C code. Returns what undoes it. Any other kind of function is left alone."""
    if type(function) is not BuiltinFunctionType or _vectorcall_of(function) is not None:
        return lambda: None
    at = list(_words(len)).index(_vectorcall_of(len))  # a function whose pointer is set shows where that lies
    _handlers[function] = handler
    _words(function)[at] = _router()
    return lambda: _words(function).__setitem__(at, None)
