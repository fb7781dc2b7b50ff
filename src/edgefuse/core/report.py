"""`report()`: a snapshot of the decision log, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from edgefuse.core import decisions, process, step_clock
from edgefuse.core.units import as_time, count_of, printable

_MAX_LINES = 5
_MIN_LINE_SHARE = 0.03
_MAX_SOURCE_LENGTH = 80


@dataclass(frozen=True)
class KernelReport:
    """The schedule of one kernel, where it came from, and the others that it beat."""

    op: str
    width: int
    dtype: str
    threads: int  # 0 on a GPU
    schedule: str
    origin: str
    beat: dict[str, float]

    def __str__(self) -> str:
        threads = count_of(self.threads, "thread") if self.threads else "Triton"
        text = f"{self.op}, width {self.width}, {self.dtype}, {threads}: {self.schedule} ({self.origin})"
        if self.beat:
            losers = sorted(self.beat, key=self.beat.__getitem__)
            text += "\n  beat " + ", ".join(f"{self._difference(s)} ({self.beat[s]:.2f}x)" for s in losers)
        return text

    def _difference(self, other: str) -> str:
        return " ".join(part for part in other.split() if part not in self.schedule.split())


@dataclass(frozen=True)
class LayerReport:
    """What one layer ran, and why any of its calls fell back."""

    name: str
    kind: str
    accelerated: bool
    calls: int
    method: str
    fallbacks: dict[str, int]
    made_real: dict[str, int]
    kernels: tuple[KernelReport, ...]

    def __str__(self) -> str:
        title = self.kind if self.name == self.kind else f"{self.name}: {self.kind}"
        fast = self.calls - sum(self.fallbacks.values())
        lines = [f"accelerated, {_calls(fast)}: {self.method}"] if self.accelerated else []
        lines += [f"fell back, {_calls(count)}: {reason}" for reason, count in self.fallbacks.items()]
        lines += [
            f"materialised an edge tensor, {count}x: {cause}" for cause, count in self.made_real.items()
        ]
        lines += [line for kernel in self.kernels for line in str(kernel).splitlines()]
        return "\n  ".join([title, *lines])


@dataclass(frozen=True)
class LineReport:
    """A line of the program, and the share of the step that it spent outside our kernels."""

    file: str
    line: int
    source: str
    share: float

    def __str__(self) -> str:
        is_long = len(self.source) > _MAX_SOURCE_LENGTH
        source = self.source[: _MAX_SOURCE_LENGTH - 3] + "..." if is_long else self.source
        return printable(f"{self.share:4.0%} {self.file}:{self.line}  {source}".rstrip())


@dataclass(frozen=True)
class StepReport:
    """How much of the patched steps ran on our kernels, and the costliest lines that did not."""

    seconds: float  # of all steps together, without compiling and imports
    kernel_share: float
    lines: tuple[LineReport, ...]

    def __str__(self) -> str:
        text = f"{self.kernel_share:.0%} of the step ran on our kernels, over {as_time(self.seconds)} in all"
        if not self.lines:
            return text
        return "\n ".join([f"{text}. The costliest lines that did not:", *map(str, self.lines)])


@dataclass(frozen=True, repr=False)
class Report:
    """An entry for each layer that has run, and one for the whole step. It prints as text."""

    layers: tuple[LayerReport, ...]
    step: StepReport | None = None  # None if nothing has run under the patch, or the program uses a GPU

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, as `edgefuse run --json` writes it."""
        layers = [asdict(layer) for layer in self.layers]
        return {"version": 1, "layers": layers, "step": self.step and asdict(self.step)}

    def __repr__(self) -> str:
        if not self.layers:
            return "edgefuse: no message-passing layer or sparse product has run"
        fast = sum(layer.accelerated for layer in self.layers)
        entries = [*self.layers, *filter(None, [self.step])]
        return "\n".join([f"edgefuse: {fast} of {len(self.layers)} accelerated", *map(str, entries)])


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"


def _step() -> StepReport | None:
    if process.uses_gpu():  # the host does not wait for a GPU's kernels, so its clock would mislead
        return None
    times = step_clock.times()
    outside = max(times.seconds - times.in_kernels - times.left_out, 0)
    scale = outside / (sum(times.samples.values()) or 1)
    seconds = times.in_kernels + outside - scale * times.samples.get(None, 0)
    if seconds <= 0:
        return None
    lines = [
        LineReport(line.file, line.number, line.source, scale * sampled / seconds)
        for line, sampled in sorted(times.samples.items(), key=lambda item: -item[1])
        if line and scale * sampled >= _MIN_LINE_SHARE * seconds
    ]
    return StepReport(seconds, times.in_kernels / seconds, tuple(lines[:_MAX_LINES]))


def report(*, reset: bool = False) -> Report:
    """For each layer that has run: whether it was accelerated, on which schedules, or why not.

    It also gives the share of the step that ran on our kernels, and the costliest lines that did not.
    Print the result, or read its `.layers`, `.step` or `.to_dict()`. `reset=True` also empties the log.
    """
    layers = tuple(
        LayerReport(
            name=caller.name,
            kind=caller.kind,
            accelerated=caller.accelerated > 0,
            calls=caller.accelerated + caller.fallbacks.total(),
            method=caller.method,
            fallbacks=dict(caller.fallbacks),
            made_real=dict(caller.materialised),
            kernels=tuple(
                KernelReport(*key, choice.schedule, choice.origin, dict(choice.beat))
                for key, choice in list(caller.choices.items())
            ),
        )
        for caller in list(decisions.callers)
    )
    step = _step()
    if reset:
        decisions.clear()
    return Report(layers, step)
