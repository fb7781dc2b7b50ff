"""From terms to programs of the IR, and so to numbers."""

import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.core import decisions
from edgefuse.frontend.route import Route
from edgefuse.frontend.terms import (
    NARROW,
    Cat,
    Leaf,
    Map,
    Mask,
    Number,
    Project,
    Repeat,
    Sum,
    Term,
    current,
    leaf,
    overlaid,
)
from edgefuse.ir.expressions import ZERO, Apply, Const, Domain, Expr, FeatureSum, Input, Round, reads
from edgefuse.ir.program import Program
from edgefuse.runtime import launch
from edgefuse.runtime.launch import DTYPES
from edgefuse.runtime.torch_state import active_transform


def exact(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    dtype = exact(torch.promote_types(rows.dtype, matrix.dtype))
    with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
        return rows.to(dtype) @ matrix.to(dtype)


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    """Cut or padded with zeros. The rows in question belong to nodes with no edges."""
    missing = rows - len(tensor)
    if missing <= 0:
        return tensor[:rows] if missing else tensor
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])


def _tree(term: Term, through: tuple[type, ...]) -> Iterator[Term]:
    term = current(term)
    yield term
    for operand in term.operands if isinstance(term, through) else ():
        yield from _tree(operand, through)


def precision(term: Term) -> torch.dtype:
    for part in _tree(term, (Term,)):
        if torch.float64 in (part.dtype, part.tensor.dtype if isinstance(part, Leaf) else None):
            return torch.float64
    return torch.float32


def evaluate(route: Route, term: Term, dtype: torch.dtype) -> Tensor:
    """A new [edges, size] tensor."""
    term = current(term)
    if isinstance(term, Cat):
        return torch.cat([evaluate(route, part, dtype) for part in term.operands], 1)
    if isinstance(term, Project):
        return settle(route, term).tensor.to(dtype, copy=True)
    return run(route, term, Domain.EDGE, "sum", dtype)


def settle(route: Route, term: Term) -> Leaf:
    """Store the values of a term that cannot be part of the program around it."""
    if not term.settled:
        if isinstance(term, Project):
            (operand,) = term.operands
            values = product(evaluate(route, operand, precision(operand)), term.matrix)
            width = max(term.size, operand.size)
        else:
            values, width = evaluate(route, term, precision(term)), term.size
        if width > NARROW:
            route.note_real(
                term.cause if isinstance(term, Project) else "rows split into heads in two ways", width
            )
        term.settled.append(leaf(Domain.EDGE, values))
    return term.settled[0]


@functools.cache
def _program(message: Expr, domain: Domain, reduce: str) -> Program:
    action = "on edges" if domain is Domain.EDGE else f"{reduce} to {domain.value}"
    return Program(f"message of {len(reads(message))} tensors, {action}", message, domain, reduce)


def run(route: Route, term: Term, domain: Domain, reduce: str, dtype: torch.dtype) -> Tensor:
    """A new [rows, size] tensor, with the topology's rows for that place."""
    lowered = Lowering(route, term, dtype)
    return lowered.as_rows(lowered.run(lowered.program(domain, reduce), dtype))


