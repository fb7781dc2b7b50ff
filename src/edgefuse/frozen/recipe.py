"""What a plan computes. This decides its bits; how it is scheduled on one machine does not."""

from dataclasses import dataclass, field, replace

import numpy as np

from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Program

INPUT = 0  # the value that x is
KINDS = ("product", "map", "peak", "sparse", "join")


@dataclass(frozen=True)
class Slice:
    """Some columns of a value, which is a float32 matrix."""

    value: int
    start: int
    width: int


@dataclass(frozen=True)
class Step:
    """It fills the value `out`. Its program reads input i under the name str(i).

    product: the inputs but the last, side by side, times the last, whose final row is the bias.
    map: its program's message on each row. A row that all share is read as SHARED, and others as TARGET.
    peak: the largest feature of each head of its one input.
    sparse: its program on a graph.
    join: the inputs side by side.
    """

    kind: str
    out: int
    inputs: tuple[Slice, ...]
    label: str = ""
    module: str = ""
    program: Program | None = None
    heads: int = 1
    width: int = 1  # of a head
    graph: int | None = None
    density: float = 1.0  # below 1, a product skips zeros and expects this share of others

    def reads(self) -> list[tuple[Slice, Input]]:
        """Each input, with where its rows are read."""
        if self.program is not None:
            return [(self.inputs[int(read.name)], read) for read in self.program.inputs]
        domains = [Domain.TARGET] * len(self.inputs)
        domains[-1] = Domain.SHARED if self.kind == "product" else Domain.TARGET
        return [
            (each, Input(str(at), domain))
            for at, (each, domain) in enumerate(zip(self.inputs, domains, strict=True))
        ]

    @property
    def keeps_edges(self) -> bool:
        return self.kind == "sparse" and self.program is not None and self.program.domain is Domain.EDGE


@dataclass
class Recipe:
    input_shape: tuple[int, ...]
    shapes: list[tuple[int, int]]  # of each value
    constants: dict[int, np.ndarray] = field(default_factory=dict)
    graphs: list[Topology] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # the last one's value is the result
    output_shape: tuple[int, ...] = ()

    def new_value(self, rows: int, width: int) -> int:
        self.shapes.append((rows, width))
        return len(self.shapes) - 1

    def new_constant(self, matrix: np.ndarray) -> Slice:
        value = self.new_value(*matrix.shape)
        self.constants[value] = np.array(matrix, np.float32, order="C")
        return self.whole(value)

    def whole(self, value: int) -> Slice:
        return Slice(value, 0, self.shapes[value][1])

    def rows_of(self, step: Step) -> int:
        """Those that its loop runs over."""
        return self.shapes[step.out][0] if step.graph is None else self.graphs[step.graph].num_targets

    def compacted(self) -> "Recipe":
        """Without what the result does not depend on, and numbered in order of use."""
        needed, steps = {self.steps[-1].out}, list[Step]()
        for step in reversed(self.steps):
            if step.out in needed:
                steps.insert(0, step)
                needed |= {each.value for each in step.inputs}
        used = [
            INPUT,
            *(value for step in steps for value in (*(each.value for each in step.inputs), step.out)),
        ]
        values = {old: new for new, old in enumerate(dict.fromkeys(used))}
        graphs = {
            old: new for new, old in enumerate(dict.fromkeys(s.graph for s in steps if s.graph is not None))
        }
        return Recipe(
            self.input_shape,
            [self.shapes[old] for old in values],
            {new: self.constants[old] for old, new in values.items() if old in self.constants},
            [self.graphs[old] for old in graphs],
            [
                replace(
                    step,
                    out=values[step.out],
                    inputs=tuple(replace(each, value=values[each.value]) for each in step.inputs),
                    graph=None if step.graph is None else graphs[step.graph],
                )
                for step in steps
            ],
            self.output_shape,
        )
