"""Routes the calls of a function or method that is written in C to a Python function, while it stays the same object.

Replacing `torch.gather` would break a tensor subclass or a compiler's pass that knows the op by that object. Python
calls such an object through its `vectorcall` pointer, which is what changes here. A C function that takes a tuple and a
dict leaves that pointer empty, and all such methods have the same one.
"""

import ctypes
import functools
import string
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

from edgefuse.jit import residency
from edgefuse.jit.call_filters import CLASS_OFFSET, Filter, c_functions, words_of
from edgefuse.jit.compiler import function_from_text

# The highest bit of the count is a flag. The keywords' values follow the positional arguments.
_ROUTER = string.Template("""
define ptr @$name(ptr %function, ptr %arguments, i64 %count, ptr %keywords) {
entry:
  %positional = and i64 %count, 9223372036854775807
  %has.keywords = icmp ne ptr %keywords, null
  br i1 %has.keywords, label %named, label %test
named:
  %names.at = getelementptr i8, ptr %keywords, i64 $length_offset
  %names = load i64, ptr %names.at
  %with.names = add i64 %positional, %names
  br label %test
test:
  %given = phi i64 [%positional, %entry], [%with.names, %named]
  %is.wanted = call i1 @wanted(ptr %arguments, i64 $first, i64 %given)
  br i1 %is.wanted, label %call, label %stock
stock:
  %class.at = getelementptr i8, ptr %function, i64 $class_offset
  %class = load ptr, ptr %class.at
  %is.method = icmp eq ptr %class, inttoptr (i64 $method_class to ptr)
  br i1 %is.method, label %method, label %call
method:
  %own = call ptr inttoptr (i64 $call_method to ptr)(ptr %function, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %own
call:
  %table = phi ptr [inttoptr (i64 $handlers to ptr), %test], [inttoptr (i64 $originals to ptr), %stock]
  %callee = call ptr inttoptr (i64 $PyDict_GetItem to ptr)(ptr %table, ptr %function)
  %result = call ptr inttoptr (i64 $PyObject_Vectorcall to ptr)(ptr %callee, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %result
}
""")

# They are never emptied, as a call may be under way.
_handlers: dict[object, Callable[..., Any]] = {}
_originals: dict[object, Callable[..., Any]] = {}

_vectorcall_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyVectorcall_Function", ctypes.pythonapi)
)
_METHOD_WITH_KEYWORDS = str.format


@functools.cache  # which also keeps the filter's objects alive
def _router(only: Filter, first: int) -> int:
    name = f"route_call_{_router.cache_info().misses}"
    text = _ROUTER.substitute(
        c_functions("PyDict_GetItem", "PyObject_Vectorcall"),
        name=name,
        first=first,
        class_offset=CLASS_OFFSET,
        length_offset=object.__basicsize__,
        method_class=id(MethodDescriptorType),
        call_method=_vectorcall_of(_METHOD_WITH_KEYWORDS),
        handlers=id(_handlers),
        originals=id(_originals),
    )
    address = function_from_text(only.text() + text, name)
    residency.release()
    return address


def unrouted(function: Any) -> Callable[..., Any]:
    """What runs its C code, whether it is routed or not."""
    if type(function) is MethodDescriptorType:
        return lambda self, /, *args, **kwargs: function.__get__(self)(*args, **kwargs)
    call: Callable[..., Any] = function.__call__
    return call


def route(function: object, handler: Callable[..., Any], only: Filter, first: int = 0) -> Callable[[], None]:
    """The filter reads the arguments from `first` on. Returns what undoes it. Any other callable is left alone."""
    is_method = type(function) is MethodDescriptorType
    own = _vectorcall_of(_METHOD_WITH_KEYWORDS) if is_method else None
    if not (is_method or type(function) is BuiltinFunctionType) or _vectorcall_of(function) != own:
        return lambda: None
    example = _METHOD_WITH_KEYWORDS if is_method else len  # one whose pointer is set shows where that lies
    at = list(words_of(example)).index(_vectorcall_of(example))
    _handlers[function] = handler
    _originals[function] = unrouted(function)
    words_of(function)[at] = _router(only, first)
    return lambda: words_of(function).__setitem__(at, own)
