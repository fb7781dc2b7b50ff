"""Lowers a program's values to Triton. Every value is a block that broadcasts to [rows, heads, features]."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from edgefuse.ir.elementwise import OPS, expansion
from edgefuse.ir.expressions import Apply, Const, Expr, FeatureSum, Input, Round


class Code:
    """The body of a kernel. It holds no text of the user's: tensors are known by their position."""

    def __init__(self, arithmetic: str, block: tuple[int, int, int]) -> None:
        self.arithmetic = arithmetic
        self.block = block
        self.lines: list[str] = []
        self._depth = 1
        self._serial = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def let(self, text: str) -> str:
        name = f"v{next(self._serial)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def steps(self, stop: str, stride: int) -> Iterator[None]:
        """A loop over `step`. In a `while`, Triton 3.6 would pass each edge's scalars through shared memory."""
        self.line(f"for step in range(0, {stop}, {stride}):")
        self._depth += 1
        yield
        self._depth -= 1

    def full(self, number: float, shape: tuple[int, ...] = (1, 1, 1)) -> str:
        return self.let(f"tl.full({list(shape)}, float('{float(number)!r}'), tl.{self.arithmetic})")

    def apply(self, op: str, *operands: str) -> str:
        line = (self.arithmetic == "float32" and OPS[op].exact_triton) or OPS[op].triton
        assert isinstance(line, str)
        return self.let(line.format(*operands))

    def decoded(self, value: str, dtype: str) -> str:
        """bfloat16 comes and goes as 16-bit integers, which the interpreter and every GPU round alike."""
        if dtype == "bfloat16":
            value = f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
        return value if dtype == self.arithmetic else self.let(f"{value}.to(tl.{self.arithmetic})")

    def encoded(self, value: str, dtype: str) -> str:
        if dtype == self.arithmetic:
            return value
        single = self.let(f"{value}.to(tl.float32)")
        if dtype != "bfloat16":
            return self.let(f"{single}.to(tl.{dtype})")
        bits = self.let(f"{single}.to(tl.int32, bitcast=True)")
        nearest_even = f"({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16"
        return self.let(f"tl.where({single} != {single}, 0x7FC0, {nearest_even}).to(tl.int16)")

    def feature_sum(self, value: str) -> str:
        """Pair by pair. The order of one `tl.sum` would depend on how the schedule spreads it over threads.

        The total is then spread over the features and taken back, because Triton converts the layout of a plainly
        reshaped one through shared memory at every edge. A NaN fills its whole row, so the maximum keeps it.
        """
        rows, heads, features = self.block
        value = self.let(f"tl.where(valid & wide, {value}, 0.0)")
        cube = [rows, heads, *[2] * (features.bit_length() - 1)]
        value = self.let(f"tl.reshape({value}, {cube})")
        for axis in reversed(range(2, len(cube))):
            value = self.let(f"tl.sum({value}, {axis}, keep_dims=True)")
        spread = f"tl.reshape(tl.broadcast_to({value}, {cube}), {list(self.block)})"
        return self.let(f"tl.max({spread}, 2, keep_dims=True)")


@dataclass
class Scope:
    """The values at one row, or at one edge of it."""

    code: Code
    load: Callable[[Input], str]
    known: dict[Expr, str] = field(default_factory=dict)

    def value(self, expr: Expr) -> str:
        if expr not in self.known:
            self.known[expr] = self._lower(expr)
        return self.known[expr]

    def _lower(self, expr: Expr) -> str:
        code = self.code
        match expr:
            case Input():
                return self.load(expr)
            case Const(number):
                return code.full(number)
            case Round(operand, dtype):
                value = self.value(operand)
                return value if dtype == "float64" else code.decoded(code.encoded(value, dtype), dtype)
            case FeatureSum(operand):
                return code.feature_sum(self.value(operand)) if operand.wide else self.value(operand)
            case Apply() if formula := expansion(expr):
                return self.value(formula)
            case Apply(op, arguments) if callable(instead := OPS[op].triton):
                return self.value(instead(*arguments))
            case Apply(op, arguments):
                return code.apply(op, *map(self.value, arguments))
        raise AssertionError(f"{expr} has no value here")

    def added_to(self, total: str, expr: Expr) -> str:
        if isinstance(expr, Apply) and expr.op == "mul":
            return f"tl.fma({', '.join(map(self.value, expr.operands))}, {total})"
        return f"{total} + {self.value(expr)}"
