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
from typing import Any, NamedTuple

from edgefuse.jit import residency
from edgefuse.jit.compiler import function_from_text

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_ROUTER = string.Template("""
define ptr @$name(ptr %function, ptr %arguments, i64 %count, ptr %keywords) {
entry:
  br i1 $takes_all, label %ours, label %any
any:
  %without.flag = shl i64 %count, 1
  %is.empty = icmp eq i64 %without.flag, 0
  br i1 %is.empty, label %stock, label %class
class:
  %first = load ptr, ptr %arguments
  %class.at = getelementptr i8, ptr %first, i64 $class_offset
  %first.class = load ptr, ptr %class.at
  %is.holder = icmp eq ptr %first.class, inttoptr (i64 $holder to ptr)
  br i1 %is.holder, label %held, label %stock
held:
  %object.at = getelementptr i8, ptr %first, i64 $object_offset
  %object = load ptr, ptr %object.at
  %vtable = load ptr, ptr %object
  %is.usual = icmp eq ptr %vtable, inttoptr (i64 $usual_vtable to ptr)
  br i1 %is.usual, label %stock, label %ours
stock:
  %kind.at = getelementptr i8, ptr %function, i64 $class_offset
  %kind = load ptr, ptr %kind.at
  %is.method = icmp eq ptr %kind, inttoptr (i64 $method_class to ptr)
  br i1 %is.method, label %method, label %call
method:
  %own = call ptr inttoptr (i64 $call_method to ptr)(ptr %function, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %own
ours:
  br label %call
call:
  %table = phi ptr [inttoptr (i64 $handlers to ptr), %ours], [inttoptr (i64 $originals to ptr), %stock]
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


class Unusual(NamedTuple):
    """Picks the calls whose first argument is exactly a `holder`, and points to a C++ object of an unusual class."""

    holder: type
    object_offset: int
    usual_vtable: int

    @classmethod
    def unlike(cls, example: object, address: int) -> "Unusual | None":
        """For an example that points to a usual object at `address`. It is None if no field of it does."""
        words = list(_words(example))
        if address not in words:
            return None
        vtable = ctypes.c_size_t.from_address(address).value
        return cls(type(example), words.index(address) * _POINTER_BYTES, vtable)


@functools.cache
def _router(only: Unusual | None) -> int:
    names = ("PyDict_GetItem", "PyObject_Vectorcall")
    c_api = {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names}
    name = f"route_call_{_router.cache_info().currsize}"
    holder, object_offset, usual_vtable = only or Unusual(object, 0, 0)
    text = _ROUTER.substitute(
        c_api,
        name=name,
        takes_all=int(only is None),
        holder=id(holder),
        object_offset=object_offset,
        usual_vtable=usual_vtable,
        class_offset=object.__basicsize__ - _POINTER_BYTES,
        method_class=id(MethodDescriptorType),
        call_method=_vectorcall_of(_METHOD_WITH_KEYWORDS),
        handlers=id(_handlers),
        originals=id(_originals),
    )
    address = function_from_text(text, name)
    residency.release()
    return address


def _words(instance: object) -> Any:
    return (ctypes.c_void_p * (type(instance).__basicsize__ // _POINTER_BYTES)).from_address(id(instance))


def unrouted(function: Any) -> Callable[..., Any]:
    """What runs its C code, whether it is routed or not."""
    if type(function) is MethodDescriptorType:
        return lambda self, /, *args, **kwargs: function.__get__(self)(*args, **kwargs)
    call: Callable[..., Any] = function.__call__
    return call


def route(function: object, handler: Callable[..., Any], only: Unusual | None = None) -> Callable[[], None]:
    """Returns what undoes it. A function that does not take a tuple and a dict is left alone.

    With `only`, the other calls go on to the C code, and run no Python.
    """
    is_method = type(function) is MethodDescriptorType
    own = _vectorcall_of(_METHOD_WITH_KEYWORDS) if is_method else None
    if not (is_method or type(function) is BuiltinFunctionType) or _vectorcall_of(function) != own:
        return lambda: None
    example = _METHOD_WITH_KEYWORDS if is_method else len  # one whose pointer is set shows where that lies
    at = list(_words(example)).index(_vectorcall_of(example))
    _handlers[function] = handler
    _originals[function] = unrouted(function)
    _words(function)[at] = _router(only)
    return lambda: _words(function).__setitem__(at, own)
