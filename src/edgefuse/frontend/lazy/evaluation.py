"""Computes the value of a lazy tensor, or its reduction to nodes, in one kernel."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends import bit_masks
from edgefuse.core import decisions
from edgefuse.frontend.lazy.edge_sets import EdgeSet
from edgefuse.ir.expressions import ONE, ZERO, Const, Domain, Expr, FeatureSum, Input, inputs_of
from edgefuse.ir.primitives import Columns, Concat, Data, Gather, Mask, MatMul, Reduce
from edgefuse.ir.program import Program
from edgefuse.passes.columns import overlaid, take
from edgefuse.passes.regions import Region
from edgefuse.runtime import launch
from edgefuse.runtime.torch_state import active_transform

NARROW = 8  # a row this short is as cheap to store as the edge's own indices and weight, give or take


def exact(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of this one are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def arithmetic(expr: Expr) -> torch.dtype:
    return getattr(torch, expr.arithmetic)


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


def evaluate(edges: EdgeSet, expr: Expr, dtype: torch.dtype) -> Tensor:
    """A new [edges, width] tensor."""
    expr = expr.materialised or expr
    if isinstance(expr, Concat):
        return torch.cat([evaluate(edges, part, dtype) for part in expr.operands], 1)
    if isinstance(expr, MatMul):
        return _materialise(edges, expr).values.to(dtype, copy=True)
    if isinstance(expr, Columns):
        whole = expr.operand.materialised or expr.operand
        cause = "an expression too long for one kernel"
        stored = whole if isinstance(whole, Data) else _materialise(edges, whole, cause)
        return evaluate(edges, take(stored, np.arange(expr.start, expr.start + expr.width)), dtype)
    if isinstance(expr, FeatureSum) and (heads := _finer_heads(expr)):
        by_head = evaluate(edges, FeatureSum(expr.operand, heads), arithmetic(expr))
        return by_head.unflatten(1, (expr.heads, -1)).sum(2).to(getattr(torch, expr.dtype)).to(dtype)
    return LazyKernel(edges, Gather(expr), dtype).result()


def _finer_heads(total: FeatureSum) -> int:
    """The heads of what it sums, if each of its own spans several, as in the gradient of one weight for all; or 0."""
    heads = Region(Gather(total.operand)).heads
    return heads if total.heads < heads < total.operand.width and heads % total.heads == 0 else 0


def reduce(edges: EdgeSet, expr: Expr, end: Domain, how: str, dtype: torch.dtype) -> Tensor:
    """A new [nodes, width] tensor, with the topology's rows for that end."""
    return LazyKernel(edges, Reduce(expr, how, end), dtype).result()


def _materialise(edges: EdgeSet, expr: Expr, cause: str = "rows split into heads in two ways") -> Data:
    """Stores a value that cannot be part of the kernel around it. Later kernels, as in backward, read it too."""
    if isinstance(expr, MatMul) and isinstance(expr.weight, Data) and expr.origin:
        (operand,) = expr.inputs
        values = product(evaluate(edges, operand, arithmetic(operand)), expr.weight.values)
        cause = expr.origin.op
        width = max(expr.width, operand.width)
    else:
        values = evaluate(edges, expr, arithmetic(expr))
        width = expr.width
    if width > NARROW and not isinstance(expr, Columns):
        edges.note_materialised(cause, width)
    stored = Data(values, Domain.EDGE)
    if expr.domain is not Domain.SHARED:  # or it may be made of constants alone, which other edge sets share
        expr.store(stored)
    return stored


class LazyKernel(Region):
    """The kernel of a `Gather` or `Reduce` of a lazy value, with the tensors that it reads."""

    def __init__(self, edges: EdgeSet, root: Gather | Reduce, dtype: torch.dtype) -> None:
        super().__init__(root, arithmetic="float64" if dtype == torch.float64 else None)
        self._edges = edges
        self._dtype = dtype
        self._tensors: dict[str, Tensor] = {}
        self.program = self.kernel().program

    def result(self) -> Tensor:
        return self.as_rows(self.run(self.program, self._dtype))

    def run(self, program: Program, dtype: torch.dtype, more: Mapping[str, Tensor] | None = None) -> Tensor:
        """The result of a program that reads this kernel's tensors, and perhaps `more`."""
        topology = self._edges.topology
        given = {**self._tensors, **(more or {})}
        tensors = {read.name: given[read.name] for read in program.inputs}
        width = self.head_width if any(read.wide for read in program.inputs) else 1
        task = launch.task_for(program, topology, tensors, dtype, width)
        with decisions.calling(self._edges.caller), torch.no_grad():
            if watcher := active_transform():
                return launch.run_reference(task, topology, tensors, watcher)
            return launch.run(task, topology, tensors)

    def as_rows(self, out: Tensor) -> Tensor:
        """The program's result, with a column for each of the root's."""
        flat = out.view(len(out), self.heads * (self.head_width if self.program.wide else 1))
        repeats = self.root.width // flat.shape[1]
        return flat if repeats == 1 else flat.repeat_interleave(repeats, 1)

    def message(self) -> Expr:
        message = super().message()
        return message if self._tensors else message + self._number(0.0)  # a program needs an input

    def name(self, root: Expr, message: Expr) -> str:
        action = f"{root.how} to {root.end.value}" if isinstance(root, Reduce) else "on edges"
        return f"message of {len(inputs_of(message))} tensors, {action}"

    def constant(self, number: Const) -> Expr:
        """Most are inputs, since a constant would compile a new kernel for each value of a schedule."""
        return number if number in (ZERO, ONE) else self._number(number.value)

    def _number(self, value: float) -> Expr:
        values = torch.full((1, 1), value, dtype=getattr(torch, self.arithmetic), device=self._edges.device)
        return self.operand(Data(values, Domain.SHARED))

    def operand(self, expr: Expr) -> Expr:
        if isinstance(expr, Concat) and expr.width > NARROW:
            return self.lower(overlaid(expr))
        if isinstance(expr, Mask) and expr.width in (1, self.heads):
            bits = bit_masks.unpack(bit_masks.select(expr.words, expr.positions, 1), expr.width)
            expr = Data(bits.to(getattr(torch, self.arithmetic)), Domain.EDGE)
        stored = expr if isinstance(expr, Data | Mask) else _materialise(self._edges, expr)
        read = super().operand(stored)
        assert isinstance(read, Input)
        self._tensors[read.name] = (
            self._words(stored) if isinstance(stored, Mask) else self._rows(stored, read)
        )
        return read

    def _words(self, mask: Mask) -> Tensor:
        words = bit_masks.select(mask.words, mask.positions, self.heads)
        return words.unflatten(1, (self.heads, -1)) if self.heads > 1 else words

    def _rows(self, data: Data, read: Input) -> Tensor:
        tensor = data.values.to(self._edges.device)
        if read.domain in (Domain.SOURCE, Domain.TARGET):
            tensor = with_rows(tensor, self._edges.nodes(read.domain))
        if self.heads > 1:
            tensor = tensor.unflatten(1, (self.heads, -1)) if read.wide else tensor.expand(-1, self.heads)
        elif not read.wide:
            tensor = tensor[:, 0]
        return tensor[0] if read.domain is Domain.SHARED else tensor
