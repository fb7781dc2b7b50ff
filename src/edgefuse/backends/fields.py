"""Parses schedules written as text, for `configure`, the tuner and its store. One text may serve both back ends."""

from edgefuse.backends.cpu.schedule import LARGEST_TILE
from edgefuse.graph.indices import LOOKAHEAD

_RANGES = {
    "panel": (1, 512),
    "tile": (0, LARGEST_TILE),
    "pack": (0, 1),
    "prefetch": (0, LOOKAHEAD),
    "order": (0, 1),
    "rows": (1, 4),
    "stream": (0, 1),
    "batch": (1, 8),
    "block": (1, 1024),
    "warps": (1, 16),
    "unroll": (1, 8),
}


def parse_fields(text: str) -> dict[str, int]:
    """Some or all fields of a schedule, from text such as "panel=32 tile=65536"."""
    fields = {}
    for part in text.replace(",", " ").split():
        name, _, value = part.partition("=")
        if name not in _RANGES:
            raise ValueError(
                f"the schedule {text!r} has {part!r}; write name=number with {', '.join(_RANGES)}"
            )
        low, high = _RANGES[name]
        if not (value.isascii() and value.isdigit() and low <= int(value) <= high):
            raise ValueError(
                f"the schedule {text!r} has {part!r}; {name} takes a whole number from {low} to {high}"
            )
        fields[name] = int(value)
    if not fields:
        raise ValueError('the schedule is empty; write fields such as "panel=32 prefetch=0", or "auto"')
    return fields
