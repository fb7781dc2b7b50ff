"""Routes `x[key]` to a Python function if the key is of one class, or is a tuple that has one of that class.

In a tuple, only slices and an ellipsis may follow it.

A context variable can turn that off, at no cost in Python.

Assigning `Tensor.__getitem__` would make every tensor a sequence for good, after which `torch.tensor([scalar, ...])`
fails. It would also slow every slice. So a few instructions take the place of the class's C function instead.
"""

import ctypes
import functools
import string
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

from edgefuse.jit import residency
from edgefuse.jit.compiler import function_from_text

_MP_SUBSCRIPT = 5  # the slot's number in Python's stable ABI
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)

# At $routes are the key's class, the Python function, the class's own C function, and those of `_C_API`.
_C_API = ("PyObject_CallFunctionObjArgs", "PyContextVar_Get", "Py_DecRef")
_SUBSCRIPT = string.Template("""
define ptr @$name(ptr %self, ptr %key) {
entry:
  %found = alloca ptr
  %routes = load [6 x ptr], ptr inttoptr (i64 $routes to ptr)
  %key.head = getelementptr i8, ptr %key, i64 $class_offset
  %key.class = load ptr, ptr %key.head
  %is.tuple = icmp eq ptr %key.class, inttoptr (i64 $tuple to ptr)
  br i1 %is.tuple, label %tuple, label %test
tuple:
  %length.at = getelementptr i8, ptr %key, i64 $length_offset
  %length = load i64, ptr %length.at
  %items = getelementptr i8, ptr %key, i64 $items_offset
  br label %search
search:
  %left = phi i64 [%length, %tuple], [%position, %last]
  %is.empty = icmp eq i64 %left, 0
  br i1 %is.empty, label %stock, label %last
last:
  %position = sub i64 %left, 1
  %last.at = getelementptr ptr, ptr %items, i64 %position
  %last.item = load ptr, ptr %last.at
  %last.head = getelementptr i8, ptr %last.item, i64 $class_offset
  %last.class = load ptr, ptr %last.head
  %is.slice = icmp eq ptr %last.class, inttoptr (i64 $slice to ptr)
  %is.ellipsis = icmp eq ptr %last.item, inttoptr (i64 $ellipsis to ptr)
  %is.skipped = or i1 %is.slice, %is.ellipsis
  br i1 %is.skipped, label %search, label %test
test:
  %class = phi ptr [%key.class, %entry], [%last.class, %last]
  %wanted = extractvalue [6 x ptr] %routes, 0
  %matches = icmp eq ptr %class, %wanted
  br i1 %matches, label %context, label %stock
context:
  %get = extractvalue [6 x ptr] %routes, 4
  %release = extractvalue [6 x ptr] %routes, 5
  call i32 %get(ptr inttoptr (i64 $variable to ptr), ptr null, ptr %found)
  %value = load ptr, ptr %found
  call void %release(ptr %value)
  %is.off = icmp eq ptr %value, inttoptr (i64 $off to ptr)
  br i1 %is.off, label %stock, label %ours
ours:
  %handler = extractvalue [6 x ptr] %routes, 1
  %call = extractvalue [6 x ptr] %routes, 3
  %result = call ptr (ptr, ...) %call(ptr %handler, ptr %self, ptr %key, ptr null)
  ret ptr %result
stock:
  %own = extractvalue [6 x ptr] %routes, 2
  %item = tail call ptr %own(ptr %self, ptr %key)
  ret ptr %item
}
""")

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


class Route(NamedTuple):
    key_class: type
    handler: Callable[[Any, Any], Any]
    variable: ContextVar[Any]
    off: Hashable  # while the variable holds this very object, the handler is not called


@functools.cache  # which also keeps the route's objects alive
def _router(stock: int, to: Route) -> int:
    functions = (ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _C_API)
    routes = (ctypes.c_void_p * 6)(id(to.key_class), id(to.handler), stock, *functions)
    _routes.append(routes)
    name = f"subscript_{len(_routes)}"
    text = _SUBSCRIPT.substitute(
        name=name,
        routes=ctypes.addressof(routes),
        variable=id(to.variable),
        off=id(to.off),
        tuple=id(tuple),
        slice=id(slice),
        ellipsis=id(Ellipsis),
        class_offset=object.__basicsize__ - _POINTER_BYTES,
        length_offset=object.__basicsize__,
        items_offset=tuple.__basicsize__,
    )
    address = function_from_text(text, name)
    residency.release()
    return address


_routes: list[object] = []


def route(owner: type, base: type, to: Route) -> Callable[[], None]:
    """For instances of exactly `owner`, if it has the subscript of its compiled `base`. Returns what undoes it."""
    stock = _get_slot(base, _MP_SUBSCRIPT)
    words = (ctypes.c_void_p * (type.__basicsize__ // _POINTER_BYTES)).from_address(id(owner))
    places = [at for at, word in enumerate(words) if word == stock]
    if _get_slot(owner, _MP_SUBSCRIPT) != stock or len(places) != 1:
        return lambda: None
    ours = words[places[0]] = _router(stock, to)

    def undo() -> None:
        if words[places[0]] == ours:  # unless the program has assigned `__getitem__` since
            words[places[0]] = stock

    return undo
