"""Intel's matrix unit (AMX) for kernels, and the vectors of bfloat16 bits that feed it.

It has eight registers, each of 16 rows of 64 bytes. One instruction multiplies 16 x 32 bfloat16 values by 32 x 16,
and adds the result to 16 x 16 sums in float32. It treats subnormal numbers as zero.
"""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from edgefuse.jit.builder import Builder
from edgefuse.jit.target import host
from edgefuse.jit.values import I16, I32, Array, Value, intrinsic

ROWS = 16  # of a register
_REGISTERS = 8
_I8 = ir.IntType(8)
_HALVES = ir.VectorType(I16, 32)
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18


@functools.cache
def is_usable() -> bool:
    """Whether this process may use the unit. Linux grants that on request, and oneDNN asks in the same way."""
    if sys.platform != "linux" or not {"amx-bf16", "amx-tile", "avx512bf16", "avx512bw"} <= host().features:
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return ctypes.CDLL(None).syscall(*request) == 0


class Registers:
    """The unit's registers, by number. In memory, a register's rows are `stride` elements apart."""

    def __init__(self, code: ir.IRBuilder) -> None:
        self._code = code

    def _emit(self, name: str, *arguments: ir.Value) -> None:
        intrinsic(self._code, f"llvm.x86.{name}", ir.VoidType(), *arguments)

    def clear(self, register: int) -> None:
        self._emit("tilezero", _I8(register))

    def load(self, register: int, array: Array, stride: Value) -> None:
        self._emit("tileloadd64", _I8(register), array.address, (stride * array.item_bytes).raw)

    def store(self, register: int, array: Array, stride: Value) -> None:
        self._emit("tilestored64", _I8(register), array.address, (stride * array.item_bytes).raw)

    def add_product(self, sums: int, left: int, right: int) -> None:
        """A row of `right` holds two rows of its matrix, interleaved."""
        self._emit("tdpbf16ps", _I8(sums), _I8(left), _I8(right))


@contextmanager
def registers(k: Builder) -> Iterator[Registers]:
    """Gives every register its full size, and releases them afterwards."""
    layout = bytearray(64)
    layout[0] = 1  # the palette
    layout[16 : 16 + 2 * _REGISTERS : 2] = [64] * _REGISTERS
    layout[48 : 48 + _REGISTERS] = [ROWS] * _REGISTERS
    place = k.local("int64", 8)
    for at, word in enumerate(memoryview(layout).cast("q")):
        place[at] = k.constant(word)
    intrinsic(place.code, "llvm.x86.ldtilecfg", ir.VoidType(), place.address)
    yield Registers(place.code)
    intrinsic(place.code, "llvm.x86.tilerelease", ir.VoidType())


def _first_lanes(count: Value) -> ir.Value:
    bounded = (count > 0).select(count.at_most(32), 0)
    return ((count.like(1) << bounded) - 1).unpacked(32).raw


def load_halves(array: Array, count: Value) -> Value:
    """The bits of up to 32 bfloat16 values, then zeros. Memory past `count`, which may be negative, is not touched."""
    arguments = (array.address, I32(2), _first_lanes(count), _HALVES(None))
    return Value(array.code, intrinsic(array.code, "llvm.masked.load.v32i16.p0", _HALVES, *arguments))


def store_halves(array: Array, halves: Value, count: Value) -> None:
    arguments = (halves.raw, array.address, I32(2), _first_lanes(count))
    intrinsic(array.code, "llvm.masked.store.v32i16.p0", ir.VoidType(), *arguments)


def to_halves(low: Value, high: Value) -> Value:
    """Two vectors of 16 floats, rounded to the nearest bfloat16."""
    name = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    return Value(low.code, intrinsic(low.code, name, _HALVES, high.raw, low.raw))
