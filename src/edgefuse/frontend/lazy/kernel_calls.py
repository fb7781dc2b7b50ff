"""A deferred kernel's inputs, and its forward and backward passes over any subset of its targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends.cpu import recycling
from edgefuse.core import decisions
from edgefuse.frontend.lazy import cells, rows
from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.demand import Demand
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, from_rows, is_deferred, readable, spans_cell
from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.graph.topology import Topology
from edgefuse.ir.bounds import stays_finite
from edgefuse.ir.break_even import MAX_SHARE_OF_ROWS, layer_steps
from edgefuse.ir.derivatives import extra
from edgefuse.ir.expressions import Domain, Expr, Input
from edgefuse.ir.primitives import Data
from edgefuse.ir.program import BITS, Task
from edgefuse.passes.support import support
from edgefuse.runtime import autograd, launch
from edgefuse.runtime.gradients import SOFTMAX_RESULT, Backward, Ties, saved_inputs, side_outputs
from edgefuse.runtime.torch_state import unwatched


@dataclass(frozen=True)
class _Operand:
    """A kernel's input as it was at the call."""

    value: Cell | Tensor
    row_shape: torch.Size

    def on(self, subset: RowIndex | None) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value if subset is None else subsets.taken(self.value, subset)
        cell = self.value
        found = (
            cell.store()
            if subset is None
            else rows.computed(cell.row_set, cell.current(), subset, cell.dtype)
        )
        return found.view(len(found), *self.row_shape)


class _Part:
    """The edges into a subset of the targets, or into all of them."""

    def __init__(self, whole: Topology, targets: RowIndex | None) -> None:
        self.graph = None if targets is None else subsets.subgraph(whole, targets, MAX_SHARE_OF_ROWS)
        self.topology = whole if self.graph is None else self.graph.topology
        self.nodes = {Domain.SOURCE: self.graph.sources if self.graph else None, Domain.TARGET: targets}

    def read(self, operand: _Operand, domain: Domain) -> Tensor:
        if domain is Domain.EDGE and self.graph is not None:
            return operand.on(None).index_select(0, self.graph.edges)
        return operand.on(self.nodes.get(domain))


