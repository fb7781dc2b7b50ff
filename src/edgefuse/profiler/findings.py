"""Turns a finished recording into a `Profile`'s results: the ops on the roofline, the verdict and the advice."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from edgefuse.core.units import as_bytes
from edgefuse.machine import probe, roofs, stored
from edgefuse.machine.roofs import Roofs
from edgefuse.profiler import roofline
from edgefuse.profiler.advice import fallbacks, loaders, memory, mesh, patch, settings, widths
from edgefuse.profiler.advice.evidence import Advice, Evidence
from edgefuse.profiler.advice.whole_run import Run, keeps_program_waiting
from edgefuse.profiler.phases import Phase, loading_outside_loaders, phases_of
from edgefuse.profiler.recording.session import Session
from edgefuse.profiler.recording.steps import Step
from edgefuse.profiler.recording.work import Kind
from edgefuse.profiler.roofline import Op

_MAX_PLAUSIBLE_ROOF_SHARE = 1.1
_MIN_SHARE_TO_MENTION = 0.1  # of the run
_ADVISERS = (
    patch.advise,
    loaders.advise,
    fallbacks.advise,
    widths.advise,
    settings.bfloat16,
    settings.threads,
    settings.huge_pages,
    memory.advise,
)


@dataclass(frozen=True)
class Findings:
    """Times are for one step, but for the first two fields."""

    run_seconds: float  # without the recorder's own
    phases: tuple[Phase, ...]
    seconds: float
    steps: int
    steps_averaged: int  # 0 if the whole run counts as one
    bound: str
    seconds_by_bound: dict[str, float]
    unattributed_seconds: float
    profiler_share: float  # of the whole run
    threads: int
    peak_bytes: float | None
    machine: dict[str, Any]
    ops: tuple[Op, ...]
    advice: tuple[Advice, ...]
    notes: tuple[str, ...]


def findings_of(session: Session, memory_budget: int | None) -> Findings:
    step, averaged = session.typical_step()
    phases = phases_of(session)
    run_seconds = sum(phase.seconds for phase in phases)
    for part, seconds in loading_outside_loaders(session).items():
        a_step = seconds / (session.steps if averaged else 1)
        step.add_loading("The script", part, min(a_step, step.seconds - step.op_seconds))
    attributed = step.op_seconds
    step.wall += max(attributed - step.seconds, 0) + 1e-9  # the recorder's own cost is an estimate
    by_device: Counter[str] = Counter(cpu=0)
    for site, totals in step.totals_by_site.items():
        by_device["cpu" if site.device == "meta" else site.device] += totals.seconds  # type: ignore[assignment]
    limits = {name: Roofs(probe.profile_with(torch.device(name), roofs.FAMILIES)) for name in by_device}
    device = by_device.most_common(1)[0][0]
    main = limits[device]
    ops = roofline.ops_of(step, limits | {"meta": limits["cpu"]})
    run = Run.of(phases, step, session.steps if averaged else 0, tuple(session.timeline.loaders.values()))
    evidence = Evidence(step, run, main, probe.bench_for(torch.device(device)), memory_budget)
    advice = [item for advise in _ADVISERS for item in advise(evidence)]
    advice = sorted(advice + mesh.advise(evidence, advice), key=lambda a: (-a.bytes_saved, -a.seconds_saved))
    by_bound = dict.fromkeys(roofline.BOUNDS, 0.0)
    for op in ops:
        by_bound["loading" if op.phase == "loading" else op.bound] += op.seconds
    by_bound["overhead"] += step.seconds - attributed
    peak = float(memory.bytes_in_use(step.lifetimes).max()) if step.lifetimes else None
    notes = _notes(step, ops, main) + _notes_on_run(session, run, step)
    if peak and memory_budget and not any(item.bytes_saved for item in advice):
        verdict = (
            "within" if peak <= memory_budget else "and rematerialising no module would bring it nearer to"
        )
        notes.append(f"A step peaks at {as_bytes(peak)}, {verdict} the budget of {as_bytes(memory_budget)}.")
    dtype = max(ops, key=lambda op: op.flops).dtype if ops else "float32"
    levels = main.profile.levels
    return Findings(
        run_seconds=run_seconds,
        phases=phases,
        seconds=step.seconds,
        steps=session.steps,
        steps_averaged=averaged,
        bound=max(by_bound, key=by_bound.__getitem__),
        seconds_by_bound=by_bound,
        unattributed_seconds=step.seconds - attributed,
        profiler_share=max(1 - run_seconds / session.wall, 0),
        threads=step.threads,
        peak_bytes=peak,
        machine=main.profile.identity | {"dtype": dtype, "peak_flops": main.flops(dtype), "levels": levels},
        ops=tuple(ops),
        advice=tuple(advice),
        notes=tuple(notes),
    )


def _notes_on_run(session: Session, run: Run, step: Step) -> list[str]:
    notes = [
        f"The workers of {loader.name} set the pace, so a faster model gains little until they are faster too."
        for loader in run.loaders
        if keeps_program_waiting(loader) and loader.later_batch_seconds > _MIN_SHARE_TO_MENTION * run.seconds
    ]
    if run.steps > 1:
        between = run.steady_seconds - session.after_steps - run.steps * step.seconds
        for seconds, where in (
            (session.after_steps, "came after its last step"),
            (between, "came between steps, or in steps slower than those recorded"),
        ):
            if seconds > _MIN_SHARE_TO_MENTION * run.seconds:
                notes.append(
                    f"{seconds / run.seconds:.0%} of the run {where}. The phases count it, but its ops are not shown."
                )
    return notes


def _notes(step: Step, ops: list[Op], limits: Roofs) -> list[str]:
    notes = []
    if all(totals.example.kind is Kind.LOADING for totals in step.totals_by_site.values()):
        notes.append("No torch op ran on the thread that was profiled.")
    if above := [
        op.name for op in ops if (op.of_roof or 0) > _MAX_PLAUSIBLE_ROOF_SHARE and op.roof != "network"
    ]:
        notes.append(
            f"Above its roof: {', '.join(above[:3])}. Either it skips work that we count, or the machine was busier "
            "when it was probed; run `edgefuse probe` again."
        )
    if limits.profile.noise > stored.NOISY:
        notes.append("The machine was noisy when it was probed, so the roofs and the predictions are rough.")
    works = [totals.example for totals in step.totals_by_site.values()]
    has_torch_collectives = any(work.kind is Kind.COLLECTIVE and not work.is_ours for work in works)
    if has_torch_collectives and not limits.profile.named("collectives"):
        notes.append(
            "Collectives have no roof until `edgefuse probe --family collectives` runs under torchrun."
        )
    if any(work.kind is Kind.UNCOUNTED for work in works):
        notes.append("Some ops could not be counted, and appear as overhead.")
    return notes
