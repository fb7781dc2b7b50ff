"""`Record`: the compile times that `edgefuse regress record` stores, and the checks on loading one."""

from __future__ import annotations

import json
import statistics
import types
import typing
from collections import Counter
from dataclasses import asdict, dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from edgefuse.core import files, formats
from edgefuse.regress.environment import RegressError
from edgefuse.regress.inside.phases import PASSES

MIN_ROUNDS = 3
COLD = "cold"
TOTAL = "total"
TIMED_PASSES = "timed passes"  # a key of `method`, which the earliest records lack
_MAX_NUMBER = 1e15


@dataclass(frozen=True)
class Sample:
    workload: str
    size: int
    round: int
    wall: dict[str, float]  # seconds in each phase
    cpu: dict[str, float]
    steady: float | None  # seconds of a later step
    counts: dict[str, int]
    cache_hits: int
    control: float  # seconds, the mean of those just before and after
    busy: float  # the share of the cores that other work held

    def seconds(self, phase: str) -> float:
        return sum(self.wall.values()) if phase == TOTAL else self.wall.get(phase, 0)


@dataclass(frozen=True)
class Record:
    time: float
    method: dict[str, str]
    cache: str  # COLD, or why it was not
    hardware: dict[str, str | int]
    control: str
    packages: dict[str, str]
    settings: dict[str, str]
    sources: dict[str, str]
    commit: str | None
    samples: list[Sample]

    def of(self, workload: str, size: int) -> list[Sample]:
        return [each for each in self.samples if (each.workload, each.size) == (workload, size)]

    @property
    def cases(self) -> list[tuple[str, int]]:
        return sorted({(each.workload, each.size) for each in self.samples})

    def typical_counts(self, cases: list[tuple[str, int]]) -> Counter[str]:
        total = Counter[str]()
        for samples in (self.of(*case) for case in cases):
            for name in dict.fromkeys(name for each in samples for name in each.counts):
                total[name] += statistics.median_low(each.counts.get(name, 0) for each in samples)
        return total

    @property
    def timed_passes(self) -> set[str]:
        return set(self.method.get(TIMED_PASSES, "").split(", ")) & set(PASSES)

    def timing_only(self, passes: set[str]) -> Record:
        """As if it had had hooks for these passes alone. The time of the rest joins "other"."""
        untimed = set(PASSES) - passes

        def merged(seconds: dict[str, float]) -> dict[str, float]:
            kept = {phase: taken for phase, taken in seconds.items() if phase not in untimed}
            for phase in sorted(untimed & seconds.keys()):
                kept["other"] = kept.get("other", 0) + seconds[phase]
            return kept

        samples = [replace(each, wall=merged(each.wall), cpu=merged(each.cpu)) for each in self.samples]
        return replace(self, method=self.method | {TIMED_PASSES: ", ".join(sorted(passes))}, samples=samples)

    def save(self, path: Path) -> None:
        text = json.dumps(formats.COMPILE_RECORD.with_header(asdict(self)), indent=1)
        files.replace(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: Path) -> Record:
        try:
            record: Record = _checked(formats.COMPILE_RECORD.read_json(path), cls, "record")
            if not record.samples or min(each.control for each in record.samples) <= 0:
                raise ValueError("it has no samples, or one without a control")
            if len({(each.workload, each.size, each.round) for each in record.samples}) < len(record.samples):
                raise ValueError("it holds a sample twice")
        except OSError as error:
            raise RegressError(f"cannot read {path}: {error.strerror}") from None
        except formats.FormatError as error:
            raise RegressError(f"cannot use {path} as a record: it {error}") from None
        except (ValueError, RecursionError) as error:
            raise RegressError(f"cannot use {path} as a record: {error}") from None
        return record


def _checked(value: Any, kind: Any, where: str) -> Any:
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(
            **{name: _checked(value.get(name), hint, f"{where}.{name}") for name, hint in hints.items()}
        )
    if origin is list and isinstance(value, list):
        return [_checked(item, parts[0], f"{where}[{at}]") for at, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {name: _checked(item, parts[1], f"{where}.{name}") for name, item in value.items()}
    allowed = parts if origin in (types.UnionType, typing.Union) else (kind,)
    fits = type(value) in allowed or (type(value) is int and float in allowed)
    if fits and (not isinstance(value, int | float) or 0 <= value < _MAX_NUMBER):
        return value
    raise ValueError(f"{where} is {'missing' if value is None else repr(value)[:40]}")
