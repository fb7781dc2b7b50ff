"""What `edgefuse run --check` prints, and writes as JSON."""

import math
import statistics
from typing import Any

from edgefuse.check.records import Kind, Observation, Run
from edgefuse.check.runs import Outcome, Verdict
from edgefuse.core.units import as_bytes, as_time, count_of, printable

_PLURALS = {
    Kind.LOSS: "losses",
    Kind.GRADIENT: "gradients",
    Kind.UPDATE: "updates",
    Kind.OUTPUT: "outputs",
    Kind.VALUE: "variables",
}
_MAX_LOSSES_SHOWN = 10
_NOISE_RATIO = 1.1  # between two times, below which neither is called the faster


def summary_of(outcome: Outcome) -> dict[str, Any]:
    stock = _figures(outcome.stock)
    patched = outcome.patched and _figures(outcome.patched)
    is_timed = patched and patched["step_seconds"] and stock["step_seconds"]
    observations = outcome.patched.observations if outcome.patched else []
    errors = {
        name: [each.error or 0 for each in observations if each.kind == kind]
        for kind, name in _PLURALS.items()
    }
    origin = outcome.origin
    return {
        "verdict": outcome.verdict,
        "steps": outcome.stock.steps,
        "lent_extensions": outcome.lent_extensions,
        "stock": stock,
        "patched": patched,
        "speed_up": stock["step_seconds"] / patched["step_seconds"] if patched and is_timed else None,
        "compared": {
            name: {"count": len(found), "largest_error": _finite(max(found))}
            for name, found in errors.items()
            if found
        },
        "difference": _place(outcome.differences[0]) if outcome.differences else None,
        "origin": origin and _place(origin.observation) | {"in_backward": origin.is_in_backward},
    }


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _place(observation: Observation) -> dict[str, Any]:
    fields = {name: getattr(observation, name) for name in ("kind", "name", "step", "layer", "file", "line")}
    return fields | {"error": _finite(observation.error)}