class Lowering:
    """Splits the row into heads and width, so that each term is wide, a scalar for each head, or one scalar."""

    def __init__(self, route: Route, root: Term, dtype: torch.dtype) -> None:
        self._route, self._dtype = route, torch.promote_types(precision(root), exact(dtype))
        self._size = root.size
        self._lowered: dict[Term, Expr] = {}
        self.tensors: dict[str, Tensor] = {}
        top = list(_tree(root, (Map,)))
        repeats = [part for part in top if isinstance(part, Repeat) and part.operands[0].size > 1]
        sums = [part for part in top if isinstance(part, Sum)]
        if repeats:
            self.heads = repeats[0].operands[0].size
            self.width = root.size // self.heads
        elif sums:
            self.heads, self.width = root.size, sums[0].operands[0].size // root.size
        else:
            self.heads, self.width = 1, root.size
        message = self.lower(root)
        self._message = message if reads(message) else message + self.number(0.0)

    def program(self, domain: Domain, reduce: str) -> Program:
        return _program(self._message, domain, reduce)

    def run(self, program: Program, dtype: torch.dtype, more: Mapping[str, Tensor] | None = None) -> Tensor:
        """The result of a program that reads this term's tensors, and perhaps `more`."""
        topology, given = self._route.topology, {**self.tensors, **(more or {})}
        tensors = {read.name: given[read.name] for read in program.inputs}
        width = self.width if any(read.wide for read in program.inputs) else 1
        task = launch.task_for(program, topology, tensors, dtype, width)
        with decisions.calling(self._route.caller), torch.no_grad():
            if watcher := active_transform():
                return launch.run_reference(task, topology, tensors, watcher)
            return launch.run(task, topology, tensors)

    def as_rows(self, out: Tensor) -> Tensor:
        """A program's result, with a column for each of the term's."""
        flat = out.view(len(out), self.heads * (self.width if self._message.wide else 1))
        return flat if flat.shape[1] == self._size else flat.repeat_interleave(self._size // flat.shape[1], 1)

    def lower(self, term: Term) -> Expr:
        term = current(term)
        if term not in self._lowered:
            expr = self._lower(term)
            if term.dtype not in (None, torch.float64, self._dtype):
                expr = Round(expr, DTYPES[term.dtype])
            self._lowered[term] = expr
        return self._lowered[term]

    def _lower(self, term: Term) -> Expr:
        if isinstance(term, Number):
            return Const(term.value) if str(term.value) in ("0.0", "1.0") else self.number(term.value)
        if isinstance(term, Leaf):
            return self._read(term)
        if isinstance(term, Mask):
            return self._read_bits(term)
        if isinstance(term, Map):
            operands = tuple(map(self.lower, term.operands))
            return operands[0] if term.op == "copy" else Apply(term.op, operands)
        first = term.operands[0]
        if isinstance(term, Repeat) and first.size in (1, self.heads):
            return self.lower(first)
        if isinstance(term, Sum) and (term.size, first.size) == (self.heads, self.heads * self.width):
            inner = self.lower(first)
            return FeatureSum(inner) if inner.wide else inner * self.number(self.width) + ZERO
        if isinstance(term, Cat) and term.size > NARROW:
            return self.lower(overlaid(term))
        return self.lower(settle(self._route, term))

    def number(self, value: float) -> Expr:
        """As an input, since a constant would compile a new kernel for each value of a schedule."""
        return self._read(
            leaf(Domain.SHARED, torch.full((1, 1), value, dtype=self._dtype, device=self._route.device))
        )

    def _read_bits(self, term: Mask) -> Expr:
        if term.size in (1, self.heads):
            bits = bit_masks.unpack(bit_masks.select(term.words, term.positions, 1), term.size)
            return self._read(leaf(Domain.EDGE, bits.to(self._dtype)))
        words = bit_masks.select(term.words, term.positions, self.heads)
        name = f"t{len(self.tensors)}"
        self.tensors[name] = words.unflatten(1, (self.heads, -1)) if self.heads > 1 else words
        return Input(name, Domain.EDGE)

    def _read(self, term: Leaf) -> Expr:
        tensor, wide = term.tensor.to(self._route.device), term.size not in (1, self.heads)
        if term.domain in (Domain.SOURCE, Domain.TARGET):
            tensor = with_rows(tensor, self._route.rows(term.domain))
        if self.heads > 1:
            tensor = tensor.unflatten(1, (self.heads, self.width)) if wide else tensor.expand(-1, self.heads)
        elif not wide:
            tensor = tensor[:, 0]
        name = f"t{len(self.tensors)}"
        self.tensors[name] = tensor[0] if term.domain is Domain.SHARED else tensor
        return Input(name, term.domain, wide)
