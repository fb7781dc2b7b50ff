"""What the tuner chooses. Every schedule gives the same bits."""

from dataclasses import dataclass

from edgefuse.graph.indices import LOOKAHEAD

LARGEST_TILE = 1 << 16  # so that a column within a tile takes 16 bits

_RANGES = {"panel": (1, 512), "tile": (0, LARGEST_TILE), "pack": (0, 1), "prefetch": (0, LOOKAHEAD)}
_RANGES |= {"order": (0, 1), "rows": (1, 4), "stream": (0, 1), "batch": (1, 8)}


@dataclass(frozen=True)
class Schedule:
    panel: int  # features summed in one pass over the edges, held in registers
    tile: int  # sources visited in one pass, so that they stay in cache; 0 for all
    pack: int  # 1 to copy each panel of a tile into aligned scratch first
    prefetch: int  # how many edges ahead to request a source's row; 0 for none
    order: int = 0  # 1 to visit rows by community and length
    rows: int = 1  # summed side by side, since one narrow row waits for its own additions
    stream: int = 0  # 1 to write the result past the caches
    batch: int = 1  # edges whose scores, dot products and exps share a vector

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())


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
