"""Tuning choices on disk: one JSON file for each kernel, kind of graph, and CPU or GPU.

Nothing here can change a result. A file that cannot be read is a miss; a failed write is skipped.
"""

import functools
import glob
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from edgefuse.backends.fields import parse_fields
from edgefuse.core import formats, settings
from edgefuse.ir.expressions import Domain, Input, inputs_of, walk
from edgefuse.ir.program import Program
from edgefuse.tuning.gpu_space import GpuSpace
from edgefuse.tuning.space import Space

_FOLDER = "tuning"
_encode = json.JSONEncoder(sort_keys=True).encode
# The first release did not store its rules.
_FIRST_RULES = {"cpu": {"revision": 1, "most_challengers": 12}, "gpu": {"revision": 1, "most_challengers": 5}}


@dataclass(frozen=True)
class RaceState:
    """How far a race has come."""

    best: Any  # a schedule of either back end
    losers: dict[Any, float]  # the time of each over that of the best
    finished: bool
    skipped: frozenset[Any] = frozenset()  # on offer when the race ended, but past its limit of challengers
    earlier_losers: int = 0  # those from before the race last reopened, which do not count against that limit


def folder() -> Path:
    return settings.cache_dir() / _FOLDER


def key_for(space: Space | GpuSpace, threads: int) -> dict[str, Any]:
    task = space.task
    return {
        **space.machine(),
        "threads": threads,
        "program": _text(task.program),
        "width": task.width,
        "dtypes": [*task.dtypes, task.result],
        "graph": space.graph_key(),
    } | ({} if task.heads is None else {"heads": task.heads})


@functools.cache
def _text(program: Program) -> str:
    return str(program.toward_targets)


@functools.cache
def _kind_of_sum(program: Program) -> str | None:
    program = program.toward_targets
    is_plain_sum = (program.domain, program.reduce) == (Domain.TARGET, "sum") and not program.side_outputs
    wide = (node for node in walk(program.message) if node.wide and not isinstance(node, Input))
    is_product = not program.sums_features and all(getattr(node, "op", "") == "mul" for node in wide)
    gathered = (Domain.SOURCE, Domain.EDGE)
    kinds = [(x.domain.value, x.wide) for x in inputs_of(program.message) if x.wide or x.domain in gathered]
    if is_plain_sum and is_product and ("source", True) in kinds:
        return f"like a sum of {sorted(kinds)}"
    return None


def family_key(space: Space | GpuSpace, threads: int) -> dict[str, Any] | None:
    """A key shared by sums that read memory alike, whatever their names and epilogue. `edgefuse tune` writes to it."""
    kind = _kind_of_sum(space.task.program)
    if kind is None:
        return None
    return key_for(space, threads) | {"program": kind, "dtypes": [space.task.result]}


def _path(key: dict[str, Any]) -> Path:
    return _path_in(settings.cache_dir(), _encode(key))


@functools.lru_cache(256)
def _path_in(cache: Path, key: str) -> Path:
    return cache / _FOLDER / f"{xxhash.xxh3_128_hexdigest(key.encode())}.json"


def _rules_of(space: Space | GpuSpace) -> dict[str, int]:
    return {"revision": space.revision, "most_challengers": space.max_challengers}


def load(key: dict[str, Any], space: Space | GpuSpace) -> RaceState | None:
    """Of a race that ran under other rules only the winner is kept, as the schedule to start from."""
    kind = space.schedule_type
    record = formats.TUNING_CHOICE.read_cached(_path(key))
    if record is None or record.get("key") != key:
        return None
    try:
        best = kind(**parse_fields(record["schedule"]))
        beat = {kind(**parse_fields(text)): float(ratio) for text, ratio in record["beat"].items()}
        skipped = frozenset(kind(**parse_fields(text)) for text in record.get("skipped", ()))
        earlier_losers = min(max(int(record.get("earlier_losers", 0)), 0), len(beat))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return None
    if not all(map(math.isfinite, beat.values())):
        return None
    if record.get("space", _FIRST_RULES["gpu" if "gpu" in key else "cpu"]) != _rules_of(space):
        return RaceState(best, {}, finished=False)
    return RaceState(best, beat, record.get("finished") is True, skipped, earlier_losers)


def save(key: dict[str, Any], space: Space | GpuSpace, race: RaceState) -> None:
    beat = {str(schedule): round(ratio, 3) for schedule, ratio in race.losers.items()}
    body = {"key": key, "schedule": str(race.best), "beat": beat, "finished": race.finished}
    body |= {"space": _rules_of(space), "skipped": sorted(map(str, race.skipped))}
    body |= {"earlier_losers": race.earlier_losers}
    try:
        formats.TUNING_CHOICE.write_json(_path(key), body)
    except OSError as error:
        settings.debug(settings.DECISIONS, f"the tuning choice was not stored: {error}")


def state() -> dict[str, Any]:
    """Whether choices can be stored, and how many are."""
    paths = glob.glob(f"{glob.escape(str(folder()))}/*.json")
    unreadable = sum(formats.TUNING_CHOICE.read_cached(Path(path)) is None for path in paths)
    absolute = folder().absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return {"writable": writable, "tuning_choices": len(paths) - unreadable, "unreadable": unreadable}
