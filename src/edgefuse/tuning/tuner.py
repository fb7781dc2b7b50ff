"""The runtime's way to a kernel: runs a task on a schedule that is pinned, given by the rule, or found by a race."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu.runner import is_small
from edgefuse.backends.fields import parse_fields
from edgefuse.core import decisions, settings
from edgefuse.core.decisions import Choice
from edgefuse.graph.topology import Topology
from edgefuse.ir.program import Task
from edgefuse.jit.launch import thread_count
from edgefuse.tuning.gpu_space import GpuSpace
from edgefuse.tuning.race import Race
from edgefuse.tuning.space import Space


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    """On the CPU. Raises CompileError."""
    small = is_small(task, topology)
    return _run(task, task, lambda: Space.of(task, topology), small, topology, tensors, thread_count())


def run_on_gpu(task: Task, topology: Topology, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """Raises CompileError."""
    space = GpuSpace.of(task, topology, device)
    return _run(task, (task, device), lambda: space, space.is_small, topology, tensors, 0)


def _run(
    task: Task,
    key: Hashable,
    space: Callable[[], Any],
    small: bool,
    topology: Topology,
    tensors: Mapping[str, Tensor],
    threads: int,
) -> Tensor:
    pinned = settings.schedule()
    if pinned == "auto" and settings.tune() and not small:
        race = topology.memo.once((key, threads), lambda: Race(space(), topology, threads))
        out = race.run(topology, tensors)
        choice = race.choice
    else:
        runner, choice = topology.memo.once((key, pinned), lambda: _untuned_runner(space(), topology, pinned))
        out = runner.run(runner.bind(tensors), threads)
    if caller := decisions.current():
        caller.choices[decisions.KernelKey(task.name, task.width, task.result, threads)] = choice
    return out


def _untuned_runner(space: Any, topology: Topology, pinned: str) -> tuple[Any, Choice]:
    schedule = space.rule()
    if pinned != "auto":  # the text may also name fields of the other back end
        fields = {name: value for name, value in parse_fields(pinned).items() if name in vars(schedule)}
        schedule = space.fit(replace(schedule, **fields))
    return space.runner(topology, schedule), Choice(str(schedule), "rule" if pinned == "auto" else "pinned")
