"""A program: an edge expression and where its values go."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input, Total, domains, reads, rewrite, walk

# The largest score of each node, and the sum of exp(score - peak). A softmax writes them to tensors of these
# names. They are the two terms of its log-sum-exp, kept apart since a huge peak would swallow the other.
PEAK, MASS = Input("peak", Domain.TARGET, wide=False), Input("mass", Domain.TARGET, wide=False)

IDENTITY = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}

# A wide edge tensor of this type is a mask. It stores one bit for each feature, which reads as 0 or 1.
BITS, WORD_BITS = "int16", 16


def words_for(width: int) -> int:
    return -(-width // WORD_BITS)


@dataclass(frozen=True, eq=False)
class Program:
    """Evaluate `message` on every edge, then keep it there or reduce it to one of the edge's ends.

    A node with no edges reduces to 0. `finish` maps a node's `Total` to its result, and may read
    that node's own rows and shared ones; it is how a mean's divisor or a bias joins the store.

    With a `score`, each message of a sum is weighted by the softmax of that scalar over its target's edges.

    A plain sum may `also` sum further messages in the same walk, into tensors that the caller gives.

    Programs compare by identity, which keeps look-ups cheap: build each once and keep it.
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
        if any(isinstance(node, Total) for node in walk(self.message)):
            raise ValueError("only a program's finish may use the total")
        if self.epilogue is not None and (
            self.domain is Domain.EDGE
            or self.reduce != "sum"
            or self.epilogue.wide != self.message.wide
            or not domains(self.epilogue) <= {self.domain, Domain.SHARED}
        ):
            raise ValueError(f"{self.epilogue} cannot finish a {self.reduce} on each {self.domain.value}")
        plain_sum = (self.domain, self.reduce, self.epilogue) == (Domain.TARGET, "sum", None)
        if self.score is not None and (self.score.wide or not (plain_sum and self.wide)):
            raise ValueError("a score must be a scalar, and can only weight a plain sum of rows to targets")
        if self.also and not (
            self.wide
            and self.domain is not Domain.EDGE
            and (self.reduce, self.epilogue, self.score) == ("sum", None, None)
        ):
            raise ValueError("only a plain sum of rows can also sum other messages")
        if len({read.name for read in self.inputs}) != len(self.inputs):
            raise ValueError(f"{self} reads one name in two ways")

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
    def _roots(self) -> tuple[Expr, ...]:
        return self.on_edges if self.epilogue is None else (*self.on_edges, self.epilogue)

    @functools.cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(dict.fromkeys(read for root in self._roots for read in reads(root)))

    @functools.cached_property
    def wide(self) -> bool:
        return self.message.wide

    @functools.cached_property
    def sums_features(self) -> bool:
        return any(isinstance(node, FeatureSum) for root in self._roots for node in walk(root))

    @functools.cached_property
    def toward_targets(self) -> Program:
        """The same program, to run on the reversed graph if it reduces to sources."""
        if self.domain is not Domain.SOURCE:
            return self

        def swap(node: Expr) -> Expr | None:
            return replace(node, domain=node.domain.opposite) if isinstance(node, Input) else None

        epilogue = self.epilogue and rewrite(self.epilogue, swap)
        message, *also = (rewrite(expr, swap) for expr in self.messages)
        return Program(self.name, message, Domain.TARGET, self.reduce, epilogue, also=tuple(also))

    def __str__(self) -> str:
        if self.domain is Domain.EDGE:
            return f"keep {self.message}"
        if self.score is not None:
            return f"sum {self.message} by softmax of {self.score}"
        return f"{self.reduce} {' and '.join(map(str, self.messages))} to {self.domain.value}" + (
            f", then {self.epilogue}" if self.epilogue else ""
        )


@dataclass(frozen=True)
class Task:
    """A program with the types of one call: all that a back end needs to generate code."""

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
