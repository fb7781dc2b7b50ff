"""Runs a sweep, and adds its figures to the stored profile. `edgefuse probe` and all who need a figure call it."""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from edgefuse.core import decisions
from edgefuse.core.units import as_bytes
from edgefuse.machine import bandwidth, collectives, compute, figures, gathers, stored, transfer, workloads
from edgefuse.machine.bench import Bench, memory_of, usable
from edgefuse.machine.contention import Contention
from edgefuse.machine.figures import Case, Figure
from edgefuse.machine.stored import MachineProfile
from edgefuse.machine.sweep import Sweep
from edgefuse.tuning.controls import configure

Progress = Callable[[float], None]
_SECONDS_PER_FAMILY = 10
_SHORT_PROBE_SECONDS = 12


def bench_for(device: torch.device, sweep: Sweep | None = None) -> Bench:
    sweep = sweep or Sweep()
    products = (8 * (rows * depth + depth * width + rows * width) for rows, depth, width in sweep.shapes)
    copies = 4 * sweep.workers if "collectives" in sweep.families else 1
    if (needed := max(sum(products), copies * max(sweep.sizes, default=0))) > memory_of(device) // 2:
        raise ValueError(
            f"the sweep needs {as_bytes(needed)}, over half of the {as_bytes(memory_of(device))} here"
        )
    usual = min(1 << 30, 1 << (memory_of(device) // 16).bit_length() - 1)
    return Bench(device, max([1 << 20, *sweep.sizes]) if sweep.sizes else usual)


def _cases(bench: Bench, sweep: Sweep, cleanup: ExitStack) -> Iterator[Case]:
    families = {
        "compute": compute.cases(bench, sweep.dtypes, sweep.shapes),
        "memory": bandwidth.cases(bench, sweep.sizes),
        "gather": gathers.cases(bench, sweep.sizes, sweep.widths),
        "host_transfer": transfer.cases(bench, sweep.sizes, cleanup),
        "attention": workloads.attention_cases(bench, sweep.widths),
    }
    for family in sweep.families:
        yield from families.get(family, ())


def _run_cases(bench: Bench, cases: Iterable[Case], seconds: float, on_progress: Progress) -> list[Figure]:
    """The program's random state, report and tuning stay as they are, and its modes do not reach the cases."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        configure(tune=False, schedule="auto"),
        decisions.unlogged(),
    ):
        try:
            return figures.measure(cases, seconds, bench.device, on_progress)
        finally:
            workloads.random_graph.cache_clear()


def launched() -> bool:
    """Whether torchrun, or a launcher like it, started this process among others."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


def own_device(name: str) -> torch.device:
    """A launched worker takes the device of its local rank."""
    device = usable(name)
    if launched() and device.type != "cpu" and ":" not in name:
        device = usable(f"{device.type}:{os.environ.get('LOCAL_RANK', '0')}")
    if device.index:
        torch.get_device_module(device).set_device(device.index)
    return device


def probe(
    sweep: Sweep, device: torch.device, on_progress: Progress = lambda _: None, alone: bool = False
) -> MachineProfile:
    """The figures of this sweep alone. Among launched workers, the first of each node measures that node."""
    bench = bench_for(device, sweep)
    started = time.perf_counter()
    seconds = _SECONDS_PER_FAMILY * len(sweep.families) if sweep.seconds is None else sweep.seconds
    has_collectives = "collectives" in sweep.families
    share = seconds / len(sweep.families)
    found = []

    def tick(_: float = 0) -> None:
        on_progress(min((time.perf_counter() - started) / max(seconds, 1), 0.99))

    if has_collectives and launched():
        dist.init_process_group(collectives.backend_for(device), timeout=collectives.TIMEOUT)
        try:
            found += collectives.measure(sweep.sizes, share / 2, device)
        finally:
            dist.destroy_process_group()
    elif has_collectives:
        found += collectives.measure_locally(sweep.workers, sweep.sizes, share / 2, device, tick)
    if alone or not launched() or os.environ.get("LOCAL_RANK", "0") == "0":
        with ExitStack() as cleanup:
            left = seconds - (time.perf_counter() - started)
            found += _run_cases(bench, _cases(bench, sweep, cleanup), left, tick)
    usual = Sweep(sweep.families, workers=sweep.workers, seconds=sweep.seconds) == sweep
    result = MachineProfile(stored.identity(bench))
    result.add(found, sweep.families if usual else ())
    return result


def store(result: MachineProfile, afresh: bool = False) -> MachineProfile:
    """Merges `result` into the stored profile. Raises OSError.

    With `afresh`, a family that it covers also loses the figures that were measured on demand, to be measured anew.
    """
    profile = stored.load(result.identity)
    if afresh:
        profile.figures = {key: f for key, f in profile.figures.items() if key.family not in result.measured}
    profile.add(result.figures.values(), result.measured)
    profile.save()
    return profile


def profile_with(device: torch.device, families: tuple[str, ...]) -> MachineProfile:
    """The stored profile, after a short probe of any of these families that it lacks."""
    profile = stored.load(stored.identity(bench_for(device)))
    if missing := tuple(family for family in families if family not in profile.measured):
        result = probe(Sweep(missing, seconds=_SHORT_PROBE_SECONDS), device, alone=True)
        profile.add(result.figures.values(), missing)
        with suppress(OSError):
            store(result)
    return profile


def figures_for(
    profile: MachineProfile, bench: Bench, *cases: Case, seconds: float = 0.5, max_spread: float = math.inf
) -> list[Figure | None]:
    """Figures that are to be compared. If one is not stored, all are measured now, in turns.

    With `max_spread`, the share of the cores that others took counts as spread too, since a machine that is busy
    throughout gives steady but wrong times. Figures whose median spread is larger are not stored.
    """
    if any(case.key not in profile.figures for case in cases):
        unique = {case.key: case for case in cases}.values()
        result = MachineProfile(profile.identity)
        contention = Contention()
        found = _run_cases(bench, unique, seconds, lambda _: None)
        taken = contention.share() if max_spread < math.inf else 0
        result.add([replace(each, spread=max(each.spread, taken)) for each in found])
        if found and statistics.median(each.spread for each in result.figures.values()) > max_spread:
            return [result.figures.get(case.key) for case in cases]
        profile.add(result.figures.values())
        with suppress(OSError):
            store(result)
    return [profile.figures.get(case.key) for case in cases]
