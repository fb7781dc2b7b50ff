"""A test of a call's arguments in machine code, so that a hook runs no Python for the calls that it would turn down.

`builtin_calls.py` and `subscripts.py` put it in front of their handlers.
"""

import ctypes
import string
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
CLASS_OFFSET = object.__basicsize__ - _POINTER_BYTES

_MAX_FIELDS = 24  # of a C++ object, that are searched
_WANTED = string.Template("""
define internal i1 @wanted(ptr %items, i64 %first, i64 %count) {
entry:
  %found = alloca ptr
  br label %search
search:
  %position = phi i64 [%first, %entry], [%next, %other], [%next, %field]
  %has.more = icmp slt i64 %position, %count
  br i1 %has.more, label %class, label %no
class:
  %next = add i64 %position, 1
  %item.at = getelementptr ptr, ptr %items, i64 %position
  %item = load ptr, ptr %item.at
  %class.at = getelementptr i8, ptr %item, i64 $class_offset
  %item.class = load ptr, ptr %class.at
  %is.holder = icmp eq ptr %item.class, inttoptr (i64 $holder to ptr)
  br i1 %is.holder, label %holder, label %other
other:
  %is.listed = icmp eq ptr %item.class, inttoptr (i64 $always to ptr)
  br i1 %is.listed, label %context, label %search
holder:
  br i1 $has_field, label %field, label %context
field:
  %object.at = getelementptr i8, ptr %item, i64 $object_offset
  %object = load ptr, ptr %object.at
  %value.at = getelementptr i8, ptr %object, i64 $field_offset
  %value = load i64, ptr %value.at
  %from.start = sub i64 %value, $usual_start
  %is.usual = icmp ult i64 %from.start, $usual_count
  br i1 %is.usual, label %search, label %context
context:
  call i32 inttoptr (i64 $PyContextVar_Get to ptr)(ptr inttoptr (i64 $variable to ptr), ptr null, ptr %found)
  %setting = load ptr, ptr %found
  call void inttoptr (i64 $Py_DecRef to ptr)(ptr %setting)
  %is.on = icmp ne ptr %setting, inttoptr (i64 $off to ptr)
  ret i1 %is.on
no:
  ret i1 false
}
""")


class Field(NamedTuple):
    """A word in the C++ object that a Python object points to. Both offsets are in bytes."""

    object_offset: int
    field_offset: int


class Filter(NamedTuple):
    """Lets a call through if an argument is exactly a `holder`, and its `field`, if one is given, is not `usual`."""

    holder: type
    field: Field | None
    usual: range
    variable: ContextVar[Any]
    off: Hashable  # while the variable holds this very object, no call gets through
    always: type | None = None  # an argument of exactly this class lets it through too

    def text(self) -> str:
        """LLVM IR for `i1 @wanted(items, first, count)`. The caller keeps the filter alive."""
        return _WANTED.substitute(
            c_functions("PyContextVar_Get", "Py_DecRef") | (self.field or Field(0, 0))._asdict(),
            class_offset=CLASS_OFFSET,
            holder=id(self.holder),
            always=id(self.always),
            has_field=int(self.field is not None),
            usual_start=self.usual.start,
            usual_count=len(self.usual),
            variable=id(self.variable),
            off=id(self.off),
        )


def c_functions(*names: str) -> dict[str, Any]:
    """The addresses of these functions of Python's C API."""
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names}


def words_of(instance: object) -> Any:
    """Its memory, which may be written to."""
    return (ctypes.c_void_p * (type(instance).__basicsize__ // _POINTER_BYTES)).from_address(id(instance))


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def find_field(example: object, address: int, value: int) -> Field | None:
    """For an example that points to the C++ object at `address`: the first word there that holds `value`."""
    pointers = list(words_of(example))
    offsets = range(0, _MAX_FIELDS * _POINTER_BYTES, _POINTER_BYTES)
    offset = next((each for each in offsets if word_at(address + each) == value), None)
    if offset is None or address not in pointers:
        return None
    return Field(pointers.index(address) * _POINTER_BYTES, offset)
