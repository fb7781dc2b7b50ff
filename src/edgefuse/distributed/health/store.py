"""The stored baseline of one set of workers, and the measurements since. A baseline is replaced only on request."""

import contextlib
import json
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from edgefuse.core import files, formats, settings
from edgefuse.distributed.errors import warn
from edgefuse.distributed.health import machines, migration
from edgefuse.distributed.health.measurements import Measurement

_MAX_RUNS = 200
_RECENT_RUNS = 20  # which are never thinned out


def default_root() -> Path:
    """In the user's data folder, to which it first moves any baselines and logs that are in the cache."""
    old = settings.cache_dir() / "health"
    new = settings.data_dir() / "health"
    try:
        migration.move(old, new)
    except OSError as error:
        warn(
            f"baselines and logs stay in {old}, so do not delete it. They cannot be moved to {new}: "
            f"{error}. Set EDGEFUSE_DATA_DIR to a folder that can be written"
        )
        return old
    return new


def folder_for(names: Iterable[str], root: Path | None = None) -> Path:
    return (root or default_root()) / xxhash.xxh3_64_hexdigest(json.dumps(sorted(names)).encode())


def _are_figures(values: Any) -> bool:
    return all(0 < each < math.inf for each in values)


def _read(path: Path) -> Measurement:
    """Raises OSError or ValueError."""
    try:
        record = formats.HEALTH_MEASUREMENT.read_json(path)
        sound = _are_figures([record["time"]])
        sound &= all(each["seconds"] and _are_figures(each["seconds"]) for each in record["workers"].values())
        for link in record["links"]:
            sound &= _are_figures(link["latency"] + link["bandwidth"]) and bool(link["latency"]) == bool(
                link["bandwidth"]
            )
            sound &= {link["from"], link["to"]} <= record["workers"].keys()
    except formats.NewerVersionError as error:
        raise OSError(f"{path} {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise ValueError(
            f"{path} is damaged; restore it, or take a new one with `edgefuse health baseline --replace`"
        )
    return record


def baseline(folder: Path) -> Measurement | None:
    """Raises OSError or ValueError."""
    path = folder / "baseline.json"
    return _read(path) if path.exists() else None


def save_baseline(folder: Path, measurement: Measurement) -> None:
    """The one before it, if any, is kept under another name."""
    path = folder / "baseline.json"
    # Another worker on this disk may have written the same measurement already.
    if path.exists() and json.dumps(measurement["time"]).encode() not in path.read_bytes():
        files.replace(folder / f"replaced-{time.time_ns()}.json", path.read_bytes(), durable=True)
    formats.HEALTH_MEASUREMENT.write_json(path, measurement)


def later(folder: Path, since: float) -> list[Measurement]:
    found = []
    for path in sorted(folder.glob("run-*.json")):
        try:
            found.append(_read(path))
        except (OSError, ValueError):
            continue
    return [each for each in found if each["time"] > since]


def add(folder: Path, measurement: Measurement) -> None:
    """Older runs are thinned out, so that the span stays and the number is bounded."""
    formats.HEALTH_MEASUREMENT.write_json(
        folder / f"run-{round(measurement['time'] * 1e3):015}.json", measurement
    )
    runs = sorted(folder.glob("run-*.json"))
    for path in runs[1:-_RECENT_RUNS:2] if len(runs) > _MAX_RUNS else ():
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class History:
    """The folder of some workers. Its files keep the names that the workers had first, and callers see today's."""

    folder: Path
    stored_names: dict[str, str]

    def _as_now(self, stored: Measurement) -> Measurement:
        return machines.renamed(stored, {old: new for new, old in self.stored_names.items()})

    def baseline(self) -> Measurement | None:
        """Raises OSError or ValueError."""
        stored = baseline(self.folder)
        return stored and self._as_now(stored)

    def later(self, since: float) -> list[Measurement]:
        return list(map(self._as_now, later(self.folder, since)))

    def save_baseline(self, measurement: Measurement) -> None:
        save_baseline(self.folder, machines.renamed(measurement, self.stored_names))

    def add(self, measurement: Measurement) -> None:
        add(self.folder, machines.renamed(measurement, self.stored_names))


def history_of(now: Measurement, root: Path | None = None) -> History:
    """That of workers with these names, or else on these machines. A chosen baseline comes before a provisional one."""
    own = folder_for(now["workers"], root)
    found = []
    with contextlib.suppress(OSError):  # which reading or writing the folder will report
        for path in [] if (own / "baseline.json").exists() else own.parent.glob("*/baseline.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                original = _read(path)
                if names := _names_in(path.parent, original, now):
                    precedence = (bool(original.get("is_provisional")), -original["time"])
                    found.append((precedence, History(path.parent, names)))
    return min(found, key=lambda each: each[0])[1] if found else History(own, {})


def _names_in(folder: Path, original: Measurement, now: Measurement) -> dict[str, str] | None:
    """The last run knows a machine that has restarted since the baseline, or whose baseline names no machines."""
    if len(original["workers"]) != len(now["workers"]):
        return None
    names = machines.stored_names(now["workers"], original["workers"])
    last = None if names else max(folder.glob("run-*.json"), default=None)
    return machines.stored_names(now["workers"], _read(last)["workers"]) if last else names
