"""What a plan computes: a graph that has been cut into kernels. This decides its bits; its schedule does not.

Each value that is computed is a *step*: a `MatMul`, a `RowKernel`, an `EdgeKernel`, a `FeatureMax`, a `Concat`, or
in a dynamic plan a `Preparation`. The other values are the arguments, constants, and columns of these.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgefuse.frozen.preparations import Preparation
from edgefuse.frozen.results import Tree
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Origin, Rows, walk
from edgefuse.ir.primitives import Argument, Columns, Concat, Data, MatMul
from edgefuse.ir.program import EdgeKernel, Fused
from edgefuse.passes.edge_products import unroll_edge_products
from edgefuse.passes.fusion import fuse
from edgefuse.passes.repeats import spell_out_repeats
from edgefuse.passes.sources import precompute_sources
from edgefuse.passes.weights import fold_into_weights, merge_sparse_products

ONE_THREAD = 0  # as the rows of a loop: it is not shared out
PASSES = (
    fold_into_weights,
    merge_sparse_products,
    unroll_edge_products,
    precompute_sources,
    fuse,
    spell_out_repeats,
)


@dataclass(eq=False)
class _Roots(Expr):
    operands: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._infer(self.operands, 1, wide=False)


def optimised(roots: Sequence[Expr]) -> list[Expr]:
    """A step of its own for each value of a graph as the front end builds it."""
    whole: Expr = _Roots(tuple(roots))
    for each_pass in PASSES:
        whole = each_pass(whole)
    steps: list[Expr] = []
    for root in whole.operands:
        while not is_step(root) or root in steps:
            root = Concat((root,))
            root.origin = Origin("copy", "the result")
        steps.append(root)
    return steps


@dataclass(frozen=True, kw_only=True)
class StepGraph:
    """What the graphs of fixed and dynamic plans share."""

    arguments: tuple[Argument, ...]
    results: tuple[Expr, ...]
    output_shapes: tuple[tuple[int, ...], ...]
    tree: Tree = 0

    @functools.cached_property
    def values(self) -> list[Expr]:
        """Each comes after all that it needs."""
        return walk(*self.results)

    @functools.cached_property
    def steps(self) -> list[Expr]:
        return list(filter(is_step, self.values))

    @functools.cached_property
    def constants(self) -> list[Data]:
        return [expr for expr in self.values if isinstance(expr, Data)]

    @functools.cached_property
    def topologies(self) -> list[Any]:
        return list(dict.fromkeys(graph for graph in map(graph_of, self.steps) if graph is not None))

    def name_of(self, argument: Expr) -> str:
        return "x"

    def halo_rows(self, value: Hashable) -> int:
        """Those that follow a value's own in memory, and that other workers compute."""
        return 0

    def prerequisites(self, step: Expr) -> list[Preparation]:
        """Those that must have run before it, although it reads no value of theirs."""
        return []


@dataclass(frozen=True, kw_only=True)
class PlanGraph(StepGraph):
    """For one shape of one argument, and edges that it holds."""

    input_shape: tuple[int, ...]


class Read(NamedTuple):
    """`width` columns of a value that has memory of its own, from `start` on, and how a step reads their rows."""

    value: Expr
    start: int
    width: int
    input: Input


def is_step(expr: Expr) -> bool:
    return not isinstance(expr, Argument | Data | Columns)


def reads(step: Expr) -> list[Read]:
    """All but a product's weight and bias."""
    if isinstance(step, Fused):
        bindings = step.bindings
    else:
        operands = step.inputs if isinstance(step, MatMul) else step.operands
        bindings = {Input(f"x{at}", Domain.TARGET): operand for at, operand in enumerate(operands)}
    found = []
    for each, operand in bindings.items():
        value = operand
        start = 0
        while isinstance(value, Columns):
            start += value.start
            value = value.operand
        found.append(Read(value, start, operand.width, each))
    return found


def row_count(expr: Expr) -> int:
    assert isinstance(expr.domain, Rows)
    return expr.domain.count


def graph_of(step: Expr) -> Topology | None:
    return step.graph if isinstance(step, EdgeKernel) else None


def loop_rows(step: Expr) -> int:
    """The rows that a step's loop runs over. For one on edges, those are the targets."""
    if isinstance(step, Preparation):
        return ONE_THREAD
    graph = graph_of(step)
    return row_count(step) if graph is None else graph.num_targets


def keeps_edges(step: Expr) -> bool:
    return isinstance(step, EdgeKernel) and step.program.domain is Domain.EDGE
