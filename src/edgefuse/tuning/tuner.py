"""Runs a task on the CPU, on a schedule that is pinned, given by the rule, or raced."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from edgefuse.backends.cpu.runner import Runner, is_small
from edgefuse.backends.cpu.schedule import parse_fields
from edgefuse.core import decisions, settings
from edgefuse.core.decisions import Choice
from edgefuse.graph.topology import Topology
from edgefuse.ir.program import Task
from edgefuse.jit.launch import thread_count
from edgefuse.tuning.race import Race
from edgefuse.tuning.space import Space


def run(task: Task, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor:
    """Raises CompileError."""
    threads, pinned = thread_count(), settings.schedule()
    if pinned == "auto" and settings.tune() and not is_small(task, topology):
        race = topology.memo.once((task, threads), lambda: Race(Space.of(task, topology), topology, threads))
        out, choice = race.run(topology, tensors), race.choice
    else:
        runner, choice = topology.memo.once((task, pinned), lambda: _fixed(task, topology, pinned))
        out = runner.run(runner.bind(tensors), threads)
    if caller := decisions.current():
        caller.choices[task.name, task.width, task.result, threads] = choice
    return out


def _fixed(task: Task, topology: Topology, pinned: str) -> tuple[Runner, Choice]:
    space = Space.of(task, topology)
    schedule = space.rule() if pinned == "auto" else space.fit(replace(space.rule(), **parse_fields(pinned)))
    return Runner(task, topology, schedule), Choice(str(schedule), "rule" if pinned == "auto" else "pinned")
