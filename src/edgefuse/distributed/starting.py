"""`shard`: checks its arguments, meets the other workers, and agrees with them on the state to start from."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from edgefuse.core import launch
from edgefuse.distributed import checkpoints as stored
from edgefuse.distributed.data.holding import pieces_of
from edgefuse.distributed.health import drills as drilling
from edgefuse.distributed.health import measuring
from edgefuse.distributed.health.monitor import Monitor
from edgefuse.distributed.job import Job
from edgefuse.distributed.net import speed
from edgefuse.distributed.net.messages import as_payload
from edgefuse.distributed.net.network import Network
from edgefuse.distributed.net.rendezvous import Meeting
from edgefuse.distributed.planning import Planner
from edgefuse.distributed.team import Team
from edgefuse.distributed.tensors.sharded import CannotShard
from edgefuse.distributed.training import Training
from edgefuse.pyg.patching import patch


def shard(
    data: Any,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer | None = None,
    *,
    mesh: str = "auto",
    seed: int | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 100,
    also: Sequence[Any] = (),
    min_workers: int = 1,
    timeout: float = 6.0,
    log: str | os.PathLike[str] | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    drills: Sequence[str] = (),
) -> Job:
    """Deals a graph out to the workers that `torchrun` started, or gives it all to this process if there are none.

    `data` is a PyG `Data` or `HeteroData`, or a folder that `partition` wrote. `mesh` is graph parts by feature
    slices, such as "4x2". Every worker takes the first one's weights, and its `seed`, which is torch's by default.

    With a folder for `checkpoints`, training resumes from the newest sound one there, and saves one every
    `checkpoint_every` steps. They also hold the objects in `also`, such as a scheduler.

    Training goes on after faults while `min_workers` are left. A link that is silent for `timeout` seconds counts
    as cut. Events go to the JSON Lines file `log`, and to `on_event`. `drills` are faults to rehearse.
    """
    launched = launch.current()
    launch.warn_of_copies(launched)
    workers = launched.workers
    _check_objects(model, optimiser, also, on_event)
    for name, value, low, high in (
        ("checkpoint_every", checkpoint_every, 1, math.inf),
        ("min_workers", min_workers, 1, workers),
        ("timeout", timeout, 0.5, 3600),
    ):
        if not (isinstance(value, int | float) and low <= value <= high):
            raise ValueError(f"{name} must be from {low} to {high}, but is {value!r}")
    slices, faults = (
        _slices_of(mesh, workers),
        [drilling.parse(each, workers) for each in ([drills] if isinstance(drills, str) else drills)],
    )
    training = Training(model, optimiser, tuple(also), torch.initial_seed() if seed is None else int(seed))
    folder = None if checkpoints is None else Path(checkpoints).absolute()
    events = Path(log).absolute() if log is not None else folder and folder / "events.jsonl"
    fixed_bytes, own_state, meeting = (
        psutil.Process().memory_info().rss,
        stored.encoded(training.state()),
        Meeting(launched),
    )
    source, digest = pieces_of(data, meeting)
    meeting.close()
    with contextlib.ExitStack() as closing:
        closing.enter_context(patch())
        network = Network(meeting, timeout)
        closing.callback(network.close)
        closing.callback(training.forget_shards)
        network.await_links()
        team = Team(network, source, training, Monitor(network, events, on_event), min_workers)
        team.world.slices = slices or 1
        start = team.call(
            lambda: _start(team, folder, {"data": digest, "meshes": slices}, own_state), "start"
        )
        try:
            training.adopt(stored.decoded(start["state"].numpy().tobytes()))
        except ValueError as error:
            raise ValueError(f"cannot start from {start['origin']}: {error}") from None
        team.monitor.step, planner = training.step, Planner(team, fixed_bytes)
        team.monitor.start(start["baseline"])
        planner.link, injector = (
            start["link"],
            drilling.Injector(faults, network.number, network.links, training.parameters),
        )
        closing.callback(injector.close)
        return Job(
            team,
            training,
            planner,
            slices is None,
            folder,
            int(checkpoint_every),
            injector.before,
            closing.pop_all(),
        )


def _check_objects(model: object, optimiser: object, also: Sequence[Any], on_event: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch Module, not {type(model).__name__}; the order is data, model, optimiser"
        )
    if isinstance(optimiser, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise CannotShard(
            f"{type(optimiser).__name__} cannot be sharded: a step has one backward, with dense gradients"
        )
    if not isinstance(also, list | tuple) or any(not hasattr(each, "load_state_dict") for each in also):
        raise TypeError("`also` must be a list of objects that have state_dict and load_state_dict")
    if not (on_event is None or callable(on_event)):
        raise TypeError(f"on_event must be a function of one event, but is {on_event!r}")


def _slices_of(mesh: object, workers: int) -> int | None:
    if mesh == "auto":
        return None
    match = re.fullmatch(r"(\d+)x(\d+)", str(mesh))
    if not match:
        raise ValueError(
            f'mesh must be "auto", or graph parts by feature slices such as "4x2", but is {mesh!r}'
        )
    if int(match[1]) * int(match[2]) != workers:
        raise ValueError(
            f"a {mesh} mesh needs {int(match[1]) * int(match[2])} workers, but there are {workers}; "
            "start that many with torchrun, or change the mesh"
        )
    return int(match[2])


def _start(team: Team, folder: Path | None, given: dict[str, Any], own_state: bytes) -> dict[str, Any]:
    group = team.group
    step, content, refused = stored.newest(folder) if folder else (-1, b"", [])
    found = group.share(given | {"step": step, "refused": refused})
    for name in given:
        if any(each[name] != found[0][name] for each in found):
            raise ValueError(
                f"the workers were given different {name}; pass the same on all, and seed any random split"
            )
    newest = max(range(group.size), key=lambda rank: found[rank]["step"])
    step, refused = found[newest]["step"], [reason for each in found for reason in each["refused"]]
    if step < 0 and refused:
        raise ValueError(f"no checkpoint is sound ({refused[0]}); move them away to start anew")
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    team.holding.data()
    return {
        "baseline": measuring.measure(group, 5 if group.size > 1 else 1),
        "link": speed.measure(group) if group.size > 1 else None,
        "origin": f"the checkpoint of step {step}" if step >= 0 else "the first worker's model",
        "state": as_payload(group.broadcast(lambda: content or own_state, newest)),
    }
