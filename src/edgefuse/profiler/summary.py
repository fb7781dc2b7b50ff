"""A profile as text, and the sentences and table cells that the HTML page shares with it."""

import textwrap

from edgefuse.core.units import as_bytes, as_time, count_of, printable, three_digits
from edgefuse.profiler.advice.evidence import Advice
from edgefuse.profiler.findings import Findings
from edgefuse.profiler.phases import ALWAYS_SHOWN, Phase
from edgefuse.profiler.roofline import Op

COLUMNS = ("Op", "Share", "Time", "GFLOP/s", "GB/s", "Of roof", "Bound")
PHASE_COLUMNS = ("Phase", "Share", "Time", "Of which")
PREDICTED = "Each gain is predicted for the whole run, and for that change alone"
NO_ADVICE = "No change that we know of is predicted to gain on this machine."
MIN_SHOWN_SHARE = 0.005
_MIN_DIFFERENCE_OF_LONG_RUN = 1.15
_MAX_ROWS = 15
_MAX_PARTS = 4
_NAME_WIDTH = 58
_LINE_WIDTH = 110


def run_headline(found: Findings) -> str:
    steps = f", in {found.steps:,} steps" if found.steps > 1 else ""
    longest = max(found.phases, key=lambda phase: phase.seconds)
    largest = f"Its largest part is {longest.name}, at {longest.share:.0%}."
    return f"The run takes {as_time(found.run_seconds)}{steps}. {largest}"


def phase_rows(found: Findings) -> list[list[str]]:
    shown = (phase for phase in found.phases if phase.seconds or phase.name in ALWAYS_SHOWN)
    return [
        [each.name, f"{each.share:.1%}", as_time(each.seconds) if each.seconds else "", _parts(each, found)]
        for each in shown
    ]


def _parts(phase: Phase, found: Findings) -> str:
    """Their shares are of the whole run too."""
    shares = [(name, seconds / found.run_seconds) for name, seconds in phase.parts.items()][:_MAX_PARTS]
    return ", ".join(f"{name} {share:.0%}" for name, share in shares if share > MIN_SHOWN_SHARE)


def headline(found: Findings) -> str:
    shares = sorted(found.seconds_by_bound.items(), key=lambda pair: -pair[1])
    parts = ", ".join(
        f"{seconds / found.seconds:.0%} {bound}"
        for bound, seconds in shares
        if seconds > MIN_SHOWN_SHARE * found.seconds
    )
    what = "A step" if found.steps_averaged else "Without imports it"
    return f"{what} takes {as_time(found.seconds)} and is {found.bound}-bound: {parts}."


def method(found: Findings) -> str:
    threads = count_of(found.threads, "thread")
    setup = f"On {found.machine['name']}, {threads}. Recording took {found.profiler_share:.0%} of the run."
    if not found.steps_averaged:
        return setup
    shared = [each.name for each in found.phases if any(op.phase == each.name for op in found.ops)]
    extras = " and ".join(name for name in shared if name in ("loading", "evaluation"))
    share = f", with a step's share of the {extras}" if extras else ""
    return f"The mean of {found.steps_averaged} of the later steps{share}. {setup}"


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
    whole_run = _range(*item.speed_up_range)
    if item.bytes_saved:
        where = " a machine" if item.kind == "mesh" else ""
        return f"Saves about {as_bytes(float(f'{item.bytes_saved:.2g}'))}{where}, at {whole_run} the speed"
    if item.long_run_range[1] <= _MIN_DIFFERENCE_OF_LONG_RUN * item.speed_up_range[1]:
        return whole_run
    return f"{whole_run} on this run, and {_range(*item.long_run_range)} on a much longer one"


def _range(low: float, high: float) -> str:
    return f"{low:g}x" if low == high else f"{low:g}x to {high:g}x"


def _aligned(rows: list[list[str]]) -> list[str]:
    """The first and the last column hold text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), printable(row[-1])]
        ).rstrip()
        for row in rows
    ]


def text(found: Findings) -> str:
    shown = [op for op in found.ops[:_MAX_ROWS] if op.share >= MIN_SHOWN_SHARE]
    rows = [list(COLUMNS), *map(cells, shown), *remainder(found, len(shown))]
    for row in rows:
        name = row[0] = printable(row[0])
        if len(name) > _NAME_WIDTH:
            row[0] = f"{name[: _NAME_WIDTH // 2 - 2]}...{name[1 - _NAME_WIDTH // 2 :]}"
    lines = [run_headline(found), "", *_aligned([list(PHASE_COLUMNS), *phase_rows(found)]), ""]
    lines += [headline(found), textwrap.fill(method(found), _LINE_WIDTH), "", *_aligned(rows), ""]
    lines.append(f"Advice. {PREDICTED}:" if found.advice else NO_ADVICE)
    for rank, item in enumerate(found.advice, 1):
        lines.append(
            textwrap.fill(f"{rank}. {gain(item)}. {item.finding}.", _LINE_WIDTH, subsequent_indent="   ")
        )
        lines.append(f"   {item.change}.")
    return "\n".join([*lines, *(textwrap.fill(note, _LINE_WIDTH) for note in found.notes)])
