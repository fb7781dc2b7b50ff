"""Lowers one region of a graph to one kernel. `fusion.py` does so for a whole graph, and lazy tensors for a value."""

from collections.abc import Container, Iterator

from edgefuse.ir.expressions import Apply, Const, Domain, Expr, FeatureSum, Input, Origin, Round, Rows
from edgefuse.ir.primitives import Gather, Reduce, Repeat
from edgefuse.ir.program import EdgeKernel, Fused, RowKernel, interned


class Region:
    """The values that the kernel of `root` computes in registers. Any other value that they use is an operand.

    A kernel splits a row into heads of one width. Each value in it is a whole row, or a scalar for each head.
    """

    def __init__(self, root: Expr, stored: Container[Expr] = (), arithmetic: str | None = None) -> None:
        """The values in `stored` have kernels of their own. By default the kernel computes in the root's type."""
        self.root = root
        self._stored = stored
        self.arithmetic = arithmetic or root.arithmetic
        self._lowered: dict[Expr, Expr] = {}
        self._operands: dict[Input, Expr] = {}
        self._body = root.operands[0] if isinstance(root, Gather | Reduce) else root
        self.heads, self.head_width = self._split(self._body)

    def _is_inside(self, expr: Expr) -> bool:
        return expr is self.root or expr not in self._stored

    def _top(self, expr: Expr) -> Iterator[Expr]:
        """The values that `expr` reaches through elementwise ops alone."""
        if self._is_inside(expr := expr.materialised or expr):
            yield expr
            for operand in expr.operands if isinstance(expr, Apply | Round) else ():
                yield from self._top(operand)

    def _split(self, body: Expr) -> tuple[int, int]:
        """The number of heads, and the width of each."""
        top = list(self._top(body))
        for expr in top:
            if isinstance(expr, Repeat) and expr.operand.width > 1:
                return expr.operand.width, body.width // expr.operand.width
        for expr in top:
            if isinstance(expr, FeatureSum) and expr.wide == body.wide:
                return expr.heads, expr.operand.width // expr.heads
        return 1, body.width

    def kernel(self) -> Fused:
        root = self.root
        message = self.message()
        if isinstance(root, Reduce):
            score = root.score and self.lower(root.score)
            program = interned(self.name(root, message), message, root.end, root.how, None, score)
        elif isinstance(root, Gather) or root.domain is Domain.EDGE:
            program = interned(self.name(root, message), message, Domain.EDGE)
        else:
            program = interned("map", message)
        kind = EdgeKernel if isinstance(root, Reduce) or root.domain is Domain.EDGE else RowKernel
        operands = tuple(self._operands[each] for each in program.inputs)
        return kind(program, operands, root.domain, self.heads, self.head_width)

    def origin(self) -> Origin | None:
        """Names every torch call that the kernel computes. `kernel` must have been called."""
        operands = set(self._operands.values())
        return merged_origin(*(expr for expr in self._lowered if expr not in operands))

    def message(self) -> Expr:
        return self.lower(self._body)

    def name(self, root: Expr, message: Expr) -> str:
        return root.name if isinstance(root, Gather | Reduce) else "values on edges"

    def lower(self, expr: Expr) -> Expr:
        """`expr` as the kernel computes it: without widths or types, and on the program's inputs."""
        if isinstance(expr, Const):
            return self.constant(expr)
        expr = expr.materialised or expr
        if expr not in self._lowered:
            lowered = self._computed(expr) if self._is_inside(expr) else None
            if lowered is None:
                lowered = self.operand(expr)
            if expr.rounded_to not in (None, "float64", self.arithmetic):
                lowered = Round(lowered, expr.dtype)
            self._lowered[expr] = lowered
        return self._lowered[expr]

    def _computed(self, expr: Expr) -> Expr | None:
        match expr:
            case Apply(op, operands):
                return Apply(op, tuple(map(self.lower, operands)))
            case Round(operand):
                return self.lower(operand)
            case Repeat(operand) if operand.width in (1, self.heads):
                return self.lower(operand)
            case FeatureSum(operand, self.heads) if operand.width == self.heads * self.head_width:
                inner = self.lower(operand)
                return (
                    FeatureSum(inner) if inner.wide else inner * self.lower(Const(float(self.head_width))) + 0
                )
        return None

    def constant(self, number: Const) -> Expr:
        return number

    def operand(self, expr: Expr) -> Expr:
        """The input through which the kernel reads a value from memory."""
        if isinstance(expr, Input):
            read = Input(expr.name, expr.domain, expr.wide)
        else:
            is_whole_row = expr.width == self.heads * self.head_width and (
                self.head_width > 1 or self.heads == 1
            )
            read = Input(self._name_for(expr), self._domain_of(expr), expr.wide and is_whole_row)
        self._operands[read] = expr
        return read

    def _name_for(self, operand: Expr) -> str:
        """A named reduction goes by the last word of its name, which keeps a program's text readable."""
        name = f"t{len(self._operands)}"
        if isinstance(operand, Reduce) and operand.name:
            name = operand.name.split()[-1]
        while any(read.name == name for read in self._operands):
            name += "'"
        return name

    def _domain_of(self, expr: Expr) -> Domain:
        if isinstance(expr.domain, Rows):
            return Domain.TARGET if expr.domain == self.root.domain else Domain.SHARED
        return expr.domain


def merged_origin(*parts: Expr) -> Origin | None:
    origins = [part.origin for part in parts if part.origin]
    ops = dict.fromkeys(op for origin in origins for op in origin.op.split(", "))
    return Origin(", ".join(ops), origins[0].module) if origins else None
