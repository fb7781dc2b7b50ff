"""`Sweep`: what a probe is asked to measure, parsed from the flags of `edgefuse probe` or from a file."""

import json
import math
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgefuse.core.units import parse_bytes

FAMILIES = ("compute", "memory", "gather", "host_transfer", "collectives", "attention")
DTYPES = ("float32", "float64", "bfloat16", "float16")
_MIN_SIZE_BYTES = 1 << 10


@dataclass(frozen=True)
class Sweep:
    """An empty list means each family's usual one."""

    families: tuple[str, ...] = FAMILIES
    sizes: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    shapes: tuple[tuple[int, int, int], ...] = ()
    dtypes: tuple[str, ...] = DTYPES
    workers: int = 2
    seconds: float | None = None  # by default ten for each family

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Sweep":
        """Raises ValueError."""
        for name in given.keys() - _PARSERS.keys():
            raise ValueError(f"a sweep has no {name!r}; it takes {', '.join(_PARSERS)}")
        return cls(**{name: _PARSERS[name](value) for name, value in given.items()})


def read_file(path: Path) -> dict[str, Any]:
    """TOML or JSON. Raises OSError or ValueError."""
    try:
        text = path.read_text("utf-8-sig")
        return json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is neither TOML nor a JSON object: {error}") from None


def _list_of(what: str, read: Callable[[Any], list[Any]]) -> Callable[[Any], tuple[Any, ...]]:
    def read_all(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value]
        parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
        if not parts:
            raise ValueError(f"the list of {what} is empty")
        found = (each for part in parts for each in read(part.strip() if isinstance(part, str) else part))
        return tuple(dict.fromkeys(found))

    return read_all


def _one_of(what: str, names: tuple[str, ...]) -> Callable[[Any], list[str]]:
    def read(name: Any) -> list[str]:
        if (plain := str(name).lower().replace("-", "_")) not in names:
            raise ValueError(f"there is no {what} {name!r}; use {', '.join(names)}")
        return [plain]

    return read


def _integer(what: str, value: Any, low: int, high: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", str(value)) and low <= int(value) <= high):
        raise ValueError(f"{what} must be a whole number from {low} to {high}, but is {value!r}")
    return int(value)


def _sizes(text: Any) -> list[int]:
    """One size, or "1MiB..64MiB" for each doubling between two."""
    ends = [parse_bytes(end, "a size") for end in (text.split("..", 1) if isinstance(text, str) else [text])]
    if not _MIN_SIZE_BYTES <= ends[0] <= ends[-1]:
        raise ValueError(f"sizes must rise from at least 1KiB, but are {text!r}")
    return [ends[0] << power for power in range((ends[-1] // ends[0]).bit_length())]


def _shape(text: Any) -> list[tuple[int, ...]]:
    if len(sides := str(text).lower().split("x")) != 3:
        raise ValueError(f'a shape is rows, depth and width, such as "4096x128x64", but is {text!r}')
    return [tuple(_integer("a side of a shape", side, 1, 1 << 24) for side in sides)]


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"seconds must be a number, 0 or more, but is {value!r}")
    return float(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "families": _list_of("families", _one_of("family", FAMILIES)),
    "sizes": _list_of("sizes", _sizes),
    "widths": _list_of("widths", lambda value: [_integer("a width", value, 1, 1024)]),
    "shapes": _list_of("shapes", _shape),
    "dtypes": _list_of("dtypes", _one_of("dtype", DTYPES)),
    "workers": lambda value: _integer("workers", value, 2, 256),
    "seconds": _seconds,
}
