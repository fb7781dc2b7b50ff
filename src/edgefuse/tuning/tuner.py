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
from edgefuse.graph.small_layouts import MAX_SMALL_EDGES
from edgefuse.graph.topology import Topology
from edgefuse.ir.program import Task
from edgefuse.jit.launch import thread_count
from edgefuse.tuning.gpu_space import GpuSpace
from edgefuse.tuning.race import AHEAD_OF_TIME, Race
from edgefuse.tuning.space import Space


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    """On the CPU. Raises CompileError."""
    keeps_rule = is_small(task, topology) or _may_be_batch(topology)
    return _run(task, task, lambda: Space.of(task, topology), keeps_rule, topology, tensors, thread_count())


def _may_be_batch(topology: Topology) -> bool:
    """Whether it is a small graph that its layer has only just met. Finding a stored choice would cost too much."""
    caller = decisions.current()
    if topology.num_edges >= MAX_SMALL_EDGES or caller is None or caller is AHEAD_OF_TIME:
        return False
    first_calls: dict[decisions.Caller, int] = topology.memo.once("first calls", dict)
    return caller.clock <= first_calls.setdefault(caller, caller.clock) + 1  # it ticks before backward


def run_on_gpu(task: Task, topology: Topology, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """Raises CompileError."""
    space = topology.memo.once((task, device), lambda: GpuSpace.of(task, topology, device))
    return _run(task, (task, device), lambda: space, space.is_small, topology, tensors, 0)


def _run(
    task: Task,
    key: Hashable,
    space: Callable[[], Any],
    keeps_rule: bool,
    topology: Topology,
    tensors: Mapping[str, Tensor],
    threads: int,
) -> Tensor:
    pinned = settings.schedule()
    if pinned == "auto" and settings.tune() and not keeps_rule:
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
