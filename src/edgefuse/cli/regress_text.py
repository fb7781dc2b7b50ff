"""What `edgefuse regress` prints."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import TYPE_CHECKING

from edgefuse.core.units import as_time, printable
from edgefuse.regress.record import TOTAL, Record
from edgefuse.regress.suspects import PHASES, phase_named

if TYPE_CHECKING:
    from edgefuse.regress.comparison import Comparison
    from edgefuse.regress.root_cause import Cause

_MAX_SUSPECTS = 5


def of_record(record: Record, path: Path) -> str:
    lines = []
    for workload in dict.fromkeys(workload for workload, _ in record.cases):
        sizes = [size for name, size in record.cases if name == workload]
        columns = [record.of(workload, size) for size in sizes]
        samples = [each for column in columns for each in column]
        phases = [phase for phase in PHASES if any(phase in each.wall for each in samples)]
        times = {
            phase: [[each.seconds(phase) for each in column] for column in columns]
            for phase in (*phases, TOTAL)
        }
        if all(each.steady is not None for each in samples):
            times["steady step"] = [[each.steady or 0 for each in column] for column in columns]
        rows = {workload: [f"size {size}" for size in sizes]}
        rows |= {
            f"  {name}": [as_time(statistics.median(cell)) for cell in row] for name, row in times.items()
        }
        counts = [record.typical_counts([(workload, size)]) for size in sizes]
        rows |= {f"  {name}": [f"{each[name]:,}" for each in counts] for column in counts for name in column}
        width = max(map(len, rows))
        lines += [name.ljust(width) + "".join(cell.rjust(12) for cell in row) for name, row in rows.items()]
    return "\n".join(map(printable, [*lines, f"Medians; the caches were {record.cache}. Stored in {path}."]))


def headline(found: Comparison) -> str:
    if found.reason:
        return f"not comparable ({found.reason}): {found.detail}"
    if found.worst is None:
        return f"no change: compile time {found.total}"
    return (
        f"{found.verdict}: compile time {found.total} for {found.worst.workload} at size {found.worst.size}"
    )


def of_comparison(found: Comparison, cause: Cause | None) -> str:
    rows: dict[str, list[str]] = {}
    if worst := found.worst:
        there = [e for e in found.effects if e.case == worst.case and e.is_real]
        others = sorted(
            (e for e in there if e.phase not in (worst.phase, TOTAL)), key=lambda e: -abs(e.added)
        )
        rows["Phase"] = [
            f"{each.phase} {each.change}, from {as_time(each.before)}" for each in (worst, *others)
        ]
        rows["By size"] = [found.shape] if found.shape else []
        rows["Workloads"] = [", ".join(found.workloads)]
    rows["Counts"] = [f"{name} {old:,} -> {new:,}" for name, (old, new) in found.counts.items()]
    rows["Steady step"] = [str(found.steady)] if found.steady else []
    rows["Control"] = [str(found.control)] if found.control else []
    rows["Left out"] = [f"{case}, which only one record has" for case in found.left_out]
    if worst:
        rows["Suspects"] = [f"{at + 1}. {each}" for at, each in enumerate(found.suspects[:_MAX_SUSPECTS])]
        if (more := len(found.suspects) - _MAX_SUSPECTS) > 0:
            rows["Suspects"].append(f"and {more} more, which --json lists")
        rows["Suspects"] = rows["Suspects"] or ["nothing that was recorded differs"]
    if cause:
        rows |= {"Trials": cause.trials, "Cause": [f"{cause.name} ({cause.status})"]}
        rows |= {"For now": [cause.fix], "Look at": cause.look}
    elif worst and found.verdict == "regression":
        rows["For now"] = [
            f"{each.fix}; `edgefuse regress investigate` can confirm it" for each in found.suspects[:1]
        ]
        rows["Look at"] = [phase_named(worst.phase).hint]
    lines = [
        f"  {'' if at else name:<13}{text}" for name, texts in rows.items() for at, text in enumerate(texts)
    ]
    return "\n".join(map(printable, [headline(found), *lines]))
