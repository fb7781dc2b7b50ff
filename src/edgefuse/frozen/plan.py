"""`Plan`: what users hold."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import GraphError
from edgefuse.frozen import consistency, file, text
from edgefuse.frozen.dynamic.graph import DynamicGraph
from edgefuse.frozen.dynamic.plan import DynamicPlan
from edgefuse.frozen.features import checked_features
from edgefuse.frozen.results import unflatten
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.sharded.cut import Cut
from edgefuse.frozen.sharded.graph import ShareGraph
from edgefuse.frozen.sharded.split import SplitPlan, share_path
from edgefuse.frozen.sharded.worker import DEFAULT_TIMEOUT_SECONDS, PlanShare, started
from edgefuse.frozen.stages import Arena, Stages
from edgefuse.frozen.steps import PlanGraph, row_count
from edgefuse.frozen.subsets import SubsetRun
from edgefuse.graph.indices import as_array, as_integers
from edgefuse.graph.layouts import address
from edgefuse.ir.primitives import MatMul
from edgefuse.jit.launch import thread_count

if TYPE_CHECKING:
    from edgefuse.frozen.latency import Benchmark, Estimate


class Plan:
    """A frozen model. It comes from `freeze` or `load_plan`, and never changes."""

    def __init__(self, graph: PlanGraph) -> None:
        consistency.check(graph)
        self._graph = graph
        self._full_run = FullRun(Stages(graph))
        self._full_run.runner(thread_count())

    def __call__(self, x: Tensor, *, nodes: Any = None) -> Any:
        """The model's result for `x`, in new tensors with no gradient.

        With `nodes`, a list of rows or a mask, it is `plan(x)[nodes]`, and only what those depend on is computed.
        Several results must then all have the same rows.
        """
        x = checked_features(x, self._graph.input_shape, "freeze again for another graph or width")
        return unflatten(
            self._graph.tree, self._full_run.run(x) if nodes is None else self._run_subset(x, nodes)
        )

    @functools.cached_property
    def _subsets(self) -> SubsetRun:
        return SubsetRun(self._graph)

    def _run_subset(self, x: Tensor, nodes: Any) -> list[Tensor]:
        results = self._graph.results
        shapes = self._graph.output_shapes
        count = row_count(results[0])
        for result, shape in zip(results, shapes, strict=True):
            if shape[:1] != (count,) or row_count(result) != count:
                raise ValueError(f"nodes picks rows, but the result has shape {list(shape)}")
        if isinstance(nodes, slice | set) or getattr(nodes, "dtype", None) is torch.uint8:
            kind = getattr(nodes, "dtype", type(nodes).__name__)
            raise TypeError(f"nodes must be a list or tensor of ids, or a bool mask, but is {kind}")
        given = (
            as_array(nodes) if type(nodes) is Tensor and nodes.dtype in (torch.bool, torch.int64) else nodes
        )
        given = given if isinstance(given, Tensor) else np.asarray(given)
        if isinstance(given, np.ndarray) and given.dtype == bool:
            if given.shape != (count,):
                raise ValueError(f"a mask of nodes must have shape [{count}], but has {list(given.shape)}")
            given = np.flatnonzero(given)
        ids = as_integers(given, "nodes")
        listed = np.empty(ids.size + 1, np.int64)  # a copy, so that what is checked is what is read
        listed[0] = ids.size
        listed[1:] = ids.reshape(-1)
        if len(bad := np.flatnonzero(listed[1:].view(np.uint64) >= count)):
            raise GraphError(
                f"nodes holds {ids.flat[bad[0]]}, but the result has {count} rows, numbered from 0"
            )
        widths = [each.width for each in results]
        out = torch.empty(
            (*ids.shape, *(shapes[0][1:] if len(results) == 1 else [sum(widths)])),
            dtype=torch.float32,
            device="cpu",
        )
        if ids.size:
            self._subsets.runner(thread_count(), ids.size).run(x.data_ptr(), out.data_ptr(), address(listed))
        if len(results) == 1:
            return [out]
        parts = zip(out.split(widths, -1), shapes, strict=True)
        return [part.contiguous().view((*ids.shape, *shape[1:])) for part, shape in parts]

    def estimate(self) -> Estimate:
        """The latency of a call on the current number of threads, without running it.

        On a machine with no profile yet, the first estimate measures one, which takes about half a minute.
        """
        from edgefuse.frozen import latency

        return latency.estimate(self._full_run, thread_count())

    def benchmark(self, x: Tensor | None = None, *, runs: int = 1000, nodes: Any = None) -> Benchmark:
        """Times calls one after another, and drops none. By default `x` is random, and as sparse as at freezing."""
        from edgefuse.frozen import latency

        if x is None:
            values = np.random.default_rng(0).random(self._graph.input_shape, np.float32)
            values *= values < min(
                (step.density for step in self._graph.steps if isinstance(step, MatMul)), default=1
            )
            x = torch.from_numpy(values).clone()
        return latency.benchmark(
            lambda: self(x, nodes=nodes), runs, self._full_run.threads_of(thread_count())
        )

    def timeline(self, path: str | os.PathLike[str]) -> None:
        """Draws each thread's predicted work and the arena, as .png, .svg or .pdf."""
        from edgefuse.frozen import picture

        stages = self._full_run.stages
        picture.save(path, self._graph, Arena(stages.buffers, stages.arena_bytes), self.estimate())

    def split(self, workers: int) -> SplitPlan:
        """Cuts the plan along a partition of its graph, to save a share for each worker or to predict their latency."""
        if type(workers) is not int or not 1 <= workers <= self._graph.input_shape[0]:
            raise ValueError(f"workers must be a whole number from 1 to the rows of x, but is {workers!r}")
        return SplitPlan(self._cut(workers))

    def shard(self, *, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> PlanShare:
        """This worker's share, if every worker under `torchrun` has the whole plan and calls this.

        A worker that takes `timeout` seconds to answer in an exchange counts as lost.
        """
        return started(lambda worker, workers: self._cut(workers).share(worker), timeout)

    def _cut(self, workers: int) -> Cut:
        return Cut(self._graph, workers, file.digest_of(self._graph))

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, which holds the weights and the graph. It is replaced whole or not at all."""
        file.save(self._graph, Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (file.to_bytes(self._graph), "the pickled plan")

    def __repr__(self) -> str:
        return text.describe(self._full_run, self._graph, thread_count())


def _graph_in(data: bytes, name: str) -> PlanGraph | DynamicGraph:
    try:
        return file.from_bytes(data)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def _from_bytes(data: bytes, name: str) -> Plan | DynamicPlan:
    """Pickled plans name this function, so it cannot move."""
    graph = _graph_in(data, name)
    if isinstance(graph, ShareGraph):
        raise ValueError(f"{name} is one worker's share; give load_plan its folder, under torchrun")
    return Plan(graph) if isinstance(graph, PlanGraph) else DynamicPlan(graph)


def load_plan(path: str | os.PathLike[str], *, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> Any:
    """The `Plan` or `DynamicPlan` that `save` wrote, compiled for this CPU. It needs neither the model nor PyG.

    From the folder of a `SplitPlan` it gives this worker's `PlanShare`, with `timeout` as for `Plan.shard`. A
    damaged or inconsistent file is a ValueError.
    """
    if not Path(path).is_dir():
        return _from_bytes(Path(path).read_bytes(), str(path))
    return started(functools.partial(_share_in, path), timeout)


def _share_in(folder: str | os.PathLike[str], worker: int, workers: int) -> ShareGraph:
    own = share_path(folder, worker, workers)
    if not own.exists():
        raise FileNotFoundError(
            f"{own} is missing; start as many workers as the plan was split for, or split it again"
        )
    graph = _graph_in(own.read_bytes(), str(own))
    if not (isinstance(graph, ShareGraph) and (graph.worker, graph.workers) == (worker, workers)):
        raise ValueError(f"{own} is not the share of worker {worker} of {workers}")
    return graph
