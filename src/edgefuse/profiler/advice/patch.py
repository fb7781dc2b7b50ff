"""Advice to patch a program that ran on stock PyG."""

import importlib.util

from edgefuse.profiler.advice.evidence import Advice, Evidence
from edgefuse.profiler.advice.fusable import Fusable, fusable_in
from edgefuse.profiler.advice.patched_costs import PatchedStep, draws_negatives
from edgefuse.profiler.advice.whole_run import Outcomes, Saving
from edgefuse.profiler.recording.work import Kind

# What patching and compiling cost, counted in trivial torch ops.
_CALLS_TO_START = 400_000
_CALLS_FOR_EACH_KIND_OF_OP = 20_000
_CALLS_FOR_SAMPLING = 400_000  # the sampler's kernels, and those for the rows that are read
# A patched time over the predicted one, in the worst, the likely and the best outcome.
_ERRORS_OF_CHANGED = (1.6, 1, 0.5)
_ERRORS_OF_UNCHANGED = (1.25, 1, 0.7)
_ERRORS_OF_START = (1.8, 1, 0.45)
_MAX_SLOWDOWN = 1.15  # since what would be slower runs stock
# The share of stock's time that ours takes.
_SHARE_OF_NEIGHBOURS = 0.2
_SHARE_OF_NEGATIVES = 0.1
_SHARE_OF_BATCHING = 0.3
_MAX_NAMES = 4
_CHANGE = "Add `import edgefuse; edgefuse.patch()` to the script, or start it with `edgefuse run`"


def advise(evidence: Evidence) -> list[Advice]:
    step = evidence.step
    is_patched = step.is_patched or any(totals.example.is_ours for totals in step.totals_by_site.values())
    if is_patched or not evidence.bench.has_kernels or not importlib.util.find_spec("torch_geometric"):
        return []
    fusable = fusable_in(step, evidence.run.is_sampled)
    by_type = (site.scope.name for site, _ in fusable.by_type)
    modules = [*(layer.name for layer in fusable.layers), *dict.fromkeys((*fusable.gathers, *by_type))]
    names = [*modules, *(loader.name for loader in evidence.run.loaders if loader.is_accelerable)]
    if not names:
        return []
    patched = PatchedStep(evidence, fusable)
    # The first step takes twice as long.
    once = _seconds_to_start(evidence, fusable) + patched.changed_seconds
    loading, loading_left = _loading(evidence)
    model = step.seconds - loading

    def outcome(at: int) -> Saving:
        error = _ERRORS_OF_CHANGED[at]
        left = patched.changed_seconds * error + patched.unchanged_seconds * _ERRORS_OF_UNCHANGED[at]
        loading_saved = (
            max(loading - loading_left * _ERRORS_OF_UNCHANGED[at], 0) if loading_left < loading else 0
        )
        saved = model - min(left, _MAX_SLOWDOWN * model)
        return Saving(saved, loading_saved, -once * _ERRORS_OF_START[at], _SHARE_OF_BATCHING * error)

    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    finding = f"{', '.join(names[:_MAX_NAMES])}{more} ran unpatched"
    return evidence.advice_for("patch", finding, _CHANGE, Outcomes(*map(outcome, range(3))), *modules)


def _seconds_to_start(evidence: Evidence, fusable: Fusable) -> float:
    ops = [*fusable.staged, *fusable.by_type, *(op for layer in fusable.layers for op in layer.ops)]
    kinds = {(site.op, site.phase) for site, totals in ops if totals.example.kind is not Kind.VIEW}
    calls = _CALLS_TO_START + _CALLS_FOR_EACH_KIND_OF_OP * len(kinds)
    calls += _CALLS_FOR_SAMPLING * evidence.run.is_sampled
    return calls * evidence.roofs.call_seconds


def _loading(evidence: Evidence) -> tuple[float, float]:
    """A step's loading in this process, stock and patched."""
    sites = evidence.step.totals_by_site
    shares = {
        loader.name: _SHARE_OF_NEIGHBOURS if loader.fan_outs else _SHARE_OF_BATCHING
        for loader in evidence.run.loaders
        if loader.is_accelerable and not loader.workers
    }
    has_negatives = any(map(draws_negatives, sites))
    stock = patched = 0.0
    for site, totals in sites.items():
        if site.phase == "loading":
            is_negatives = has_negatives and site.op == "sampling"
            stock += totals.seconds
            patched += totals.seconds * (
                _SHARE_OF_NEGATIVES if is_negatives else shares.get(site.scope.name, 1)
            )
    return stock, patched
