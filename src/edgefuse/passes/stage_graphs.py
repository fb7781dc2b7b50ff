"""Lowers the outputs of a stage graph to what the stage scheduler takes. `runtime/replay.py` runs the result.

Intel's CPUs multiply subnormal numbers many times slower. So a factor that has tiny values is lifted into the normal
range by a power of two, which the product then loses again.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgefuse.ir.elementwise import absolute
from edgefuse.ir.expressions import Domain, Expr, Input, if_less, walk
from edgefuse.ir.primitives import MatMul, Outer, Scatter
from edgefuse.ir.stage import Buffer, Space
from edgefuse.ir.stage_graph import Leaf, Weight
from edgefuse.passes.stages import Result, schedule

END_SLOTS: dict[Any, int] = {Domain.SOURCE: 0, Domain.TARGET: 1}
_LIFT = 2.0**32
_SMALLEST_NORMAL = 2.0**-126


class LoweredGraph:
    """The slots of its `stage` are the two ends, its `leaves`, its packed `factors`, and then the outputs."""

    def __init__(self, outputs: tuple[Expr, ...], strides: Mapping[Expr, tuple[int, ...]]) -> None:
        self.leaves = [leaf for leaf in strides if isinstance(leaf, Leaf)]
        self.factors: dict[
            tuple[Weight, Leaf | None], Input
        ] = {}  # a weight, with the bias that is packed with it
        self._buffers: dict[Input, Buffer] = {}
        self._lowered: dict[Expr, Expr] = {}
        for leaf in self.leaves:
            space = Space.ROWS if leaf.domain is Domain.EDGE else Space.WHOLE
            stride = 0 if leaf.domain is Domain.SHARED else strides[leaf][0]
            self._lowered[leaf] = self._input(leaf, Buffer(space, stride, index=END_SLOTS.get(leaf.domain)))
        for node in walk(*outputs, without=strides):
            self._lowered[node] = self._lower(node)
        results = [Result(self._lowered[value], "float32") for value in outputs]
        self.stage = schedule(results, self._buffers, len(END_SLOTS) + len(self._buffers))

    def _input(self, value: Expr, buffer: Buffer) -> Input:
        buffer.slot = len(END_SLOTS) + len(self._buffers)
        domain = Domain.SHARED if value.domain is Domain.SHARED else Domain.EDGE
        read = Input(str(buffer.slot), domain, value.wide, value.width)
        self._buffers[read] = buffer
        return read

    def _factor(self, weight: Any, bias: Any) -> Input:
        if (weight, bias) not in self.factors:
            self.factors[weight, bias] = self._input(weight, Buffer(Space.WHOLE, 0))
        return self.factors[weight, bias]

    def _lower(self, node: Expr) -> Expr:
        if isinstance(node, MatMul):
            (x,) = node.inputs
            if not _is_tiny(x):
                return MatMul((self._lowered[x],), self._factor(node.weight, node.bias))
            product = MatMul((_lifted(self._lowered[x]),), self._factor(node.weight, None)) * (1 / _LIFT)
            return product if node.bias is None else product + self._lowered[node.bias]
        operands = tuple(self._lowered[operand] for operand in node.operands)
        if isinstance(node, Outer):
            pairs = zip(node.operands, operands, strict=True)
            operands = tuple(_lifted(new) if _is_tiny(old) else new for old, new in pairs)
        if isinstance(node, Scatter):
            return replace(node, operands=operands, indices=tuple(END_SLOTS[end] for end in node.indices))
        return node.with_operands(operands)


def scale_of(outer: Outer) -> float:
    """What the stage's sums must be multiplied by."""
    return _LIFT ** -sum(map(_is_tiny, outer.operands))


def _is_tiny(value: Expr) -> bool:
    return isinstance(value, Leaf) and value.has_tiny_values


def _lifted(x: Expr) -> Expr:
    """x * _LIFT, exactly, by products whose operands are never subnormal."""
    offset = if_less(absolute(x), _SMALLEST_NORMAL, if_less(x, 0, -_SMALLEST_NORMAL, _SMALLEST_NORMAL), 0)
    return (x + offset) * _LIFT - offset * _LIFT
