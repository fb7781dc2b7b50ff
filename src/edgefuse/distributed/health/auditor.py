"""Checks each aggregation for silent corruption as it runs. `ProcessGroup` installs an `Auditor` round each call."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu.runner import is_small
from edgefuse.core import decisions, internals
from edgefuse.core.errors import CompileError
from edgefuse.distributed.health import checksums
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import Task
from edgefuse.runtime import gradients, hubs, launch

_SAMPLES = 16  # of each graph, which are used in turn
_SAMPLED_ROWS = 24
_SAMPLED_EDGES = 1024
_SHARE_OF_TIME = 0.015  # for sampled rows
_MAX_RELATIVE_ERROR = 1e-2  # against float64
_OUTLIER_FACTOR = 4  # over the largest value of the last call


class WrongResult(BaseException):
    def __init__(self, evidence: dict[str, Any]) -> None:
        self.evidence = evidence


@dataclass(frozen=True)
class _Sample:
    """Some rows with all their edges, as a graph of its own. The numbering keeps the order of summation."""

    topology: Topology
    ids: dict[Domain, Tensor]

    @property
    def nbytes(self) -> int:
        return self.topology.nbytes + sum(each.nbytes for each in self.ids.values())


def _random_rows(topology: Topology, reverse: bool, seed: int) -> np.ndarray:
    rows = topology.rows(reverse)
    count = min(rows.num_rows, _SAMPLED_ROWS)
    chosen = np.random.default_rng(seed).choice(rows.num_rows, count, replace=False)
    lengths = rows.pointers[chosen + 1] - rows.pointers[chosen]
    is_short = lengths <= _SAMPLED_EDGES
    return np.sort(chosen[is_short & ((lengths * is_short).cumsum() <= _SAMPLED_EDGES)])


def _sample(topology: Topology, reverse: bool, chosen: np.ndarray) -> _Sample:
    rows = topology.rows(reverse)
    spans = [np.arange(rows.pointers[row], rows.pointers[row + 1]) for row in chosen]
    positions = np.concatenate([np.empty(0, np.int64), *spans])
    neighbours, columns = np.unique(rows.columns[positions], return_inverse=True)
    own_rows = np.repeat(np.arange(len(chosen)), list(map(len, spans)))
    ends = (own_rows, columns) if reverse else (columns, own_rows)
    nodes = (chosen, neighbours) if reverse else (neighbours, chosen)
    edges = positions if rows.ids is None else rows.ids[positions]
    ids = {Domain.SOURCE: nodes[0], Domain.TARGET: nodes[1], Domain.EDGE: edges}
    tensors = {domain: torch.from_numpy(each).long() for domain, each in ids.items()}
    return _Sample(Topology(*ends, *map(len, nodes)), tensors)


def _results(task: Task, topology: Topology, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    homes = gradients.side_outputs(task, topology, next(iter(inputs.values())))
    return [launch.run(task, topology, {**inputs, **homes}), *homes.values()]


def _is_same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


class Auditor:
    """Linear sums get a checksum. Other programs have sampled rows computed again, which must give the same bits."""

    def __init__(self) -> None:
        self._is_busy = False
        self._calls: Counter[object] = Counter()
        self._largest: dict[object, float] = {}
        self._next_sample: dict[object, float] = {}

    def __call__(self, task: Task, topology: Topology, tensors: Mapping[str, Tensor], out: Tensor) -> None:
        if self._is_busy or not (out.numel() and topology.num_edges):
            return
        self._is_busy = True
        try:
            with decisions.unlogged(), torch.no_grad(), internals.without_torch_functions():
                self._check(task, topology, tensors, out)
        except CompileError:
            pass
        finally:
            self._is_busy = False

    def _check(self, task: Task, topology: Topology, tensors: Mapping[str, Tensor], out: Tensor) -> None:
        inputs = {read.name: tensors[read.name] for read in task.program.inputs}
        results = [out, *(tensors[read.name] for read in task.program.side_outputs)]
        if is_small(task, topology):  # all of it again costs less than choosing some
            if not all(map(_is_same, results, _results(task, topology, inputs))):
                raise WrongResult({"check": "all rows", "kernel": task.name})
        elif (excess := checksums.excess(task, topology, tensors, out)) is None:
            self._recompute_rows(task, topology, inputs, results)
        elif excess > 1 and _is_wrong(task, topology, inputs, out):
            rounded = float(f"{min(excess, 1e300):.3g}")
            raise WrongResult({"check": "checksum", "kernel": task.name, "over its bound": rounded})

    def _recompute_rows(
        self, task: Task, topology: Topology, inputs: dict[str, Tensor], results: list[Tensor]
    ) -> None:
        reverse = task.program.domain is Domain.SOURCE
        if (row := self._outlier(task, topology, results[0])) is not None:
            _compare(task, _sample(topology, reverse, np.array([row])), inputs, results, "largest row")
        if (started := time.perf_counter()) < self._next_sample.get(task, 0):
            return
        self._calls[task] += 1
        turn = self._calls[task] % _SAMPLES
        sample = topology.memo.once(
            ("sample", reverse, turn),
            lambda: _sample(topology, reverse, _random_rows(topology, reverse, turn)),
        )
        _compare(task, sample, inputs, results, "sampled rows")
        taken = min(time.perf_counter() - started, 3e-3)  # more is compiling
        self._next_sample[task] = started + taken * min(len(self._calls), 64) / _SHARE_OF_TIME

    def _outlier(self, task: Task, topology: Topology, out: Tensor) -> int | None:
        """The row of the largest value, if that has leapt since the last call. Such errors do the most harm."""
        if task.program.domain is Domain.EDGE:
            return None
        low, high = map(float, out.aminmax())
        before = self._largest.get((task, id(topology)), 0.0)
        if len(self._largest) > 1024:
            self._largest.clear()
        self._largest[task, id(topology)] = largest = max(high, -low)
        if largest <= _OUTLIER_FACTOR * before < math.inf:
            return None
        row = int(out.abs().argmax()) // out[0].numel()
        pointers = topology.rows(task.program.domain is Domain.SOURCE).pointers
        is_hub = pointers[row + 1] - pointers[row] > hubs.MIN_HUB_EDGES  # which is summed in pieces
        return None if is_hub else row


def _compare(
    task: Task, sample: _Sample, inputs: dict[str, Tensor], results: list[Tensor], check: str
) -> None:
    ids = {read.name: sample.ids.get(read.domain) for read in task.program.inputs}  # None if it is shared
    few = {name: t if ids[name] is None else t[ids[name]] for name, t in inputs.items()}
    for first, second in zip(results, _results(task, sample.topology, few), strict=True):
        if not _is_same(first[sample.ids[task.program.domain]], second):
            raise WrongResult({"check": check, "kernel": task.name})


def _is_wrong(task: Task, topology: Topology, inputs: dict[str, Tensor], out: Tensor) -> bool:
    """A transient fault gives other bits the second time. A permanent one is far from the result in float64."""
    if not _is_same(out, _results(task, topology, inputs)[0]):
        return True
    exact = _results(replace(task, result="float64"), topology, inputs)[0]
    return not bool((out - exact).abs().max() <= _MAX_RELATIVE_ERROR * exact.abs().max())
