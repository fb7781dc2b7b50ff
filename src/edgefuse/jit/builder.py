"""Kernels as Python that reads like the loops it emits.

A kernel is `void f(int64 *block)`, run by every thread of a launch. `block[0]` is the counter through
which the threads claim work; the rest are the arguments, in the order that they were declared.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from edgefuse.core.errors import CompileError
from edgefuse.jit.target import Target
from edgefuse.jit.values import I64, POINTER, STORAGE, Array, Value, intrinsic

_DEFAULT_MXCSR = 0x1F80


class Variable:
    """A value that changes inside a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._type = initial.raw.type
        with self._code.goto_entry_block():
            self._slot = self._code.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.store(value.raw, self._slot)


class Builder:
    variable = Variable

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.target = target
        self.arguments: list[str] = []
        self._loaded: dict[tuple[str, bool], ir.Value] = {}
        self._module = ir.Module(name)
        self._module.triple = target.triple
        self._module.has_scalef = "avx512f" in target.features
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [POINTER]), name)
        function.attributes.add("nounwind")
        self._block = function.args[0]
        self._code = ir.IRBuilder(function.append_basic_block("arguments"))
        body = function.append_basic_block("body")
        self._code.branch(body)
        self._code.position_at_end(body)

    def _argument(self, name: str, kind: ir.Type) -> ir.Value:
        if name not in self.arguments:
            self.arguments.append(name)
        if (name, kind is I64) not in self._loaded:
            with self._code.goto_entry_block():
                slot = self._code.gep(self._block, [I64(self.arguments.index(name) + 1)], source_etype=I64)
                self._loaded[name, kind is I64] = self._code.load(slot, name=name, typ=kind)
        return self._loaded[name, kind is I64]

    @property
    def block(self) -> Array:
        return Array(self._code, self._block, "int64")

    def integer(self, name: str) -> Value:
        """Declare an integer argument."""
        return Value(self._code, self._argument(name, I64))

    def array(self, name: str, dtype: str) -> Array:
        """Declare an address argument."""
        if dtype == "float16" and not self.target.converts_float16:
            raise CompileError(f"this CPU ({self.target.cpu}) has no float16 conversions")
        return Array(self._code, self._argument(name, POINTER), dtype)

    def pointed_to(self, name: str, index: int, dtype: str) -> Array:
        """Declare an argument that is the address of a record, whose word `index` is the address of an array."""
        slot = self.array(name, "int64")
        with self._code.goto_entry_block():
            return Array(self._code, self._code.load((slot + index).address, typ=POINTER), dtype)

    def local(self, dtype: str, count: int) -> Array:
        """An array on each thread's stack, on a cache line."""
        with self._code.goto_entry_block():
            slot = self._code.alloca(STORAGE[dtype], count)
        slot.align = 64
        slot.type = POINTER
        return Array(self._code, slot, dtype)

    def constant(self, number: float, dtype: str = "int64") -> Value:
        return Value(self._code, STORAGE[dtype](number))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """while condition(): ..."""
        test, body, after = (self._code.append_basic_block(name) for name in ("test", "loop", "after"))
        self._code.branch(test)
        self._code.position_at_end(test)
        self._code.cbranch(condition().raw, body, after)
        self._code.position_at_end(body)
        yield
        self._code.branch(test)
        self._code.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """for index in range(start, stop, step): ..."""
        counter = Variable(start if isinstance(start, Value) else self.constant(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def span(self, pointers: Array, row: Value) -> AbstractContextManager[Value]:
        """for index in range(pointers[row], pointers[row + 1]): ..."""
        return self.loop(pointers[row], pointers[row + 1])

    def bisect(self, start: Value, stop: Value, holds: Callable[[Value], Value]) -> Value:
        """The first index in range(start, stop) from which on the condition holds, or else `stop`."""
        low = Variable(start)
        high = Variable(stop)
        with self.repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            is_past = holds(middle)
            low.value = is_past.select(low.value, middle + 1)
            high.value = is_past.select(middle, high.value)
        return low.value

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self._code.if_then(condition.raw)

    @contextmanager
    def claim(self, count: Value) -> Iterator[Value]:
        """A loop over range(count) that the threads share: each index goes to whichever asks next."""
        claimed = Variable(count)

        def claim_next() -> Value:
            claimed.value = Value(self._code, self._code.atomic_rmw("add", self._block, I64(1), "monotonic"))
            return claimed.value < count

        with self.repeat(claim_next):
            yield claimed.value

    @contextmanager
    def share(self, count: Value) -> Iterator[Value]:
        """A loop over range(count), cut into as many pieces as the argument "chunks" says, which threads claim."""
        chunks = self.integer("chunks")
        with (
            self.claim(chunks) as chunk,
            self.loop(count * chunk // chunks, count * (chunk + 1) // chunks) as at,
        ):
            yield at

    @contextmanager
    def follow(self, table: Array, start: Value, stop: Value) -> Iterator[Value]:
        """A loop over the offsets of variable-length records in `table`, each of which begins with its length."""
        place = Variable(start)
        with self.repeat(lambda: place.value < stop):
            current = place.value
            yield current
            place.value = current + table[current]

    def call(self, address: Value, *arguments: Value | Array) -> None:
        """Calls a C function that returns nothing. A kernel is one, which takes the array of its arguments."""
        words = [each.address if isinstance(each, Array) else each.raw for each in arguments]
        kind = ir.FunctionType(ir.VoidType(), [word.type for word in words]).as_pointer()
        self._code.call(self._code.inttoptr(address.raw, kind), words)

    def pause(self) -> None:
        """Tells the core that this loop is a spin wait."""
        if self.target.is_x86:
            intrinsic(self._code, "llvm.x86.sse2.pause", ir.VoidType())

    @contextmanager
    def default_float_mode(self) -> Iterator[None]:
        """Rounds to nearest and keeps subnormal numbers, whatever a library has set for this thread."""
        code = self._code
        void = ir.VoidType()
        if self.target.is_x86:
            modes = self.local("word", 2)
            modes[1] = self.constant(_DEFAULT_MXCSR, "word")
            intrinsic(code, "llvm.x86.sse.stmxcsr", void, modes.address)
            intrinsic(code, "llvm.x86.sse.ldmxcsr", void, (modes + 1).address)
            yield
            intrinsic(code, "llvm.x86.sse.ldmxcsr", void, modes.address)
        elif self.target.vector_name == "NEON":
            before = intrinsic(code, "llvm.aarch64.get.fpcr", I64)
            intrinsic(code, "llvm.aarch64.set.fpcr", void, I64(0))
            yield
            intrinsic(code, "llvm.aarch64.set.fpcr", void, before)
        else:
            yield

    def to_ir(self) -> str:
        """End the kernel and return its LLVM IR."""
        self._code.ret_void()
        return str(self._module)
