"""A benchmark `Case`, the loop that times cases, and the resulting `Figure`. Every family of the probe uses them."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

Run = Callable[[int], object]  # does the work so many times

SCALES = {"GFLOP/s": 1e9, "GB/s": 1e9, "Medges/s": 1e6, "calls/ms": 1e3}
_SAMPLE_SECONDS = 2e-3
_MIN_ROUNDS = 3
_MAX_ROUNDS = 40


@dataclass(frozen=True)
class Key:
    """A field that does not apply is 0 or empty."""

    family: str
    name: str
    dtype: str = ""
    bytes: int = 0  # the working set, or the message
    width: int = 0
    shape: str = ""
    threads: int = 0
    workers: int = 0


@dataclass(frozen=True)
class Figure:
    """Rates, so more is better. `p90` is the rate at the 90th percentile of time."""

    key: Key
    unit: str
    median: float
    p90: float
    best: float
    spread: float  # the interquartile range of the times, over their median
    samples: int
    seconds: float  # the median of one call
    bus: float | None = None  # a collective's bus bandwidth

    @classmethod
    def of(
        cls, key: Key, unit: str, work: float, times: Sequence[float], bus: float | None = None
    ) -> "Figure":
        least, low, median, high, slow = map(float, np.percentile(times, (0, 25, 50, 75, 90)))
        rate, p90, best = (work / SCALES[unit] / seconds for seconds in (median, slow, least))
        return cls(key, unit, rate, p90, best, (high - low) / median, len(times), median, bus and bus * rate)

    @property
    def least_seconds(self) -> float:
        """The best time of one call, which a busy spell is least likely to have spoilt."""
        return self.seconds * self.median / self.best

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        key = {name: value for name, value in fields.pop("key").items() if value and name != "family"}
        bus = fields.pop("bus")
        return (
            key | fields | ({} if bus is None else {"algorithm_bandwidth": self.median, "bus_bandwidth": bus})
        )

    @classmethod
    def from_dict(cls, family: str, fields: dict[str, Any]) -> "Figure":
        """Raises KeyError, TypeError or ValueError."""
        blank = vars(Key(family, ""))
        key = Key(**{name: type(default)(fields.get(name, default)) for name, default in blank.items()})
        median, p90, best, seconds = (float(fields[name]) for name in ("median", "p90", "best", "seconds"))
        is_rate = 0 < p90 <= median <= best < math.inf and 0 < seconds < math.inf
        if fields["unit"] not in SCALES or not is_rate:
            raise ValueError(f"{fields} is not a rate")
        bus = float(fields["bus_bandwidth"]) if "bus_bandwidth" in fields else None
        spread = float(fields["spread"])
        samples = int(fields["samples"])
        return cls(key, fields["unit"], median, p90, best, spread, samples, seconds, bus)


@dataclass(frozen=True)
class Case:
    """`prepare` gives one or more ways to do `work`, of which the fastest counts; none if it cannot run here."""

    key: Key
    unit: str
    work: float
    prepare: Callable[[], Sequence[Run]]
    warm_ups: int = 1  # runs before each sample, which fill the caches


def repeated(call: Callable[[], object]) -> Run:
    def run(count: int) -> None:
        for _ in range(count):
            call()

    return run


def _synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def seconds_of(run: Run, count: int, device: torch.device) -> float:
    _synchronise(device)
    started = time.perf_counter()
    run(count)
    _synchronise(device)
    return max(time.perf_counter() - started, 1e-9)


class _Sampler:
    """Repeats its work so often that the cost of the timer and the launch is negligible."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run = run
        self._device = device
        self._count = 1
        run(1)

    def sample(self) -> float:
        while (taken := seconds_of(self.run, self._count, self._device)) < _SAMPLE_SECONDS / 2:
            self._count = math.ceil(self._count * min(_SAMPLE_SECONDS / taken, 30))
        return taken / self._count


def measure(
    cases: Iterable[Case], seconds: float, device: torch.device, on_progress: Callable[[float], None]
) -> list[Figure]:
    """The cases take turns for about `seconds`, so that a busy spell of the machine spoils a little of each."""
    started = time.perf_counter()
    threads = torch.get_num_threads()
    ready: list[tuple[Case, list[_Sampler], list[float]]] = []

    def enter(case: Case) -> None:
        on_progress(min((time.perf_counter() - started) / max(seconds, 1e-3), 0.99))
        if case.key.threads not in (0, torch.get_num_threads()):
            torch.set_num_threads(case.key.threads)

    try:
        for case in sorted(cases, key=lambda case: case.key.threads):
            enter(case)
            if runs := case.prepare():
                ready.append((case, [_Sampler(run, device) for run in runs], []))
        for turn in range(_MAX_ROUNDS):
            began = time.perf_counter()
            for case, samplers, times in ready:
                enter(case)
                if not times or times[-1] < 5 * _SAMPLE_SECONDS:
                    samplers[0].run(case.warm_ups)
                times.append(min(sampler.sample() for sampler in samplers))
            if turn + 1 >= _MIN_ROUNDS and 1.5 * time.perf_counter() - began / 2 > started + seconds:
                break
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
    return [Figure.of(case.key, case.unit, case.work, times) for case, _, times in ready]
