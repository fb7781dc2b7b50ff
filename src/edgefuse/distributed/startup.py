"""`shard`: checks its arguments, connects to the other workers, and agrees with them on the state to start from."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from edgefuse.core import internals, launch, watch
from edgefuse.distributed.comm import speed
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.comm.rendezvous import Rendezvous
from edgefuse.distributed.data.local_graph import pieces_of
from edgefuse.distributed.full_batch import FullBatchTrainer
from edgefuse.distributed.health import measurements
from edgefuse.distributed.health.drills import injector, parse_drill
from edgefuse.distributed.health.monitor import Monitor
from edgefuse.distributed.job import Job
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.planner import WARM_UP_STEPS, Planner
from edgefuse.distributed.recovery import lock
from edgefuse.distributed.recovery.best import BestModel
from edgefuse.distributed.recovery.checkpointer import Checkpointer
from edgefuse.distributed.recovery.checkpoints import CheckpointFolder
from edgefuse.distributed.recovery.origin import Origin
from edgefuse.distributed.recovery.schedule import Schedule
from edgefuse.distributed.replica import Replica
from edgefuse.distributed.sampled.options import options_for
from edgefuse.distributed.sampled.trainer import SampledTrainer
from edgefuse.distributed.tensor.sharded import CannotShard
from edgefuse.pyg.patch import patch


def shard(
    data: Any,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer | None = None,
    *,
    mesh: str = "auto",
    parts: int | None = None,
    reduction: str = "mean",
    cache_bytes: int | None = None,
    seed: int | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = 100,
    checkpoint_seconds: float | None = None,
    keep_checkpoints: int | None = 3,
    also: Sequence[Any] = (),
    warm_start: str | os.PathLike[str] | None = None,
    min_workers: int = 1,
    timeout: float = 6.0,
    log: str | os.PathLike[str] | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    drills: Sequence[str] = (),
) -> Job:
    """Shards a graph or a loader over the workers that `torchrun` or `srun` started, or over this process alone.

    `data` is a PyG `Data` or `HeteroData`, or a folder that `partition` wrote. `mesh` is graph parts by feature
    slices, such as "4x2". Every worker takes the first one's weights, and its `seed`, which is torch's by default.

    `data` may also be a `NeighborLoader`, a `LinkNeighborLoader` or a `DataLoader`. Each batch is then cut into
    `parts`, whatever the number of workers. `reduction` says whether the loss is a "mean" or a "sum". On a graph from
    `load_partition`, each machine keeps `cache_bytes` of the features that others own.

    With a folder for `checkpoints`, training resumes from the newest sound one there. It saves one every
    `checkpoint_every` steps and `checkpoint_seconds` after the last, and keeps the newest `keep_checkpoints`. None
    lifts each of these limits. They also hold the objects in `also`, such as a scheduler. A checkpoint of other data,
    another model or other settings is refused. `warm_start` is a checkpoint, or a folder of them, whose weights a new
    job begins with.

    Training goes on after faults while `min_workers` are left. A link that is silent for `timeout` seconds counts
    as cut. Events go to the JSON Lines file `log`, and to `on_event`. `drills` are faults to rehearse.
    """
    internals.SHARDING.require()
    launched = launch.current()
    launch.announce(launched)
    workers = launched.workers
    _check_objects(model, optimiser, also, on_event)
    for name, value, low, high in (
        ("min_workers", min_workers, 1, workers),
        ("timeout", timeout, 0.5, 3600),
    ):
        if not (isinstance(value, int | float) and low <= value <= high):
            raise ValueError(f"{name} must be from {low} to {high}, but is {value!r}")
    schedule = Schedule.checked(checkpoint_every, checkpoint_seconds, keep_checkpoints)
    sampling = options_for(data, mesh, parts, reduction, cache_bytes)
    if sampling and optimiser and launched.rank == 0:
        sampling.warn_of_idle_workers(workers)
    slices = 1 if sampling else _slices_of(mesh, workers)
    faults = [parse_drill(each, workers) for each in ([drills] if isinstance(drills, str) else drills)]
    seed = None if seed is None else int(seed)
    replica = Replica(model, optimiser, tuple(also), torch.initial_seed() if seed is None else seed)
    folder = None
    if checkpoints is not None:
        folder = CheckpointFolder(Path(checkpoints).absolute(), replica.is_finite_state, keep_checkpoints)
    events = Path(log).absolute() if log is not None else folder.path / "events.jsonl" if folder else None
    fixed_bytes = psutil.Process().memory_info().rss
    warm_start = None if warm_start is None else Path(warm_start).absolute()
    origin = Origin(replica, folder, warm_start, seed, is_first=launched.rank == 0)
    rendezvous = Rendezvous(launched)
    with contextlib.ExitStack() as closing:
        claim = closing.enter_context(contextlib.ExitStack())
        saves = folder if optimiser else None  # a job that only evaluates may read beside one that trains
        if saves:
            rendezvous.on_all(
                lambda: claim.enter_context(lock.claimed(saves.path, rendezvous.job_id, rendezvous.number))
            )
        source, digest = (None, "a loader") if sampling else pieces_of(data, rendezvous)
        rendezvous.close()
        closing.enter_context(patch())
        network = Network(rendezvous, timeout)
        closing.callback(network.close)
        if not sampling:
            watch.sharded_jobs.add(rendezvous)
            closing.callback(watch.sharded_jobs.discard, rendezvous)
        closing.callback(replica.forget_shards)
        network.await_links()
        group = ProcessGroup(network, source, replica, Monitor(network, events, on_event), min_workers)
        closing.callback(group.leave)
        group.context.slices = slices or 1
        trainer = SampledTrainer(group, sampling) if sampling else FullBatchTrainer(group)
        given = {"data": digest, "meshes": slices, "intervals between checkpoints": repr(schedule)}
        start = group.call(lambda: _start(group, trainer.start, origin, given), "start")
        identity, masks = origin.adopt(start["origin"], start["digests"], trainer.settings)
        kept = origin.best_model(start["origin"], identity)
        group.monitor.step = replica.step
        group.monitor.start(start["baseline"])
        chooses_at = replica.step + WARM_UP_STEPS if slices is None and workers > 1 else None
        planner = Planner(group, fixed_bytes, start["link"] and speed.LinkSpeed(*start["link"]), chooses_at)
        undo_drills = closing.enter_context(contextlib.ExitStack())
        start_drills = injector(faults, network, replica.parameters, undo_drills, sampling is not None)
        checkpointer = Checkpointer(group, saves, schedule, identity, masks, claim)
        best = BestModel(group, saves.path if saves else None, checkpointer.labelled, kept)
        return Job(trainer, planner, checkpointer, best, start_drills, closing.pop_all())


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


def _start(
    group: ProcessGroup, load: Callable[[], dict[str, str]], origin: Origin, given: dict[str, Any]
) -> dict[str, Any]:
    """The job's first call. It returns plain data, since a call's result may have to be replayed."""
    comm = group.comm
    found = comm.all_gather_object(given)
    for name in given:
        if any(each[name] != found[0][name] for each in found):
            raise ValueError(
                f"the workers were given different {name}; pass the same on all, and seed any random split"
            )
    digests = load()
    return {
        "origin": origin.find(comm),
        "digests": digests,
        "baseline": measurements.measure(comm, 5 if comm.size > 1 else 1),
        "link": list(speed.measure(comm)) if comm.size > 1 else None,
    }
