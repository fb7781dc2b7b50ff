"""Parses sizes such as "4GiB", and formats sizes, times and counts for messages and tables."""

import math
import re

_PREFIXES = "kmgt"


def parse_bytes(size: object, what: str) -> int:
    """From a number, or text such as "1.5GB" or "64KiB". A bare "K" or "M" is binary, as in cache sizes."""
    count = math.nan
    if isinstance(size, int | float) and not isinstance(size, bool):
        count = size
    elif match := re.fullmatch(r"\s*(\d+\.?\d*(?:e\d\d?)?)\s*(?:([kmgt])(i?b|i)?|b)?\s*", str(size).lower()):
        base = 1000 if match[3] == "b" else 1024
        count = float(match[1]) * base ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0)
    if not 1 <= count < math.inf:
        raise ValueError(f'{what} must be a size such as "512MB" or "4GiB", but is {size!r}')
    return round(count)


def three_digits(number: float) -> str:
    magnitude = math.floor(math.log10(abs(number) * 1.0005 or 100))  # the factor makes 99.96 count as 100
    decimals = min(max(2 - magnitude, 0), 4)
    return f"{number:,.{decimals}f}"


def as_bytes(count: float, binary: bool = False) -> str:
    base, names = (1024, ("B", "KiB", "MiB", "GiB")) if binary else (1000, ("B", "kB", "MB", "GB"))
    power = min(int(math.log(max(count, 1), base) + 1e-9), len(names) - 1)
    value = count / base**power
    return f"{int(value) if value == int(value) else three_digits(value)} {names[power]}"


def as_time(seconds: float) -> str:
    scale, name = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{three_digits(seconds * scale)} {name}"


def count_of(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count:,} {thing}s"


def printable(name: str) -> str:
    """Replaces control characters, so that a name from a file cannot send escape codes to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in name)
