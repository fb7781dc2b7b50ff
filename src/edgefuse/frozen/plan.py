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
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frozen import consistency, file, text
from edgefuse.frozen.dynamic.plan import DynamicPlan
from edgefuse.frozen.results import unflatten
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.saving import Saved
from edgefuse.frozen.stages import Arena, Stages
from edgefuse.frozen.steps import PlanGraph, row_count
from edgefuse.frozen.subsets import SubsetRun
from edgefuse.graph.indices import as_array, as_integers
from edgefuse.graph.layouts import address
from edgefuse.ir.primitives import MatMul
from edgefuse.jit.launch import thread_count
from edgefuse.runtime.torch_state import holds_plain_values

if TYPE_CHECKING:
    from edgefuse.frozen.latency import Benchmark, Estimate


class Plan(Saved):
    """A frozen model. It comes from `freeze` or `load_plan`, and never changes."""

    _graph: PlanGraph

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
        if not (_is_ready_for_kernels(x) and x.shape == self._graph.input_shape):
            x = self._checked(x)
        return unflatten(
            self._graph.tree, self._full_run.run(x) if nodes is None else self._run_subset(x, nodes)
        )

    def _checked(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor) and hasattr(x, "edge_index"):
            raise TypeError("the plan holds its own graph, and takes only the features: pass data.x")
        x = for_reading(x)
        if not isinstance(x, Tensor) or not holds_plain_values(x):
            raise TypeError(
                f"x must be a dense tensor, but is {x.layout if type(x) is Tensor else type(x).__name__}"
            )
        if x.dtype != torch.float32 or not x.is_cpu:
            raise TypeError(
                f"the plan takes float32 on the CPU, but x is {x.dtype} on {x.device}; use x.float().cpu()"
            )
        if x.shape != self._graph.input_shape:
            raise ValueError(
                f"the plan was frozen for x of shape {list(self._graph.input_shape)}, but x has {list(x.shape)}; "
                "freeze again for another graph or width"
            )
        return x.detach().resolve_neg().contiguous()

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
        picture.save(path, self._graph, Arena(stages.buffers, stages.arena_bytes), self.estimate)

    def __repr__(self) -> str:
        return text.describe(self._full_run, self._graph, thread_count())


def _is_ready_for_kernels(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout is torch.strided and x.dtype is torch.float32 and x.is_cpu
    return is_plain and x.is_contiguous() and not x.is_neg() and x.data_ptr() != 0


def _from_bytes(data: bytes, name: str) -> Plan | DynamicPlan:
    """Pickled plans name this function, so it cannot move."""
    try:
        graph = file.from_bytes(data)
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    return Plan(graph) if isinstance(graph, PlanGraph) else DynamicPlan(graph)


def load_plan(path: str | os.PathLike[str]) -> Any:
    """The plan that `plan.save(path)` wrote, compiled for this CPU. It needs neither the model's source nor PyG.

    A damaged or inconsistent file is a ValueError.
    """
    return _from_bytes(Path(path).read_bytes(), str(path))
