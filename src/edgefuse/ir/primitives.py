"""The values of the IR that hold data, rearrange features, or begin and end a walk over the edges.

`passes/fusion.py` turns them into the inputs and loops of kernels, so no back end meets them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Domain, Expr, Rows

_DEPTH_OF_KERNEL = 12  # computing it takes as many Python frames as so many elementwise ops do


@dataclass(eq=False)
class FeatureMax(Expr):
    """The largest feature of each of a row's `heads`. A NaN wins."""

    operand: Expr
    heads: int = 1

    def __post_init__(self) -> None:
        self._infer((self.operand,), self.heads, self.heads > 1)


@dataclass(eq=False)
class Data(Expr):
    """A [rows, width] tensor or array that the graph holds, such as a plan's weight. Each one is distinct.

    With an `index` it is a table, and stands for the rows that the index picks.
    """

    values: Any
    domain: Domain | Rows
    index: RowIndex | None = None

    def __post_init__(self) -> None:
        self._make_leaf(str(self.values.dtype).removeprefix("torch."))
        self.width = self.values.shape[1]
        self.wide = self.width > 1
        self.demand: Any = None  # for a layer's result, the record of how the program reads it

    def _key(self) -> None:
        return None


@dataclass(eq=False)
class KernelResult(Expr):
    """What a kernel over a graph's edges will give. `call.rows` computes it, whole or in part. Each one is distinct."""

    call: Any
    width: int
    depth_of_inputs: int
    is_computed_apart = True

    def __post_init__(self) -> None:
        self._make_leaf("float32")
        self.domain = Domain.EDGE
        self.wide = self.width > 1
        self.depth = self.depth_of_inputs + _DEPTH_OF_KERNEL

    def _key(self) -> None:
        return None

    def store(self, values: Expr) -> None:
        super().store(values)
        self.call = None


@dataclass(eq=False)
class Mask(Expr):
    """A 0 or 1 in each column, stored on the edges as bits. Each one is distinct."""

    words: Tensor  # [edges, words]
    positions: np.ndarray  # of each column's bit in a row of words

    def __post_init__(self) -> None:
        self._make_leaf("float32")
        self.domain = Domain.EDGE
        self.width = len(self.positions)
        self.wide = self.width > 1

    def _key(self) -> None:
        return None

    def up_to(self, rows: int) -> Tensor:
        """The words of at least the first so many rows."""
        return self.words


@dataclass(eq=False)
class Argument(Expr):
    """What a plan is called with. Each one is distinct."""

    domain: Rows
    width: int

    def __post_init__(self) -> None:
        self._make_leaf("float32")
        self.wide = self.width > 1

    def _key(self) -> None:
        return None


@dataclass(eq=False)
class Repeat(Expr):
    """Each feature several times running: [heads, 1] broadcast to [heads, width / heads]."""

    operand: Expr
    width: int

    def __post_init__(self) -> None:
        self._infer((self.operand,), self.width, self.width > 1)


@dataclass(eq=False)
class Columns(Expr):
    """`width` neighbouring features, from `start` on."""

    operand: Expr
    start: int
    width: int

    def __post_init__(self) -> None:
        self._infer((self.operand,), self.width, self.width > 1)


@dataclass(eq=False)
class Shuffle(Expr):
    """Features in any order, each any number of times, as in every other column. Only a stage computes one."""

    operand: Expr
    columns: tuple[int, ...]

    def __post_init__(self) -> None:
        self._infer((self.operand,), len(self.columns), len(self.columns) > 1)


@dataclass(eq=False)
class Concat(Expr):
    """The operands side by side."""

    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        width = sum(operand.width for operand in self.operands)
        self._infer(self.operands, width, width > 1)
        self.depth += len(self.operands) - 1  # a kernel computes it as a chain of choices


@dataclass(eq=False)
class MatMul(Expr):
    """The inputs side by side, times a [depth, width] weight, plus a bias. It works on rows of any domain."""

    inputs: tuple[Expr, ...]
    weight: Expr
    bias: Expr | None = None
    density: float = (
        1.0  # the expected share of the inputs' elements that are not zero; below 1, zeros are skipped
    )

    def __post_init__(self) -> None:
        self._infer(self.inputs, self.weight.width, self.weight.wide)
        self.operands += (self.weight,) if self.bias is None else (self.weight, self.bias)

    def _rebuilt(self, operands: tuple[Expr, ...]) -> Self:
        count = len(self.inputs)
        bias = None if self.bias is None else operands[-1]
        return replace(self, inputs=operands[:count], weight=operands[count], bias=bias)


@dataclass(eq=False)
class Gather(Expr):
    """The operand's row on each edge. Only a result needs this spelled out. `name` is for the report."""

    operand: Expr
    name: str = ""

    def __post_init__(self) -> None:
        self._infer((self.operand,), self.operand.width, self.operand.wide)
        self.domain = Domain.EDGE


@dataclass(eq=False)
class Reduce(Expr):
    """The "sum", "max" or "min" of the messages at one end of the edges. A node with no edges gets 0.

    With a `score`, each message is weighted by the softmax of that scalar over its target's edges.
    """

    message: Expr
    how: str = "sum"
    end: Domain = Domain.TARGET
    score: Expr | None = None
    name: str = ""  # for the report

    def __post_init__(self) -> None:
        operands = (self.message,) if self.score is None else (self.message, self.score)
        self._infer(operands, self.message.width, self.message.wide)
        self.domain = self.end

    def _rebuilt(self, operands: tuple[Expr, ...]) -> Self:
        return replace(self, message=operands[0], score=None if self.score is None else operands[1])


@dataclass(eq=False)
class RowTotal(Expr):
    """A reduction over `count` rows. A stage computes it, and values on other rows then read it from memory."""

    count: int
    is_computed_apart = True

    def _infer_total(self, operands: tuple[Expr, ...], width: int, domain: Domain) -> None:
        self._infer(operands, width, width > 1)
        self.domain = domain
        self.tree_size = self.depth = 1
        self.may_have_zero_rows = False


@dataclass(eq=False)
class Scatter(RowTotal):
    """The "sum" of several messages in `rows` rows, each along its own index; or the "max" or "min" of one.

    A max or min has twice the message's width. Its second half counts the rows that gave each extreme.
    """

    operands: tuple[Expr, ...]
    indices: tuple[Any, ...]
    rows: int
    how: str = "sum"

    def __post_init__(self) -> None:
        self._infer_total(
            self.operands, self.operands[0].width * (1 if self.how == "sum" else 2), Domain.EDGE
        )
        self.may_have_zero_rows = self.how == "sum" and self.count < self.rows


@dataclass(eq=False)
class ColumnSum(RowTotal):
    """The sum of all rows, or of their `squares`. It is summed in float64, and then rounded."""

    operand: Expr
    squares: bool = False
    rounded_to: str | None = "float32"

    def __post_init__(self) -> None:
        self._infer_total((self.operand,), self.operand.width, Domain.SHARED)


@dataclass(eq=False)
class Outer(RowTotal):
    """left.T @ right, of the operands (left, right). A weight's gradient is one."""

    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._infer_total(self.operands, self.operands[1].width, Domain.EDGE)

    @property
    def is_transposed(self) -> bool:
        """Whether a stage computes right.T @ left instead, since `right` would not fill a vector."""
        left, right = self.operands
        return right.width < min(left.width, 16)

    @property
    def factors(self) -> tuple[Expr, ...]:
        return self.operands[::-1] if self.is_transposed else self.operands


def concat(parts: Iterable[Expr]) -> Expr:
    parts = tuple(parts)
    return parts[0] if len(parts) == 1 else Concat(parts)
