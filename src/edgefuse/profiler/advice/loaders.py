"""Advice on a DataLoader: its workers, the threads that they compete with, its batch size and its fan-out."""

import math
from collections.abc import Iterator

from edgefuse.core import limits
from edgefuse.core.units import as_time, count_of
from edgefuse.profiler.advice.evidence import Advice, Evidence
from edgefuse.profiler.advice.whole_run import Outcomes, Saving, keeps_program_waiting
from edgefuse.profiler.timeline.loaders import LoaderRecord

_WORKER_COUNTS = (1, 2, 4, 8, 16, 32)
_MAX_WORKERS_A_CORE = 4  # for workers that mostly wait, as for a disk
_MIN_GAIN_OF_MORE_WORKERS = 1.15
# The worst, the likely and the best case of each.
_HANDOVER_SECONDS = (4e-3, 1.5e-3, 0.3e-3)  # for the program to take a batch from a worker
_FORK_SECONDS = (0.12, 0.05, 0.01)  # to start a worker and to stop it
_SLOWNESS_IN_WORKER = (1.25, 1.05, 0.8)
_SHARE_OF_SPINNING = (0.0, 0.2, 0.5)  # of the threads' CPU time, which a worker could have
_SHARE_WITHOUT_WORKERS = (1.05, 1.0, 0.3)  # of the model's time, once they no longer take its cores
_BATCH_GROWTH = 4
_MIN_BATCHES_AN_EPOCH = 4 * _BATCH_GROWTH
_MIN_FIXED_SHARE = 0.4  # of a step, for larger batches to be worth another search for the learning rate
_FIXED_COST_OF_OP_IN_CALLS = 10
_MIN_NEIGHBOURS_TO_HALVE = 8
_CHANGES_RESULTS = "That changes the results, so check the accuracy"


def advise(evidence: Evidence) -> list[Advice]:
    loaders = [loader for loader in evidence.run.loaders if loader.batches > loader.epochs]
    found = [item for loader in loaders for item in _on_workers(evidence, loader)]
    if main := max(loaders, key=lambda loader: loader.body_seconds, default=None):
        found += _threads(evidence, main) + _batch_size(evidence, main) + _fan_out(evidence, main)
    return found


def cores_of_workers(loader: LoaderRecord) -> float:
    """How many they kept busy."""
    measured = loader.worker_seconds()
    return measured[1] * loader.batches / max(_loop_seconds(loader), 1e-9) if measured else 0


def _loop_seconds(loader: LoaderRecord) -> float:
    return loader.body_seconds + loader.first_batch_seconds + loader.later_batch_seconds


def _batch_seconds(loader: LoaderRecord) -> tuple[float, float] | None:
    """The time and the CPU time in which a batch is made."""
    if not loader.workers:
        seconds = loader.first_batch_seconds + loader.later_batch_seconds
        return seconds / loader.batches, loader.cpu_seconds / loader.batches
    if (measured := loader.worker_seconds()) is None and keeps_program_waiting(loader):
        loop = loader.body_seconds + loader.later_batch_seconds
        seconds = loader.workers * loop / (loader.batches - loader.epochs)
        return seconds, seconds  # as if it never waited, which promises the least
    return measured


def _seconds_with(loader: LoaderRecord, batch: tuple[float, float], workers: int, outcome: int) -> float:
    """Of the loops over this loader. The workers are kept from one epoch to the next."""
    seconds, cpu_seconds = batch
    if not workers:
        return (
            loader.body_seconds * _SHARE_WITHOUT_WORKERS[outcome]
            + loader.batches * seconds * _SLOWNESS_IN_WORKER[outcome]
        )
    seconds = max(seconds, cpu_seconds) * _SLOWNESS_IN_WORKER[outcome]  # a worker has one thread
    handover = loader.batches * _HANDOVER_SECONDS[outcome]
    body_cpu = loader.body_cpu_seconds * (1 - _SHARE_OF_SPINNING[outcome])
    by_cores = (body_cpu + loader.batches * cpu_seconds + 2 * handover) / limits.logical_cores()
    rounds = math.ceil(loader.batches / loader.epochs / workers)
    by_workers = loader.epochs * rounds * seconds + handover / workers
    by_program = loader.epochs * seconds + loader.body_seconds + handover
    return max(by_cores, by_workers, by_program) + workers * _FORK_SECONDS[outcome]


def _on_workers(evidence: Evidence, loader: LoaderRecord) -> Iterator[Advice]:
    now = _loop_seconds(loader) + loader.starting_seconds
    steps = evidence.run.steps
    if (batch := _batch_seconds(loader)) is not None:
        best = loader.workers
        least = now
        for count in (0, *_WORKER_COUNTS):
            is_allowed = count != loader.workers and count <= _MAX_WORKERS_A_CORE * limits.logical_cores()
            if (
                is_allowed
                and (seconds := _seconds_with(loader, batch, count, 1)) * _MIN_GAIN_OF_MORE_WORKERS < least
            ):
                best = count
                least = seconds
        if best != loader.workers:
            savings = (Saving(0, (now - _seconds_with(loader, batch, best, at)) / steps) for at in range(3))
            finding = _finding(loader, batch[0], now - loader.body_seconds, evidence.run.seconds)
            yield from evidence.advice_for("workers", finding, _change(loader, best), Outcomes(*savings))
            return
    if loader.workers and loader.epochs > 1 and not loader.keeps_workers:
        restarts = loader.starting_seconds * (1 - 1 / loader.epochs) / steps
        first_batches = loader.first_batch_seconds * (1 - 1 / loader.epochs) / steps
        shares = ((0.6, 0), (0.95, 0.3), (1.2, 1))
        savings = (Saving(0, restarts * of_start + first_batches * of_wait) for of_start, of_wait in shares)
        finding = f"{loader.name} starts its workers anew in each of {loader.epochs} epochs"
        yield from evidence.advice_for(
            "workers", finding, "Pass `persistent_workers=True`", Outcomes(*savings)
        )


