"""`MachineProfile`: the figures of one machine, and their file in the cache folder. `probe` loads and saves it."""

import contextlib
import datetime
import json
import os
import platform
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash

from edgefuse.core import formats, settings
from edgefuse.core.errors import CompileError, warn_once
from edgefuse.jit.target import host
from edgefuse.machine import bandwidth, caches, gathers
from edgefuse.machine.bench import Bench, memory_of
from edgefuse.machine.figures import Figure, Key
from edgefuse.machine.sweep import FAMILIES

NOISY = 0.15  # a profile whose median spread is above this is called noisy
_MAX_FIGURES = 2000
_NEEDED_FOR_ROOFS = (  # family, name and width
    *(("compute", name, 0) for name in ("matmul", "call")),
    *(("memory", name, 0) for name in bandwidth.PATTERNS),
    *(("gather", "rows", width) for width in gathers.WIDTHS),
)


def identity(bench: Bench) -> dict[str, Any]:
    """The key of a profile. Machines that share a cache folder share a profile only if they agree on it."""
    device = bench.device
    name = platform.machine()
    with contextlib.suppress(CompileError):
        name = f"{host().cpu} with {host().vector_name}"
    if device.type != "cpu":
        name = getattr(getattr(torch, device.type, None), "get_device_name", str)(device)
    facts = {"device": device.type, "name": name, "cores": bench.threads}
    return facts | {
        "memory_gb": round(memory_of(device) / 1e9),
        "loops": "ours" if bench.has_kernels else "torch",
    }


@dataclass
class MachineProfile:
    identity: dict[str, Any]
    figures: dict[Key, Figure] = field(default_factory=dict)
    measured: dict[str, str] = field(default_factory=dict)  # family -> when a probe last covered all of it

    def add(self, figures: Iterable[Figure], whole_families: Iterable[str] = ()) -> None:
        self.figures |= {figure.key: figure for figure in figures}
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.measured |= dict.fromkeys(whole_families, now)

    def named(self, family: str, *names: str) -> list[Figure]:
        return [
            f for key, f in self.figures.items() if key.family == family and (not names or key.name in names)
        ]

    @property
    def noise(self) -> float:
        """The median spread, of the roofs' families if there are any, since traffic between processes always varies."""
        roofs = [f for family in FAMILIES[:3] for f in self.named(family)] or self.figures.values()
        return statistics.median([figure.spread for figure in roofs] or [0])

    @property
    def levels(self) -> list[dict[str, Any]]:
        return caches.levels(self.named("memory"), self.identity)

    def to_dict(self) -> dict[str, Any]:
        body = formats.MACHINE_PROFILE.with_header({"machine": self.identity})
        body |= {"measured": self.measured, "noise": self.noise, "noisy": self.noise > NOISY}
        for family in FAMILIES:
            if figures := self.named(family):
                body[family] = {"figures": [figure.to_dict() for figure in figures]}
        if "memory" in body:
            body["memory"]["levels"] = self.levels
        return body

    @property
    def path(self) -> Path:
        digest = xxhash.xxh3_64_hexdigest(json.dumps(self.identity, sort_keys=True).encode())
        return settings.cache_dir() / "machines" / f"{digest}.json"

    def save(self) -> None:
        """Raises OSError."""
        if len(self.figures) > _MAX_FIGURES:  # sweeps and advice have added too many, so start again
            self.path.unlink(missing_ok=True)
        else:
            record = self.to_dict()
            formats.MACHINE_PROFILE.write_json(self.path, record | {"checksum": _checksum(record)})


def _checksum(record: dict[str, Any]) -> str:
    content = {name: value for name, value in record.items() if name != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def load(machine: dict[str, Any]) -> MachineProfile:
    """The stored profile, or an empty one if it is missing or damaged. Damage gives a warning."""
    empty = MachineProfile(machine)
    if not os.path.exists(empty.path):
        return empty
    record = formats.MACHINE_PROFILE.read_cached(empty.path)
    if record is not None and (profile := _from_record(record, machine)) is not None:
        return profile
    warn_once(
        f"damaged {empty.path}",
        f"the machine profile {empty.path} is damaged or cannot be read, so none of it is used; "
        "the figures that are needed are measured again, and `edgefuse probe` measures them all",
    )
    return empty


def _from_record(record: dict[str, Any], machine: dict[str, Any]) -> MachineProfile | None:
    """None if the record is damaged. A file may lack the checksum, and then its figures need only be possible."""
    if record.get("machine") != machine or ("checksum" in record and record["checksum"] != _checksum(record)):
        return None
    try:
        parts = [(family, record[family]["figures"]) for family in FAMILIES if family in record]
        figures = [Figure.from_dict(family, each) for family, listed in parts for each in listed]
        measured = {
            family: str(record["measured"][family]) for family, _ in parts if family in record["measured"]
        }
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return None
    present = {
        (figure.key.family, figure.key.name, width) for figure in figures for width in (0, figure.key.width)
    }
    whole = {
        family: when
        for family, when in measured.items()
        if {need for need in _NEEDED_FOR_ROOFS if need[0] == family} <= present
    }
    return MachineProfile(machine, {figure.key: figure for figure in figures}, whole)
