"""Recognises a machine whose host name has changed, as a pod's does at each start. `store.py` finds baselines by it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from edgefuse.core import settings

# A container sees its host's. Only root may read the first, and the second lasts until the machine restarts.
# /etc/machine-id is left out, since an image gives the same one to every machine that runs it.
_SOURCES = (Path("/sys/class/dmi/id/product_uuid"), Path("/proc/sys/kernel/random/boot_id"))

Workers = Mapping[str, Mapping[str, Any]]  # those of a measurement, by name


def identifiers() -> list[str]:
    """Digests, since logs get passed round. Two measurements are of one machine if they have any in common."""
    if name := settings.machine_name():
        return [xxhash.xxh3_64_hexdigest(name.encode(errors="replace"))]
    found = []
    for path in _SOURCES:
        with contextlib.suppress(OSError):
            found.append(xxhash.xxh3_64_hexdigest(path.read_bytes()))
    return found


def _is_same(name: str, worker: Mapping[str, Any], stored_name: str, stored: Mapping[str, Any]) -> bool:
    """A name ends in the worker's number on its host."""
    has_same_number = name.rpartition(":")[2] == stored_name.rpartition(":")[2]
    return has_same_number and not set(worker.get("machine", ())).isdisjoint(stored.get("machine", ()))


def stored_names(now: Workers, stored: Workers) -> dict[str, str] | None:
    """Each worker's name in a stored measurement, or None if that is of other workers."""
    if len(now) != len(stored):
        return None
    names = {name: name for name in now if name in stored}
    for name in [name for name in now if name not in stored]:
        free = (other for other in stored if other not in names.values())
        match = next((other for other in free if _is_same(name, now[name], other, stored[other])), None)
        if match is None:
            return None
        names[name] = match
    return names


def renamed(measurement: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    workers = {names.get(name, name): each for name, each in measurement["workers"].items()}
    links = [
        link | {end: names.get(link[end], link[end]) for end in ("from", "to")}
        for link in measurement["links"]
    ]
    return measurement | {"workers": workers, "links": links}
