"""Emits the Triton code that reduces a block of rows: edge by edge, or by merging the pieces of a long row."""

import numpy as np

from edgefuse.backends.triton.lowering import Code, Scope
from edgefuse.ir.expressions import Total
from edgefuse.ir.program import IDENTITY, Program


def state_widths(program: Program) -> tuple[bool, ...]:
    """Whether each part of the state is wide: first the result's, then one for each of `program.side_outputs`."""
    return (program.wide, *(output.wide for output in program.side_outputs))


class Sum:
    def __init__(self, code: Code, program: Program) -> None:
        self._code = code
        self._program = program
        rows, heads, features = code.block
        self.state = [
            code.full(self._initial(at), (rows, heads, features if wide else 1))
            for at, wide in enumerate(state_widths(program))
        ]

    def _initial(self, at: int) -> float:
        return IDENTITY[self._program.reduce]

    def _update(self, live: str, values: list[str]) -> None:
        for variable, value in zip(self.state, list(map(self._code.let, values)), strict=True):
            self._code.line(f"{variable} = tl.where({live}, {value}, {variable})")

    def include(self, edge: Scope, live: str) -> None:
        self._update(live, list(map(edge.added_to, self.state, self._program.messages)))

    def merge(self, piece: list[str], live: str) -> None:
        self._update(live, [f"{total} + {part}" for total, part in zip(self.state, piece, strict=True)])

    def results(self, row: Scope) -> list[str]:
        if self._program.epilogue is None:
            return self.state
        row.known[Total(self._program.wide)] = self.state[0]
        return [row.value(self._program.epilogue)]


class Extreme(Sum):
    def include(self, edge: Scope, live: str) -> None:
        self.merge([edge.value(self._program.message)], live)

    def merge(self, piece: list[str], live: str) -> None:
        (value,) = piece
        beats = ">" if self._program.reduce == "max" else "<"
        self._update(f"{live} & (({value} {beats} {self.state[0]}) | ({value} != {value}))", piece)

    def results(self, row: Scope) -> list[str]:
        return [self._code.let(f"tl.where(length > 0, {self.state[0]}, 0.0)")]


class Softmax(Sum):
    """Online softmax: when a larger score arrives, all that was summed so far is rescaled to the new maximum."""

    def _initial(self, at: int) -> float:
        # The maximum starts at the lowest finite number, since a score of -inf less a maximum of -inf would be NaN.
        return float(np.finfo(self._code.arithmetic).min) if at == 1 else 0.0

    def include(self, edge: Scope, live: str) -> None:
        assert self._program.score is not None
        self.merge([edge.value(self._program.message), edge.value(self._program.score), "1.0"], live)

    def merge(self, piece: list[str], live: str) -> None:
        let = self._code.let
        total, maximum, denominator = self.state
        value, score, more = piece
        rises = let(f"{score} > {maximum}")
        smaller = let(f"tl.exp(-tl.abs({score} - {maximum}))")
        rescale = let(f"tl.where({rises}, {smaller}, 1.0)")
        weight = let(f"tl.where({rises}, 1.0, {smaller})")
        summed = f"tl.fma({weight}, {value}, {total} * {rescale})"
        highest = f"tl.where({rises}, {score}, {maximum})"
        self._update(live, [summed, highest, f"tl.fma({denominator}, {rescale}, {weight} * {more})"])

    def results(self, row: Scope) -> list[str]:
        total, maximum, denominator = self.state
        # An infinite score makes the row NaN, as in torch.
        denominator = self._code.let(f"tl.where(length > 0, {denominator} + ({maximum} - {maximum}), 1.0)")
        return [self._code.apply("div", total, denominator), maximum, denominator]


def start(code: Code, program: Program) -> Sum:
    if program.score is not None:
        return Softmax(code, program)
    return Sum(code, program) if program.reduce == "sum" else Extreme(code, program)
