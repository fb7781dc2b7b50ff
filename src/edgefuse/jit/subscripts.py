"""Routes `x[key]` to a Python function if a filter lets the key through, or one of its parts.

Assigning `Tensor.__getitem__` would make every tensor a sequence for good, after which `torch.tensor([scalar, ...])`
fails. It would also slow every slice. So a few instructions take the place of the class's C function instead.
"""

import ctypes
import functools
import string
from collections.abc import Callable
from typing import Any

from edgefuse.jit import residency
from edgefuse.jit.call_filters import CLASS_OFFSET, Filter, c_functions, words_of
from edgefuse.jit.compiler import function_from_text

_MP_SUBSCRIPT = 5  # the slot's number in Python's stable ABI
_ROUTER = string.Template("""
define ptr @$name(ptr %self, ptr %key) {
entry:
  %alone = alloca ptr
  store ptr %key, ptr %alone
  %class.at = getelementptr i8, ptr %key, i64 $class_offset
  %class = load ptr, ptr %class.at
  %is.tuple = icmp eq ptr %class, inttoptr (i64 $tuple to ptr)
  br i1 %is.tuple, label %tuple, label %test
tuple:
  %length.at = getelementptr i8, ptr %key, i64 $length_offset
  %length = load i64, ptr %length.at
  %items = getelementptr i8, ptr %key, i64 $items_offset
  br label %test
test:
  %parts = phi ptr [%alone, %entry], [%items, %tuple]
  %count = phi i64 [1, %entry], [%length, %tuple]
  %is.wanted = call i1 @wanted(ptr %parts, i64 0, i64 %count)
  br i1 %is.wanted, label %ours, label %stock
ours:
  %result = call ptr (ptr, ...) inttoptr (i64 $PyObject_CallFunctionObjArgs to ptr)(
    ptr inttoptr (i64 $handler to ptr), ptr %self, ptr %key, ptr null)
  ret ptr %result
stock:
  %item = call ptr inttoptr (i64 $stock to ptr)(ptr %self, ptr %key)
  ret ptr %item
}
""")

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


@functools.cache  # which also keeps the handler and the filter's objects alive
def _router(stock: int, handler: Callable[[Any, Any], Any], only: Filter) -> int:
    name = f"route_subscript_{_router.cache_info().misses}"
    text = _ROUTER.substitute(
        c_functions("PyObject_CallFunctionObjArgs"),
        name=name,
        handler=id(handler),
        stock=stock,
        tuple=id(tuple),
        class_offset=CLASS_OFFSET,
        length_offset=object.__basicsize__,
        items_offset=tuple.__basicsize__,
    )
    address = function_from_text(only.text() + text, name)
    residency.release()
    return address


def route(owner: type, base: type, handler: Callable[[Any, Any], Any], only: Filter) -> Callable[[], None]:
    """For instances of exactly `owner`, if it has the subscript of its compiled `base`. Returns what undoes it."""
    stock = _get_slot(base, _MP_SUBSCRIPT)
    words = words_of(owner)
    places = [at for at, word in enumerate(words) if word == stock]
    if _get_slot(owner, _MP_SUBSCRIPT) != stock or len(places) != 1:
        return lambda: None
    ours = words[places[0]] = _router(stock, handler, only)

    def undo() -> None:
        if words[places[0]] == ours:  # unless the program has assigned `__getitem__` since
            words[places[0]] = stock

    return undo
