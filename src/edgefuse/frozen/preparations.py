"""The steps by which a dynamic plan checks a request's indices, counts its rows and sorts its edges.

A dynamic plan is captured on an example in which each number of rows is unique. That number, a *size*, then stands for
whatever number a request has there. Integers are held as float32, so the other steps can select and combine them.
"""

import enum
from dataclasses import dataclass

from edgefuse.ir.expressions import Expr, Rows

MAX_ROWS = 1 << 24  # up to which float32 holds every integer
_ONE_ROW = Rows(1)


class Kind(enum.StrEnum):
    INTEGERS = "integers"  # copies an input of [rows, width]
    EDGE_LIST = "edge list"  # copies one of [width, rows]
    RANGE = "range"  # each row's number
    COUNT = "count"  # the sum of the `terms`, as a value
    SUM = "sum"  # defines a size as that sum
    EXTENT = "extent"  # defines a size as the operand's largest entry, plus one
    SAME_EXTENT = "same extent"  # checks that the one term is that number
    LAST = "last"  # checks that the one term is the operand's last entry, plus one
    NONZERO = "nonzero"  # lists the rows in which the operand is not zero, and so defines its own size
    LAYOUT = "layout"  # sorts `edges` by target


@dataclass(frozen=True, eq=False)
class RequestEdges:
    """A dynamic plan's `Topology`. Its numbers are sizes. An end that is not given is the edge."""

    num_sources: int
    num_targets: int
    num_edges: int
    has_sources: bool
    has_targets: bool
    adds_loops: bool = False  # it drops those that are given, and adds one to each node


@dataclass(eq=False)
class Preparation(Expr):
    """One thread runs it, over all rows at once. Those that give no value have a single row."""

    kind: Kind
    operands: tuple[Expr, ...] = ()
    domain: Rows = _ONE_ROW
    width: int = 1
    terms: tuple[int, ...] = ()
    defines: int | None = None
    edges: RequestEdges | None = None

    def __post_init__(self) -> None:
        domain = self.domain
        self._infer(self.operands, self.width, self.width > 1)
        self.domain = domain
