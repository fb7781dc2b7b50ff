"""Routes `x[key]` to a Python function if the key is of one class, or is a tuple that ends in one of that class.

Assigning `Tensor.__getitem__` would make every tensor a sequence for good, after which `torch.tensor([scalar, ...])`
fails. It would also slow every slice. So a few instructions take the place of the class's C function instead.
"""

import ctypes
import functools
import string
from collections.abc import Callable
from typing import Any

from edgefuse.jit import residency
from edgefuse.jit.compiler import function_from_text

_MP_SUBSCRIPT = 5  # the slot's number in Python's stable ABI
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)

# At $routes are the key's class, the Python function, the class's own C function, and PyObject_CallFunctionObjArgs.
_SUBSCRIPT = string.Template("""
define ptr @$name(ptr %self, ptr %key) {
entry:
  %routes = load [4 x ptr], ptr inttoptr (i64 $routes to ptr)
  %key.head = getelementptr i8, ptr %key, i64 $class_offset
  %key.class = load ptr, ptr %key.head
  %is.tuple = icmp eq ptr %key.class, inttoptr (i64 $tuple to ptr)
  br i1 %is.tuple, label %tuple, label %test
tuple:
  %length.at = getelementptr i8, ptr %key, i64 $length_offset
  %length = load i64, ptr %length.at
  %is.empty = icmp eq i64 %length, 0
  br i1 %is.empty, label %stock, label %last
last:
  %items = getelementptr i8, ptr %key, i64 $items_offset
  %end = getelementptr ptr, ptr %items, i64 %length
  %last.at = getelementptr ptr, ptr %end, i64 -1
  %last.item = load ptr, ptr %last.at
  %last.head = getelementptr i8, ptr %last.item, i64 $class_offset
  %last.class = load ptr, ptr %last.head
  br label %test
test:
  %class = phi ptr [%key.class, %entry], [%last.class, %last]
  %wanted = extractvalue [4 x ptr] %routes, 0
  %matches = icmp eq ptr %class, %wanted
  br i1 %matches, label %ours, label %stock
ours:
  %handler = extractvalue [4 x ptr] %routes, 1
  %call = extractvalue [4 x ptr] %routes, 3
  %result = call ptr (ptr, ...) %call(ptr %handler, ptr %self, ptr %key, ptr null)
  ret ptr %result
stock:
  %own = extractvalue [4 x ptr] %routes, 2
  %item = tail call ptr %own(ptr %self, ptr %key)
  ret ptr %item
}
""")

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


@functools.cache  # which also keeps the handler alive
def _router(stock: int, key_class: type, handler: Callable[[Any, Any], Any]) -> int:
    routes = (ctypes.c_void_p * 4)(
        id(key_class),
        id(handler),
        stock,
        ctypes.cast(ctypes.pythonapi.PyObject_CallFunctionObjArgs, ctypes.c_void_p),
    )
    _routes.append(routes)
    name = f"subscript_{len(_routes)}"
    text = _SUBSCRIPT.substitute(
        name=name,
        routes=ctypes.addressof(routes),
        tuple=id(tuple),
        class_offset=object.__basicsize__ - _POINTER_BYTES,
        length_offset=object.__basicsize__,
        items_offset=tuple.__basicsize__,
    )
    address = function_from_text(text, name)
    residency.release()
    return address


_routes: list[object] = []


def route(owner: type, base: type, key_class: type, handler: Callable[[Any, Any], Any]) -> Callable[[], None]:
    """For instances of exactly `owner`, if it has the subscript of its compiled `base`. Returns what undoes it."""
    stock = _get_slot(base, _MP_SUBSCRIPT)
    words = (ctypes.c_void_p * (type.__basicsize__ // _POINTER_BYTES)).from_address(id(owner))
    places = [at for at, word in enumerate(words) if word == stock]
    if _get_slot(owner, _MP_SUBSCRIPT) != stock or len(places) != 1:
        return lambda: None
    ours = words[places[0]] = _router(stock, key_class, handler)

    def undo() -> None:
        if words[places[0]] == ours:  # unless the program has assigned `__getitem__` since
            words[places[0]] = stock

    return undo
