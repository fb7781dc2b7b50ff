"""`report()`: a snapshot of the decision log, as data and as text."""

from dataclasses import asdict, dataclass
from typing import Any

from edgefuse.core import decisions
from edgefuse.core.units import count_of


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


@dataclass(frozen=True, repr=False)
class Report:
    """An entry for each layer that has run. It prints as text."""

    layers: tuple[LayerReport, ...]

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, as `edgefuse run --json` writes it."""
        return {"version": 1, "layers": [asdict(layer) for layer in self.layers]}

    def __repr__(self) -> str:
        if not self.layers:
            return "edgefuse: no message-passing layer or sparse product has run"
        fast = sum(layer.accelerated for layer in self.layers)
        return "\n".join([f"edgefuse: {fast} of {len(self.layers)} accelerated", *map(str, self.layers)])


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count} calls"


def report(*, reset: bool = False) -> Report:
    """For each layer that has run: whether it was accelerated, on which schedules, or why not.

    Print the result, or read its `.layers` or `.to_dict()`. `reset=True` also empties the log.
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
    if reset:
        decisions.clear()
    return Report(layers)
