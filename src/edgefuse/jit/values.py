"""LLVM's scalars, vectors and arrays with Python's operators. Integers load as 64 bits, but a "word" stays at 32."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from llvmlite import ir

I1, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 16, 32, 64))
POINTER = ir.PointerType()

# bfloat16 is stored as bits and converted by hand: few CPUs have instructions that round it as torch does.
STORAGE = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": I16,
    "uint16": I16,
    "int32": I32,
    "word": I32,
    "int64": I64,
}
_ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2} | {
    name: kind.width // 8 for name, kind in STORAGE.items() if isinstance(kind, ir.IntType)
}


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _shaped(element: ir.Type, like: ir.Type) -> ir.Type:
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def _filled(kind: ir.Type, number: float) -> ir.Constant:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def _suffix(kind: ir.Type) -> str:
    prefix = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return prefix + _element(kind).intrinsic_name


def intrinsic(code: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function = code.module.globals.get(name) or ir.Function(
        code.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return code.call(function, arguments)


def _once(code: ir.IRBuilder, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
    """Emits a pure instruction only once in a basic block, since every LLVM pass would pay for its copies."""
    made = vars(code.block).setdefault("made", {})
    if key not in made:
        made[key] = make()
    return made[key]


def _operator(on_integers: str, on_floats: str) -> Any:
    neutral = {"add": 0, "sub": 0, "mul": 1}.get(on_integers)

    def apply(self: Value, other: Value | float) -> Value:
        if self.is_float or self.lanes:
            make = getattr(self.code, on_floats if self.is_float else on_integers)
            return self._new(make(*self._align(other)))
        if isinstance(other, int) and other == neutral:
            return self
        key = (on_integers, self.raw, other.raw if isinstance(other, Value) else other)
        return self._new(_once(self.code, key, lambda: getattr(self.code, on_integers)(*self._align(other))))

    return apply


def _comparison(relation: str) -> Any:
    def apply(self: Value, other: Value | float) -> Value:
        compare = self.code.fcmp_ordered if self.is_float else self.code.icmp_signed
        return self._new(compare(relation, *self._align(other)))

    return apply


class Value:
    """A scalar or a vector. A scalar or a Python number is broadcast where it meets a vector."""

    def __init__(self, code: ir.IRBuilder, raw: ir.Value) -> None:
        self.code = code
        self.raw = raw

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = __floordiv__ = _operator("sdiv", "fdiv")
    __and__ = _operator("and_", "and_")
    __rshift__ = _operator("ashr", "ashr")
    __lshift__ = _operator("shl", "shl")
    unsigned_shift = _operator("lshr", "lshr")
    __or__ = _operator("or_", "or_")
    __xor__ = _operator("xor", "xor")
    __lt__, __le__, __gt__, equals = map(_comparison, ("<", "<=", ">", "=="))

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return self.raw.type.count if isinstance(self.raw.type, ir.VectorType) else 0

    @property
    def is_float(self) -> bool:
        return not isinstance(_element(self.raw.type), ir.IntType)

    @property
    def dtype(self) -> str:
        """The dtype of this float."""
        return "float64" if isinstance(_element(self.raw.type), ir.DoubleType) else "float32"

    def _new(self, raw: ir.Value) -> Value:
        return Value(self.code, raw)

    def _align(self, *others: Value | float) -> list[ir.Value]:
        values = [self, *(other if isinstance(other, Value) else self.like(other) for other in others)]
        lanes = max(value.lanes for value in values)
        return [value.broadcast(lanes).raw for value in values]

    def pick(self, lanes: list[int], more: Value | None = None) -> Value:
        """A vector of the given lanes. Those of `more` are numbered on from this vector's."""
        indices = ir.VectorType(I32, len(lanes))(lanes)
        return self._new(self.code.shuffle_vector(self.raw, (more or self).raw, indices))

    def lane(self, index: int) -> Value:
        return self._new(self.code.extract_element(self.raw, I32(index)))

    def like(self, number: float) -> Value:
        return self._new(_filled(self.raw.type, number))

    def broadcast(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        if isinstance(self.raw, ir.Constant):
            return self._new(ir.VectorType(self.raw.type, lanes)([self.raw] * lanes))

        def spread() -> ir.Value:
            single = self.code.insert_element(ir.VectorType(self.raw.type, 1)(ir.Undefined), self.raw, I32(0))
            return self.code.shuffle_vector(single, single, ir.VectorType(I32, lanes)(None))

        return self._new(_once(self.code, (self.raw, lanes), spread))

    def __neg__(self) -> Value:
        return self._new(self.code.fneg(self.raw) if self.is_float else self.code.neg(self.raw))

    def unary(self, name: str) -> Value:
        """An LLVM intrinsic. One such as "sin" calls the C library, for one lane at a time."""
        kind = self.raw.type
        return self._new(intrinsic(self.code, f"llvm.{name}.{_suffix(kind)}", kind, self.raw))

    def __abs__(self) -> Value:
        return self.unary("fabs")

    def sqrt(self) -> Value:
        return self.unary("sqrt")

    def nearest_whole(self) -> Value:
        return self.unary("rint")

    @property
    def can_scale(self) -> bool:
        return self.code.module.has_scalef and self.lanes * _ITEM_BYTES[self.dtype] == 64

    def scaled(self, power: Value) -> Value:
        """self * 2 ** power, rounded once."""
        name = f"llvm.x86.avx512.mask.scalef.{'pd' if self.dtype == 'float64' else 'ps'}.512"
        all_lanes = ir.IntType(self.lanes)(-1)
        current_rounding = I32(4)
        arguments = (self.raw, power.raw, self.raw, all_lanes, current_rounding)
        return self._new(intrinsic(self.code, name, self.raw.type, *arguments))

    def bits(self) -> Value:
        integer = I64 if self.dtype == "float64" else I32
        return self._new(self.code.bitcast(self.raw, _shaped(integer, self.raw.type)))

    def as_float(self) -> Value:
        """The float with these bits."""
        element = STORAGE[f"float{_element(self.raw.type).width}"]
        return self._new(self.code.bitcast(self.raw, _shaped(element, self.raw.type)))

    def converted(self, like: Value) -> Value:
        """The float with this integer's value."""
        return self._new(self.code.sitofp(self.raw, like.raw.type))

    def truncated(self) -> Value:
        """This float's integer part, which must fit 64 bits."""
        return self._new(self.code.fptosi(self.raw, _shaped(I64, self.raw.type)))

    def reinterpreted(self, dtype: str) -> Value:
        """This integer vector's bits, as lanes of another size."""
        bits = self.lanes * _element(self.raw.type).width
        kind = ir.VectorType(STORAGE[dtype], bits // STORAGE[dtype].width)
        return self._new(self.code.bitcast(self.raw, kind))

    def unsigned(self) -> Value:
        """A narrower integer in 64 bits."""
        return self._new(self.code.zext(self.raw, I64))

    def packed(self) -> Value:
        """A vector of conditions as an integer, with lane 0 in its lowest bit."""
        return self._new(self.code.bitcast(self.raw, ir.IntType(self.lanes))).unsigned()

    def unpacked(self, lanes: int) -> Value:
        """The lowest bits of this integer as conditions."""
        bits = self.code.trunc(self.raw, ir.IntType(lanes))
        return self._new(self.code.bitcast(bits, ir.VectorType(I1, lanes)))

    def lowest_bit(self) -> Value:
        """The position of the lowest bit that is set. There must be one."""
        return self._new(intrinsic(self.code, "llvm.cttz.i64", I64, self.raw, I1(1)))

    def set_bits(self) -> Value:
        return self._new(intrinsic(self.code, "llvm.ctpop.i64", I64, self.raw))

    def as_array(self, dtype: str) -> Array:
        """The array that starts at this address."""
        return Array(self.code, self.code.inttoptr(self.raw, POINTER), dtype)

    def differs(self, other: Value | float) -> Value:
        """A NaN differs from everything."""
        compare = self.code.fcmp_unordered if self.is_float else self.code.icmp_signed
        return self._new(compare("!=", *self._align(other)))

    def remainder(self, divisor: Value) -> Value:
        """`self % divisor` for integers from 0 to 2^32 - 1, which divide faster than those of 64 bits."""
        narrow = (self.code.trunc(value.raw, I32) for value in (self, divisor))
        return self._new(self.code.urem(*narrow)).unsigned()

    def at_most(self, limit: Value | int) -> Value:
        return (self < limit).select(self, limit)

    def at_least(self, limit: Value | int) -> Value:
        return (self > limit).select(self, limit)

    def is_nan(self) -> Value:
        return self._new(self.code.fcmp_unordered("uno", self.raw, self.raw))

    def select(self, chosen: Value, otherwise: Value | float) -> Value:
        """`chosen` where this condition holds."""
        return self._new(self.code.select(self.raw, *chosen.broadcast(self.lanes)._align(otherwise)))

    def plus_product(self, left: Value, right: Value) -> Value:
        """self + left * right, rounded once."""
        total, *factors = self._align(left, right)
        return self._new(intrinsic(self.code, f"llvm.fma.{_suffix(total.type)}", total.type, *factors, total))

    def first_lanes(self, count: int, rest: Value) -> Value:
        """This vector up to lane `count`, and `rest` from there on."""
        return self if count == self.lanes else self._new(_mask(self.lanes, count)).select(self, rest)

    def to(self, dtype: str) -> Value:
        """This float as float32 or float64."""
        wanted = _shaped(STORAGE[dtype], self.raw.type)
        if wanted == self.raw.type:
            return self
        return self._new((self.code.fpext if dtype == "float64" else self.code.fptrunc)(self.raw, wanted))

    def rounded(self, dtype: str) -> Value:
        """What comes back after storing this value as `dtype`."""
        return decode(self.code, self.encode(dtype), dtype)

    def encode(self, dtype: str) -> ir.Value:
        """The bits that an array of `dtype` stores for this value."""
        code = self.code
        stored = _shaped(STORAGE[dtype], self.raw.type)
        if not self.is_float:
            return self.raw if dtype == "int64" else code.trunc(self.raw, stored)
        if dtype in ("float32", "float64"):
            return self.to(dtype).raw
        single = self.to("float32")
        if dtype == "float16":
            return code.fptrunc(single.raw, stored)
        bits = single.bits()
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return code.trunc(single.is_nan().select(bits.like(0x7FC0), nearest_even).raw, stored)


def decode(code: ir.IRBuilder, raw: ir.Value, dtype: str) -> Value:
    """The value of stored bits: half precision becomes float32, and integers 64 bits."""
    if dtype == "bfloat16":
        wide = _shaped(I32, raw.type)
        shifted = code.shl(code.zext(raw, wide), _filled(wide, 16))
        raw = code.bitcast(shifted, _shaped(STORAGE["float32"], wide))
    elif dtype == "float16":
        raw = code.fpext(raw, _shaped(STORAGE["float32"], raw.type))
    elif dtype in ("uint16", "int32"):
        raw = (code.zext if dtype == "uint16" else code.sext)(raw, I64)
    return Value(code, raw)


def _mask(lanes: int, count: int) -> ir.Constant:
    return ir.VectorType(I1, lanes)([int(lane < count) for lane in range(lanes)])


class Array:
    """A typed address. Nothing checks an index, so pass only indices that were validated."""

    def __init__(self, code: ir.IRBuilder, address: ir.Value, dtype: str) -> None:
        self.code = code
        self.address = address
        self.dtype = dtype
        self.item_bytes = _ITEM_BYTES[dtype]

    def __add__(self, offset: Value | int) -> Array:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset.raw if isinstance(offset, Value) else offset

        def emit() -> ir.Value:
            indices = [index if isinstance(offset, Value) else I64(index)]
            return self.code.gep(self.address, indices, source_etype=STORAGE[self.dtype])

        return Array(self.code, _once(self.code, (self.address, self.dtype, index), emit), self.dtype)

    def viewed(self, dtype: str) -> Array:
        return Array(self.code, self.address, dtype)

    def __getitem__(self, index: Value | int) -> Value:
        return decode(self.code, self.code.load((self + index).address, typ=STORAGE[self.dtype]), self.dtype)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.code.store(value.encode(self.dtype), (self + index).address)

    def load(self, lanes: int, count: int) -> Value:
        """A vector of the first `count` elements, then zeros. Memory past them is not touched."""
        if not lanes:
            return self[0]
        kind = ir.VectorType(STORAGE[self.dtype], lanes)
        align = self.item_bytes
        if count == lanes:
            raw = self.code.load(self.address, typ=kind, align=align)
        else:
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            raw = intrinsic(self.code, name, kind, self.address, I32(align), _mask(lanes, count), kind(None))
        return decode(self.code, raw, self.dtype)

    def store(self, value: Value, count: int) -> None:
        """Write a scalar, or the first `count` lanes of a vector."""
        if (
            count == 1 and value.lanes > 1
        ):  # LLVM turns a narrowing store of one lane into one that is too wide
            value = value.lane(0)
        raw = value.encode(self.dtype)
        if value.lanes in (0, count):
            self.code.store(raw, self.address, align=self.item_bytes)
        else:
            arguments = (raw, self.address, I32(self.item_bytes), _mask(value.lanes, count))
            intrinsic(self.code, f"llvm.masked.store.{_suffix(raw.type)}.p0", ir.VoidType(), *arguments)

    def stream(self, value: Value) -> None:
        """Write a whole vector past the caches, to an address that is a multiple of its size."""
        store = self.code.store(value.encode(self.dtype), self.address, align=value.lanes * self.item_bytes)
        store.set_metadata("nontemporal", self.code.module.add_metadata([I32(1)]))

    def fetch_add(self, number: int) -> Value:
        """Adds atomically and returns the old value. A thread that sees the sum also sees this one's earlier writes."""
        return Value(self.code, self.code.atomic_rmw("add", self.address, I64(number), "acq_rel"))

    def acquire(self) -> Value:
        return Value(self.code, self.code.load_atomic(self.address, "acquire", 8, typ=I64))

    def prefetch(self, level: int = 1, for_writing: bool = False) -> None:
        """Asks for this line to be brought into the cache of that level. For writing, other cores give it up."""
        access = I32(int(for_writing))
        locality = I32(4 - level)
        data = I32(1)
        intrinsic(self.code, "llvm.prefetch.p0", ir.VoidType(), self.address, access, locality, data)
