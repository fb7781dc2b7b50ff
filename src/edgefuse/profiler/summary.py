"""A profile in words and cells, which the terminal and the page share."""

import textwrap

from edgefuse.core.units import as_bytes, as_time, count_of, printable, three_digits
from edgefuse.profiler.advice.item import Advice
from edgefuse.profiler.findings import Findings
from edgefuse.profiler.roofline import Op

COLUMNS = ("Op", "Share", "Time", "GFLOP/s", "GB/s", "Of roof", "Bound")
PREDICTED = "Each gain is a prediction for that change alone"
NO_ADVICE = "No change that we know of is predicted to gain on this machine."
_MOST_ROWS, _LEAST_SHARE, _NAME_WIDTH, _LINE = 15, 0.005, 58, 110


def headline(found: Findings) -> str:
    shares = sorted(found.seconds_by_bound.items(), key=lambda pair: -pair[1])
    parts = ", ".join(f"{seconds / found.seconds:.0%} {bound}" for bound, seconds in shares if seconds)
    what = "A step" if found.steps_averaged else "The run"
    return f"{what} takes {as_time(found.seconds)} and is {found.bound}-bound: {parts}."


def method(found: Findings) -> str:
    steps = f"The mean of {found.steps_averaged} of the later steps, out of {found.steps}. " * bool(
        found.steps_averaged
    )
    threads = count_of(found.threads, "thread")
    return (
        f"{steps}On {found.machine['name']}, {threads}. Recording took {found.profiler_share:.0%} of the run."
    )


def cells(op: Op) -> list[str]:
    rates = [three_digits(count / op.seconds / 1e9) if count else "" for count in (op.flops, op.bytes)]
    roof = "" if op.of_roof is None else f"{op.of_roof:.0%}"
    bound = op.bound + " (gather)" * (op.roof == "gather" and op.bound == "memory")
    return [op.name, f"{op.share:.1%}", as_time(op.seconds), *rates, roof, bound]


def remainder(found: Findings, shown: int) -> list[list[str]]:
    def row(name: str, seconds: float, bound: str) -> list[str]:
        return [name, f"{seconds / found.seconds:.1%}", as_time(seconds), "", "", "", bound]

    rest = found.ops[shown:]
    others = [row(f"{len(rest)} smaller ops", sum(op.seconds for op in rest), "")] if rest else []
    return [
        *others,
        row("Unattributed: Python, NumPy, compiled code, waiting", found.unattributed_seconds, "overhead"),
    ]


def gain(item: Advice) -> str:
    if item.kind == "mesh":
        return f"Saves {as_bytes(item.bytes_saved)} a machine, at {item.speed_up:.2g}x the speed"
    if item.bytes_saved:
        return f"Saves {as_bytes(item.bytes_saved)}, for {1 / item.speed_up - 1:.0%} more time"
    return f"{item.speed_up:.2f}x, saving {as_time(item.seconds_saved)}"


def text(found: Findings) -> str:
    shown = [op for op in found.ops[:_MOST_ROWS] if op.share >= _LEAST_SHARE]
    rows = [list(COLUMNS), *map(cells, shown), *remainder(found, len(shown))]
    for row in rows:
        name = printable(row[0])
        row[0] = (
            name
            if len(name) <= _NAME_WIDTH
            else f"{name[: _NAME_WIDTH // 2 - 2]}...{name[1 - _NAME_WIDTH // 2 :]}"
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]).rstrip()
        for row in rows
    ]
    lines = [headline(found), method(found), "", *table, ""]
    lines.append(f"Advice. {PREDICTED}:" if found.advice else NO_ADVICE)
    for rank, item in enumerate(found.advice, 1):
        lines.append(textwrap.fill(f"{rank}. {gain(item)}. {item.finding}.", _LINE, subsequent_indent="   "))
        lines.append(f"   {item.change}.")
    return "\n".join([*lines, *(textwrap.fill(note, _LINE) for note in found.notes)])