def _finding(loader: LoaderRecord, a_batch: float, waited: float, run_seconds: float) -> str:
    share = f"{waited / run_seconds:.0%} of the run"
    if not loader.workers:
        return f"{loader.name} takes {as_time(a_batch)} a batch and {share}, while the model waits"
    workers = count_of(loader.workers, "worker")
    return (
        f"The program waits {share} for {loader.name}'s {workers}, in which a batch takes {as_time(a_batch)}"
    )


def _change(loader: LoaderRecord, workers: int) -> str:
    if not workers:
        return "Pass `num_workers=0`: starting workers and taking their batches costs more than they save"
    keep = ", persistent_workers=True" if loader.epochs > 1 and not loader.keeps_workers else ""
    split = ", and give each its own part of the data by `get_worker_info()`" if loader.is_stream else ""
    return f"Pass `num_workers={workers}{keep}`{split}"


def _threads(evidence: Evidence, loader: LoaderRecord) -> list[Advice]:
    """A parallel op waits for its slowest thread, so one that shares a core with a worker holds up all."""
    now = evidence.step.threads
    busy = cores_of_workers(loader)
    free = max(limits.logical_cores() - round(busy), 1)
    if not round(busy) or free >= now or keeps_program_waiting(loader):
        return []
    # At worst all of the threads' CPU time was work, and at best the others only waited for the program's own.
    at_worst = loader.body_cpu_seconds / free
    at_best = max(loader.body_thread_seconds, loader.body_cpu_seconds / now) * 0.7
    after = (max(at_worst, at_best), math.sqrt(at_worst * at_best), at_best)
    savings = (Saving((loader.body_seconds - seconds) / evidence.run.typical_steps) for seconds in after)
    finding = (
        f"{count_of(now, 'thread')} compete with {loader.name}'s workers for {limits.logical_cores()} cores"
    )
    change = f"Call `torch.set_num_threads({free})`, or set OMP_NUM_THREADS={free}"
    return evidence.advice_for("threads", finding, change, Outcomes(*savings))


def _fixed_seconds(evidence: Evidence) -> float:
    """The part of a step that does not grow with the batch: its Python, and the optimiser."""
    step = evidence.step
    a_call = _FIXED_COST_OF_OP_IN_CALLS * evidence.roofs.call_seconds
    fixed = calls = 0.0
    for site, totals in step.totals_by_site.items():
        if site.phase not in ("loading", "evaluation"):
            calls += totals.calls
            fixed += (
                totals.seconds if site.phase == "optimiser" else min(totals.seconds, totals.calls * a_call)
            )
    return fixed + min(step.seconds - step.op_seconds, 3 * calls * a_call)


def _batch_size(evidence: Evidence, loader: LoaderRecord) -> list[Advice]:
    if not loader.batch_size or evidence.run.steps < _MIN_BATCHES_AN_EPOCH:
        return []
    fixed = _fixed_seconds(evidence)
    if (
        fixed < _MIN_FIXED_SHARE * evidence.step.seconds
        or loader.batches < _MIN_BATCHES_AN_EPOCH * loader.epochs
    ):
        return []
    finding = (
        f"{fixed / evidence.step.seconds:.0%} of a step does not grow with its batch of {loader.batch_size}"
    )
    change = f"Pass `batch_size={_BATCH_GROWTH * loader.batch_size}` to {loader.name}. {_CHANGES_RESULTS}"
    return evidence.advice("batch size", finding, change, fixed * (1 - 1 / _BATCH_GROWTH))


def _fan_out(evidence: Evidence, loader: LoaderRecord) -> list[Advice]:
    """Halving the first hop halves all later ones. The nodes shrink by less, as fewer of them are drawn twice."""
    drawn = loader.neighbours_a_seed or 0
    if len(loader.fan_outs) < 2 or loader.fan_outs[0] < 0 or drawn < _MIN_NEIGHBOURS_TO_HALVE:
        return []
    fan_outs = [int(drawn // 2), *loader.fan_outs[1:]]
    step = evidence.step
    loading = sum(totals.seconds for site, totals in step.totals_by_site.items() if site.phase == "loading")
    evaluation = sum(
        totals.seconds for site, totals in step.totals_by_site.items() if site.phase == "evaluation"
    )
    model = max(step.seconds - loading - evaluation - _fixed_seconds(evidence), 0)
    own = (
        0
        if loader.workers
        else (loader.first_batch_seconds + loader.later_batch_seconds) / evidence.run.steps
    )
    cuts = ((1 - fan_outs[0] / drawn) * share for share in (0.25, 0.7, 1.2))
    savings = (Saving(model * cut, own * cut, 0, 1 - cut) for cut in cuts)
    finding = f"{loader.name} draws {drawn:.0f} neighbours for each seed, and the later hops multiply those"
    change = f"Pass `num_neighbors={fan_outs}` in place of {list(loader.fan_outs)}. {_CHANGES_RESULTS}"
    return evidence.advice_for("fan-out", finding, change, Outcomes(*savings))
