"""A profile as text, and the sentences and table cells that the HTML page shares with it."""

import textwrap

from edgefuse.core.units import as_bytes, as_time, count_of, printable, three_digits
from edgefuse.profiler.advice.evidence import Advice
from edgefuse.profiler.findings import Findings
from edgefuse.profiler.roofline import Op

COLUMNS = ("Op", "Share", "Time", "GFLOP/s", "GB/s", "Of roof", "Bound")
PREDICTED = "Each gain is a prediction for that change alone"
NO_ADVICE = "No change that we know of is predicted to gain on this machine."
MIN_SHOWN_SHARE = 0.005
_MAX_ROWS = 15
_NAME_WIDTH = 58
_LINE_WIDTH = 110


def headline(found: Findings) -> str:
    shares = sorted(found.seconds_by_bound.items(), key=lambda pair: -pair[1])
    parts = ", ".join(f"{seconds / found.seconds:.0%} {bound}" for bound, seconds in shares if seconds)
    what = "A step" if found.steps_averaged else "The run"
    return f"{what} takes {as_time(found.seconds)} and is {found.bound}-bound: {parts}."


def method(found: Findings) -> str:
    threads = count_of(found.threads, "thread")
    setup = f"On {found.machine['name']}, {threads}. Recording took {found.profiler_share:.0%} of the run."
    if not found.steps_averaged:
        return setup
    return f"The mean of {found.steps_averaged} of the later steps, out of {found.steps}. {setup}"


def cells(op: Op) -> list[str]:
    rates = [three_digits(count / op.seconds / 1e9) if count else "" for count in (op.flops, op.bytes)]
    roof = "" if op.of_roof is None else f"{op.of_roof:.0%}"
    bound = "memory (gather)" if op.roof == "gather" and op.bound == "memory" else op.bound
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
    shown = [op for op in found.ops[:_MAX_ROWS] if op.share >= MIN_SHOWN_SHARE]
    rows = [list(COLUMNS), *map(cells, shown), *remainder(found, len(shown))]
    for row in rows:
        name = row[0] = printable(row[0])
        if len(name) > _NAME_WIDTH:
            row[0] = f"{name[: _NAME_WIDTH // 2 - 2]}...{name[1 - _NAME_WIDTH // 2 :]}"
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]).rstrip()
        for row in rows
    ]
    lines = [headline(found), method(found), "", *table, ""]
    lines.append(f"Advice. {PREDICTED}:" if found.advice else NO_ADVICE)
    for rank, item in enumerate(found.advice, 1):
        lines.append(
            textwrap.fill(f"{rank}. {gain(item)}. {item.finding}.", _LINE_WIDTH, subsequent_indent="   ")
        )
        lines.append(f"   {item.change}.")
    return "\n".join([*lines, *(textwrap.fill(note, _LINE_WIDTH) for note in found.notes)])
