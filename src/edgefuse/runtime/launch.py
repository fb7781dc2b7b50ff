"""Checks a program's tensors against the graph, and launches it on the back end that suits them."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from edgefuse.backends import reference
from edgefuse.core import decisions, internals, settings, watch
from edgefuse.core.decisions import Cause, Choice, KernelKey
from edgefuse.core.errors import CompileError
from edgefuse.graph.devices import is_gpu
from edgefuse.graph.topology import Topology
from edgefuse.ir.cost import cost
from edgefuse.ir.expressions import Domain
from edgefuse.ir.program import BITS, Program, Task
from edgefuse.jit.launch import thread_count
from edgefuse.runtime import cpu, gpu, hubs
from edgefuse.tuning import tuner

DTYPES = {getattr(torch, name): name for name in ("float32", "float64", "bfloat16", "float16")}
_STORED = DTYPES | {getattr(torch, BITS): BITS}
_CPU = torch.device("cpu")


def typed(
    program: Program, tensors: Mapping[str, Tensor], dtype: torch.dtype, width: int | None = None
) -> Task:
    """A program that reads a mask needs `width`, which the mask's shape does not tell."""
    if width is None:
        width = next((int(tensors[read.name].shape[-1]) for read in program.inputs if read.wide), 1)
    first = program.inputs[0]
    between = tensors[first.name].shape[first.domain is not Domain.SHARED :][: -1 if first.wide else None]
    dtypes = tuple(_STORED[tensors[read.name].dtype] for read in program.inputs)
    return Task(program, width, dtypes, _STORED[dtype], int(between[0]) if between else None)


def task_for(
    program: Program,
    topology: Topology,
    tensors: Mapping[str, Tensor],
    dtype: torch.dtype,
    width: int | None = None,
) -> Task:
    task = typed(program, tensors, dtype, width)
    check_shapes(task, topology, tensors)
    return task


def check_shapes(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> None:
    """The last check before generated code: every tensor has a row for each index that can reach it."""
    rows = {
        Domain.SOURCE: topology.num_sources,
        Domain.TARGET: topology.num_targets,
        Domain.EDGE: topology.num_edges,
    }
    for read, dtype in zip(task.program.inputs, task.dtypes, strict=True):
        row = task.row_shape(read.wide, dtype)
        expected = [*row] if read.domain is Domain.SHARED else [rows[read.domain], *row]
        if list(tensors[read.name].shape) != expected:
            raise ValueError(
                f"{read.name} must have shape {expected}, but has {list(tensors[read.name].shape)}"
            )


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    """The task's result, outside autograd."""
    if (recorder := watch.recorder.get()) is not None and not recorder.paused:
        return recorder.record_kernel(task, topology, tensors, lambda: run(task, topology, tensors))
    backend = settings.backend()
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_cpu), _CPU)
    if backend == "reference":
        return run_reference(task, topology, tensors, "EDGEFUSE_BACKEND is reference", Cause.BACKEND_SETTING)
    if device is not _CPU and (backend == "cpu" or (backend == "triton" and not is_gpu(device))):
        raise RuntimeError(
            f"EDGEFUSE_BACKEND is {backend}, but the tensors are on another device; move them or unset it"
        )
    if backend == "triton" or is_gpu(device):
        outcome = gpu.run(task, topology, tensors, device)
        return outcome if isinstance(outcome, Tensor) else run_reference(task, topology, tensors, outcome)
    if device is not _CPU:
        return run_reference(task, topology, tensors, f"there are no kernels for {device.type}")
    started = time.perf_counter()
    try:
        out = (hubs.run if hubs.split_for(task, topology) else tuner.run)(task, topology, tensors)
    except CompileError as error:
        if backend == "cpu":
            raise
        cpu.warn_of(error)
        if caller := decisions.current():  # a layer finishes this call in plain torch, and then runs stock
            caller.compile_failure = f"compiling failed: {error}"
        return run_reference(task, topology, tensors, "compiling failed", Cause.COMPILE_FAILURE)
    for hook in watch.after_kernel:
        hook(task, topology, tensors, out)
    if settings.debugging(settings.TIMINGS):
        seconds = time.perf_counter() - started
        counts = cost(task, topology.num_sources, topology.num_targets, topology.num_edges)
        rates = f"{counts.flops / seconds / 1e9:.1f} GFLOP/s, {counts.bytes / seconds / 1e9:.1f} GB/s"
        settings.debug(settings.TIMINGS, f"{task.name}, width {task.width}: {seconds * 1e3:.2f} ms, {rates}")
    return out


def run_reference(
    task: Task, topology: Topology, tensors: Mapping[str, Tensor], reason: str, cause: Cause | None = None
) -> Tensor:
    if caller := decisions.current():
        caller.detour = reason
        caller.detour_cause = cause
        caller.choices[KernelKey(task.name, task.width, task.result, thread_count())] = Choice(
            "reference", reason
        )
    with internals.without_subclass_functions():  # or its gathers would be lazy
        return reference.run(task, topology, tensors)