def _figures(run: Run) -> dict[str, Any]:
    """The early steps compile and tune, so the later half gives a step's time."""
    if run.steps:
        first = run.seconds[:1]
        later = run.seconds[max(len(run.seconds) // 2, 1) :]
    else:
        first = run.seconds[: run.first_calls]
        later = run.seconds[run.first_calls :]
    return {
        "losses": [each.number for each in run.observations if each.kind == Kind.LOSS],
        "first_seconds": sum(first) if first else None,
        "step_seconds": (statistics.median if run.steps else statistics.fmean)(later) if later else None,
        "step_seconds_range": [min(later), max(later)] if later and run.steps else None,
        "peak_memory_bytes": run.peak_memory_bytes,
        "process_memory_bytes": run.process_memory_bytes,
        "failure": run.failure or None,
    }


def of_outcome(outcome: Outcome, summary: dict[str, Any]) -> str:
    lines = []
    if outcome.patched and outcome.patched.observations:
        lines += [*outcome.patched.report_text.splitlines(), "", *_table(summary), ""]
        if outcome.lent_extensions:
            lines.append(
                "Stock cannot run this script without compiled extensions, so it borrowed our stand-ins and sampler."
            )
        if not outcome.stock.steps:
            lines.append(_why_no_steps(outcome.stock))
    lines += _conclusion(outcome, summary)
    return "\n".join(printable(line) for text in lines for line in text.split("\n"))


def _why_no_steps(stock: Run) -> str:
    if stock.was_stopped:
        return "It ran no backward pass in its first minute, so its models' outputs were compared."
    return f"It ran no backward pass, so its {'outputs' if stock.calls else 'final variables'} were compared."


def _table(summary: dict[str, Any]) -> list[str]:
    stock = summary["stock"]
    patched = summary["patched"]
    rows: list[tuple[str, ...]] = [("", "Stock", "Patched")]
    losses = list(enumerate(zip(stock["losses"], patched["losses"], strict=False), 1))
    for step, pair in losses if len(losses) <= _MAX_LOSSES_SHOWN else [*losses[:5], *losses[-5:]]:
        if pair != (None, None):
            rows.append((f"Loss {step}", *("-" if loss is None else f"{loss:.7g}" for loss in pair)))
    unit = "step" if summary["steps"] else "call"
    for name, key, show in (
        (f"First {unit}", "first_seconds", as_time),
        (f"A later {unit}", "step_seconds", as_time),
        ("  fastest", "step_seconds_range", lambda ends: as_time(ends[0])),
        ("  slowest", "step_seconds_range", lambda ends: as_time(ends[1])),
        ("Peak memory", "process_memory_bytes", as_bytes),
        ("  above imports and data", "peak_memory_bytes", as_bytes),
    ):
        if stock[key] and patched[key]:
            rows.append((name, show(stock[key]), show(patched[key])))
    return [f"{name:<26}{left:>13}{right:>13}" for name, left, right in rows] if len(rows) > 1 else []


def _conclusion(outcome: Outcome, summary: dict[str, Any]) -> list[str]:
    stock = outcome.stock
    if outcome.verdict == Verdict.DIFFERENT:
        return _difference(outcome)
    if outcome.verdict == Verdict.FAILS_STOCK:
        until = [f"Until then, the results were the same: {_compared(summary)}."] if outcome.patched else []
        return ["The script fails without the patch too.", *_failure(stock), *until]
    if outcome.verdict == Verdict.UNREPEATABLE:
        return [
            "Cannot tell: two stock runs under one seed differ too. The script may seed itself from the clock, read",
            "something that changes, or depend on the order of threads. Make it repeat, and check again.",
        ]
    if outcome.verdict == Verdict.NOTHING and not stock.imported_pyg:
        return ["Nothing to compare: the script does not import PyG, so the patch changes nothing in it."]
    if outcome.verdict == Verdict.NOTHING:
        nothing = "Nothing to compare: the script's main thread called no model and ran no backward pass."
        return [*stock.last_output, nothing]
    over = f" over {count_of(stock.steps, 'step')}" if stock.steps else ""
    lines = [f"The results are the same{over}: {_compared(summary)}."]
    if outcome.nudged:
        lines.append("Stock's own results move as far when its weights change in their last digits.")
    return [*lines, *_speed(summary)]


def _compared(summary: dict[str, Any]) -> str:
    def agreement(error: float | None) -> str:
        if error is None:
            return "as unstable as stock's"
        return f"within {error:.0e}" if error else "identical"

    return ", ".join(
        f"{name} {agreement(each['largest_error'])}" for name, each in summary["compared"].items()
    )


def _speed(summary: dict[str, Any]) -> list[str]:
    if (ratio := summary["speed_up"]) is None:
        return []
    unit = "step" if summary["steps"] else "call"
    ranges = [summary[side]["step_seconds_range"] or [0, 0] for side in ("stock", "patched")]
    overlap = max(low for low, _ in ranges) < min(high for _, high in ranges)
    larger = max(ratio, 1 / ratio)
    if larger < _NOISE_RATIO:
        return [f"A {unit} takes about as long patched as stock."]
    times = f"{larger:.0f}x" if larger >= 10 else f"{larger:.1f}x"
    doubt = ", but the times overlap; take more --steps" if overlap else ""
    return [f"A {unit} is {times} {'faster' if ratio > 1 else 'slower'} patched{doubt}."]


def _failure(run: Run) -> list[str]:
    return [f"  {line}" for line in (*run.last_output, *run.failure.splitlines())]


def _difference(outcome: Outcome) -> list[str]:
    assert outcome.patched
    lines = []
    if outcome.differences:
        first = outcome.differences[0]
        stocks = next(each for each in outcome.stock.observations if each.key == first.key)
        is_after = first.step > 1 and first.kind in (Kind.UPDATE, Kind.OUTPUT)
        when = f"after step {first.step - 1}" if is_after else f"in step {first.step}"
        what = (
            f"the {first.kind} of {first.name}" if first.kind in (Kind.GRADIENT, Kind.UPDATE) else first.name
        )
        how = (
            _by(first)
            if first.layout == stocks.layout
            else f"is {first.layout}, where stock's is {stocks.layout}"
        )
        lines += [f"The results differ {when}: {what} {how}.", *_origin(outcome)]
    if outcome.patched.failure and not outcome.stock.failure:
        lines += ["The script fails patched, and not stock.", *_failure(outcome.patched)]
    elif not lines:
        steps = f"{count_of(outcome.patched.steps, 'step')} patched, and {outcome.stock.steps} stock"
        lines += [f"The results differ: the script ran {steps}.", *_failure(outcome.stock)]
    return lines


def _by(observation: Observation) -> str:
    error = _finite(observation.error)
    if error is None:
        return "differs in its shape, dtype or NaNs"
    return f"is off by {error:.0%}" if error >= 0.1 else f"is off by {100 * error:.2g}%"


def _origin(outcome: Outcome) -> list[str]:
    found = outcome.origin.observation if outcome.origin else outcome.differences[0]
    where = [f"  {found.file}:{found.line}  {found.source}"] if found.file else []
    if outcome.origin is None:
        layer = f" It is in {found.layer}." if found.layer else ""
        return [f"No earlier layer or line was seen to differ.{layer}", *where]
    if outcome.origin.is_in_backward:
        return [f"The first to differ is the backward pass of {found.layer or 'this line'}:", *where]
    name = found.name.removesuffix(f" ({found.file}:{found.line})")
    return [f"The first to differ is {name}, which {_by(found)}:", *where]