class KernelCall:
    """What a `KernelResult` computes its rows from."""

    def __init__(
        self, task: Task, topology: Topology, demand: Demand, ties: Ties, inputs: Sequence[Tensor]
    ) -> None:
        self.task = task
        self.topology = topology
        self.demand = demand
        self.ties = ties
        self.caller = decisions.current()
        self.operands = {
            read: _Operand(each.cell if isinstance(each, Lazy) else each.detach(), each.shape[1:])
            for read, each in zip(task.program.inputs, inputs, strict=True)
        }
        # Backward finds the winners of a max by comparing, so it must read the very rows that forward read.
        self._keeps_inputs = task.program.reduce != "sum" and any(each.requires_grad for each in inputs)
        self._kept: dict[RowIndex | None, dict[str, Tensor]] = {}  # for backward, by the targets

    def values(self) -> list[Expr]:
        """The inputs, as far as it matters whether they are finite."""
        found = (operand.value for operand in self.operands.values())
        return [
            each.current() if isinstance(each, Cell) else Data(each.reshape(-1, 1), Domain.EDGE)
            for each in found
            if each.dtype != getattr(torch, BITS)
        ]

    @contextmanager
    def _working_on(self, targets: RowIndex | None) -> Iterator[_Part]:
        with cells.lock, unwatched(), decisions.calling(self.caller):
            part = _Part(self.topology, targets)
            self.demand.add_work(self._share_of_work(part, targets))
            yield part

    def _share_of_work(self, part: _Part, targets: RowIndex | None) -> float:
        """A subset that recurs is cut out only once, and a prefix is a slice."""
        width = self.task.width * self.task.head_count
        edges = part.topology.num_edges
        is_cut = targets is not None and not targets.is_prefix and self.demand.is_new(targets)
        steps = layer_steps(edges, part.topology.num_targets, width, edges * is_cut)
        return steps / layer_steps(self.topology.num_edges, self.topology.num_targets, width)

    def _tensors(self, part: _Part, reads: Sequence[Input]) -> dict[str, Tensor]:
        """Sources come first. They include the targets, whose rows are then found among theirs."""
        in_order = sorted(reads, key=lambda read: read.domain is not Domain.SOURCE)
        return {read.name: part.read(self.operands[read], read.domain) for read in in_order}

    def _read_through(self, part: _Part) -> tuple[Topology, dict[str, Tensor]]:
        """If the sources' rows are a gather, such as a batch's features, the kernel reads its table instead."""
        reads = [read for read in self.operands if read.domain is Domain.SOURCE]
        operand = self.operands[reads[0]] if len(reads) == 1 else None
        gather = operand.value.current() if operand and isinstance(operand.value, Cell) else None
        if not (operand and isinstance(gather, Data) and gather.index and gather.dtype == "float32"):
            return part.topology, {}
        sources = part.nodes[Domain.SOURCE]
        index = gather.index if sources is None else subsets.composed(gather.index, sources)
        table = gather.values.unflatten(1, operand.row_shape) if operand.row_shape else gather.values[:, 0]
        return subsets.through(part.topology, index, len(table)), {reads[0].name: table}

    def rows(self, targets: RowIndex | None) -> Tensor:
        """A matrix of the result's rows in this subset, or of all."""
        with self._working_on(targets) as part:
            topology, tensors = (part.topology, {}) if self._keeps_inputs else self._read_through(part)
            tensors |= self._tensors(part, [read for read in self.operands if read.name not in tensors])
            launch.check_shapes(self.task, topology, tensors)
            statistics = side_outputs(self.task, topology, next(iter(tensors.values())))
            out = launch.run(self.task, topology, tensors | statistics)
            if statistics:
                self._kept[targets] = statistics | {SOFTMAX_RESULT: out}
            elif self._keeps_inputs:
                self._kept[targets] = tensors | {extra(self.task.program, "result").name: out}
            return out.view(len(out), -1)

    def gradients(self, gradient: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        """They are lazy if `gradient` is, and then only its rows that are not zero are visited."""
        program = self.task.program
        reads = tuple(read for read, is_wanted in zip(program.inputs, wanted, strict=True) if is_wanted)
        saved = saved_inputs(program, self.task.result, self.ties, reads)
        targets = None
        if isinstance(gradient, Lazy) and is_deferred(gradient) and spans_cell(gradient):
            targets = support(len(gradient), gradient.cell.current())
            flowing = _Operand(gradient.cell, gradient.shape[1:])
        else:
            flowing = _Operand(
                readable(gradient) if isinstance(gradient, Lazy) else gradient, gradient.shape[1:]
            )
        if targets and not all(map(stays_finite, self.values())):
            targets = None
        if (program.score is not None or self._keeps_inputs) and targets not in self._kept:
            self.rows(targets)
        self.demand.add_pass()
        with self._working_on(targets) as part:
            kept = self._kept.get(targets, {})
            tensors = self._tensors(part, [read for read in saved if read.name not in kept]) | kept
            backward = Backward(self.task, part.topology, self.ties, autograd.run_in_backward)
            found = backward(tensors, wanted, flowing.on(targets))
            return [
                None if each is None else self._whole(each, read, part, isinstance(flowing.value, Cell))
                for read, each in zip(program.inputs, found, strict=True)
            ]

    def _whole(self, gradient: Tensor, read: Input, part: _Part, may_be_lazy: bool) -> Tensor:
        """An input's gradient, from that of the rows which the part reads."""
        value = self.operands[read].value
        subset = part.nodes.get(read.domain)
        if isinstance(value, Cell) and may_be_lazy:
            if subset is None:
                return from_rows(gradient.contiguous())
            spread = rows.spread(Data(gradient.flatten(1), Domain.EDGE), subset, value.row_set.count)
            return from_expr(
                value.row_set.with_count(value.row_set.count), spread, gradient.shape[1:], value.dtype
            )
        if subset is not None:
            index = subset.tensor()
        elif read.domain is Domain.EDGE and part.graph is not None:
            index = part.graph.edges
        else:
            return gradient.clone() if recycling.is_lent(gradient) else gradient
        rows_in_all = len(value) if isinstance(value, Tensor) else value.row_set.count
        return gradient.new_zeros(rows_in_all, *gradient.shape[1:]).index_copy_(0, index, gradient)
