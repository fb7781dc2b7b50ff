"""Kernels in the IR. `passes/fusion.py` cuts a graph into them, and each back end generates code from a `Task`.

A *program* is the body of one kernel. Its values have no widths or types of their own, so that one program and one
tuning choice serve many calls. A *task* adds those of one call.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input, Rows, Total, inputs_of, rewrite, walk

# The largest score of each node, and the sum of exp(score - peak). A softmax writes them to tensors of these
# names. They are the two terms of its log-sum-exp, kept apart since a huge peak would swallow the other.
PEAK = Input("peak", Domain.TARGET, wide=False)
MASS = Input("mass", Domain.TARGET, wide=False)

IDENTITY = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}

# A wide edge tensor of this type is a mask. It stores one bit for each feature, which reads as 0 or 1.
BITS = "int16"
WORD_BITS = 16


def words_for(width: int) -> int:
    return -(-width // WORD_BITS)


@dataclass(frozen=True, eq=False)
class Program:
    """Evaluates `message` on every edge, then keeps it there or reduces it to one of the edge's ends.

    A node with no edges reduces to 0. The `epilogue` maps a node's `Total` to its result. It may read that node's
    own rows and shared ones, which is how a mean's divisor or a bias joins the store.

    With a `score`, each message of a sum is weighted by the softmax of that scalar over its target's edges.

    A plain sum may `also` sum further messages in the same walk, into tensors that the caller gives.

    Programs compare by identity, which keeps look-ups cheap. `interned` gives one object for equal arguments.
    """

    name: str
    message: Expr
    domain: Domain = Domain.TARGET
    reduce: str = "sum"
    epilogue: Expr | None = None
    score: Expr | None = None
    also: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        if self.domain is Domain.SHARED or self.reduce not in IDENTITY:
            raise ValueError(f"a program cannot {self.reduce} into a {self.domain.value} tensor")
        if any(isinstance(expr, Total) for expr in walk(self.message)):
            raise ValueError("only a program's epilogue may use the total")
        if self.epilogue is not None and not self.can_end_with(self.epilogue):
            raise ValueError(f"{self.epilogue} cannot end a {self.reduce} on each {self.domain.value}")
        is_plain_sum_of_rows = self.is_plain_sum and self.epilogue is None and self.wide
        if self.score is not None and not self._can_weight_by(self.score):
            raise ValueError("a score must be a scalar, and can only weight a plain sum of rows to targets")
        if self.also and not is_plain_sum_of_rows:
            raise ValueError("only a plain sum of rows can also sum other messages")
        if len({each.name for each in self.inputs}) != len(self.inputs):
            raise ValueError(f"{self} reads one name in two ways")

    def _can_weight_by(self, score: Expr) -> bool:
        sums_to_targets = (self.domain, self.reduce, self.epilogue) == (Domain.TARGET, "sum", None)
        return sums_to_targets and self.wide and not score.wide

    @property
    def is_plain_sum(self) -> bool:
        """Whether it sums to nodes, with no softmax."""
        return self.domain is not Domain.EDGE and self.reduce == "sum" and self.score is None

    def can_end_with(self, epilogue: Expr) -> bool:
        return (
            self.is_plain_sum
            and epilogue.wide == self.wide
            and epilogue.domain in (self.domain, Domain.SHARED)
        )

    @property
    def messages(self) -> tuple[Expr, ...]:
        return (self.message, *self.also)

    @property
    def on_edges(self) -> tuple[Expr, ...]:
        return self.messages if self.score is None else (self.message, self.score)

    @functools.cached_property
    def side_outputs(self) -> tuple[Input, ...]:
        """The tensors that it fills beside its result, in the type of its arithmetic."""
        if self.score is not None:
            return PEAK, MASS
        return tuple(Input(f"also {at}", self.domain, expr.wide) for at, expr in enumerate(self.also))

    @property
    def roots(self) -> tuple[Expr, ...]:
        return self.on_edges if self.epilogue is None else (*self.on_edges, self.epilogue)

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(inputs_of(*self.roots))

    @functools.cached_property
    def wide(self) -> bool:
        return self.message.wide

    @functools.cached_property
    def sums_features(self) -> bool:
        return any(isinstance(expr, FeatureSum) for expr in walk(*self.roots))

    def with_inputs(self, changes: dict[Expr, Expr], domain: Domain | None = None) -> Program:
        """The same program, with each key of `changes` replaced by its value."""
        message, *also = (rewrite(expr, changes.get) for expr in self.messages)
        epilogue, score = (expr and rewrite(expr, changes.get) for expr in (self.epilogue, self.score))
        return interned(self.name, message, domain or self.domain, self.reduce, epilogue, score, tuple(also))

    @functools.cached_property
    def toward_targets(self) -> Program:
        """The same program, to run on the reversed graph if it reduces to sources."""
        if self.domain is not Domain.SOURCE:
            return self
        swapped: dict[Expr, Expr] = {each: replace(each, domain=each.domain.opposite) for each in self.inputs}
        return self.with_inputs(swapped, Domain.TARGET)

    def __str__(self) -> str:
        if self.domain is Domain.EDGE:
            return f"keep {self.message}"
        if self.score is not None:
            return f"sum {self.message} by softmax of {self.score}"
        text = f"{self.reduce} {' and '.join(map(str, self.messages))} to {self.domain.value}"
        return f"{text}, then {self.epilogue}" if self.epilogue else text


interned = functools.cache(Program)


@dataclass(eq=False)
class Fused(Expr):
    """One kernel, as a value of the graph. Its operands are the program's inputs, in their order.

    Each of the `heads` of a row is evaluated independently, and has `head_width` features.
    """

    program: Program
    operands: tuple[Expr, ...]
    domain: Domain | Rows
    heads: int = 1
    head_width: int = 1

    def __post_init__(self) -> None:
        domain = self.domain
        width = self.heads * (self.head_width if self.program.wide else 1)
        self._infer(self.operands, width, self.program.wide or width > 1)
        self.domain = domain

    @property
    def bindings(self) -> dict[Input, Expr]:
        return dict(zip(self.program.inputs, self.operands, strict=True))


@dataclass(eq=False)
class RowKernel(Fused):
    """Evaluates its program's message on each row of its own domain. No edges take part."""


@dataclass(eq=False)
class EdgeKernel(Fused):
    """Runs its program over the edges of `graph`, or of the graph that the executor is given."""

    graph: Topology | None = None


@dataclass(frozen=True)
class Task:
    """A program with the sizes and types of one call: all that a back end needs to generate code."""

    program: Program
    width: int
    dtypes: tuple[str, ...]  # one for each of program.inputs
    result: str
    heads: int | None = None  # None if the tensors have no such dimension

    @property
    def arithmetic(self) -> str:
        """Half precision is computed and summed in float32."""
        return "float64" if "float64" in (self.result, *self.dtypes) else "float32"

    @property
    def result_width(self) -> int:
        return self.width if self.program.wide else 1

    @property
    def name(self) -> str:
        return self.program.name + (f", {self.heads} heads" if self.head_count > 1 else "")

    @property
    def head_count(self) -> int:
        return 1 if self.heads is None else self.heads

    @property
    def has_bits(self) -> bool:
        return BITS in (self.result, *self.dtypes)

    def row_shape(self, wide: bool, dtype: str = "") -> tuple[int, ...]:
        """The shape of one row in memory. Only a mask's depends on its type."""
        stored = words_for(self.width) if dtype == BITS else self.width
        return (() if self.heads is None else (self.heads,)) + ((stored,) if wide else ())
