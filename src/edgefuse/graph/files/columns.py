"""Works out from its first lines how an edge list is laid out."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from edgefuse.core.errors import GraphError

COMMENTS = ("#", "%", "//")
_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE = 500
# As spreadsheets, pandas and NumPy write whole numbers. 1.000 could be a thousand, and 007 is a name.
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})(\.00?)?|-?[0-9]\.[0-9]{15,20}e\+[01][0-9]")
_NUMBER = re.compile(
    r"[-+\u2212]?([0-9][0-9.,' \u00a0\u202f]*|[.,][0-9]+)(e[-+]?[0-9]+)?|[-+]?(nan|inf|infinity)", re.I
)
_ROLES = {
    "source": re.compile(
        r"(source|src|from|start|origin|head|row)(node|vertex)?(id)?|(node|id|vertex)(id)?[1a]"
    ),
    "target": re.compile(
        r"(target|tgt|dst|dest|destination|to|end|tail|col)(node|vertex)?(id)?|(node|id|vertex)(id)?[2b]"
    ),
    "weight": re.compile(r"(edge)?(weights?|w|value)"),
}

Row = tuple[int, list[str]]  # a line's number, and its fields


@dataclass(frozen=True)
class Columns:
    delimiter: str  # a space stands for any white space
    first_line: int
    source: int = 0
    target: int = 1
    weight: int | None = None
    whole: bool = True  # whether the ids seen so far are whole numbers
    has_header: bool = False
    bipartite: bool = False


def is_comment(line: str) -> bool:
    """A spreadsheet's error, such as #N/A, is a bad cell and no comment."""
    line = line.lstrip()
    return line.startswith(COMMENTS) and not re.match(r"#(N/A|[A-Z/0]+[!?])", line)


def whole_number(text: str) -> int | None:
    if not _WHOLE.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and abs(number) < 2**63 else None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, less comments."""
    numbers: list[int] = []

    def data() -> Iterator[str]:
        for number, line in lines:
            if numbers or not is_comment(line):  # inside quotes, nothing is a comment
                numbers.append(number)
                yield " ".join(line.split()) if delimiter == " " else line

    try:
        for fields in csv.reader(data(), delimiter=delimiter, skipinitialspace=True):
            fields = [field.strip() for field in fields]
            if any(fields) and fields != ["\x1a"]:
                yield numbers[0], fields
            numbers.clear()
    except csv.Error as error:
        raise GraphError(f"line {numbers[0]}: {error}; is a quote left open?") from None


def detect(lines: Iterable[str], delimiter: str | None, header: bool | None) -> Columns | None:
    """None if there is no data."""
    head, counted = [], itertools.count(1)
    for number, line in enumerate(lines, 1):
        head.append((number, line))
        if line.strip() and not is_comment(line) and next(counted) >= _SAMPLE:
            break
    if head and (stated := re.fullmatch(r"sep=(.)\n", head[0][1])):
        delimiter, head = delimiter or stated[1], head[1:]
    bipartite = bool(head and re.match(r"% bip\b", head[0][1]))  # KONECT numbers each side from 1
    samples = {each: list(rows(head, each)) for each in ([delimiter] if delimiter else _DELIMITERS)}
    delimiter = max(samples, key=lambda each: _merit(samples[each]))
    if not (sample := samples[delimiter]):
        return None

    start, names = _find_header(sample, delimiter, header)
    data, roles = sample[start:], {role: _column(names, role) for role in _ROLES}
    if not data:
        return None
    if roles["source"] is None or roles["target"] is None:
        named = [at for at, name in enumerate(names) if name and at != roles["weight"]]
        roles["source"], roles["target"] = named[:2] if len(named) > 1 else (0, 1)
    source, target = (roles[end] or 0 for end in ("source", "target"))
    thirds = [fields[2] for _, fields in data if len(fields) > 2]
    if not names and 2 * sum(is_number(text) or text == "{'weight':" for text in thirds) >= len(data):
        roles["weight"] = 2
    whole = all(_has_whole_ids(fields, source, target) for _, fields in data[:20])
    return Columns(delimiter, data[0][0], source, target, roles["weight"], whole, bool(names), bipartite)


def _has_whole_ids(fields: list[str], source: int = 0, target: int = 1) -> bool:
    return len(fields) > max(source, target) and None not in (
        whole_number(fields[source]),
        whole_number(fields[target]),
    )


def _merit(sample: list[Row]) -> tuple[bool, bool, int]:
    """Whether a delimiter gives most rows two whole numbers, or two fields; and how many if not."""
    whole, split = (
        sum(_has_whole_ids(fields) for _, fields in sample),
        sum(len(fields) > 1 for _, fields in sample),
    )
    most = 2 * split > len(sample)
    return 2 * whole > len(sample), most, 0 if most else split


def _column(names: list[str], role: str) -> int | None:
    return next(
        (at for at, name in enumerate(names) if _ROLES[role].fullmatch(re.sub(r"[\W_]", "", name.lower()))),
        None,
    )


def _find_header(sample: list[Row], delimiter: str, header: bool | None) -> tuple[int, list[str]]:
    """Where the data starts, below any title rows; and the names of the columns, if they have any."""
    for at, (_, fields) in enumerate(sample[:20] if header is not False else ()):
        if any(map(is_number, fields)) and _has_whole_ids(fields):
            break
        if None not in (_column(fields, "source"), _column(fields, "target")) and not any(
            map(is_number, fields)
        ):
            return at + 1, fields
    usual = Counter(len(fields) for _, fields in reversed(sample)).most_common(1)[0][0]

    def is_title(fields: list[str]) -> bool:
        narrow = len(fields) != usual if delimiter == " " and usual > 1 else sum(map(bool, fields)) < 2
        return narrow and not all(is_number(field) for field in fields[:2] if field)

    start = next((at for at, (_, fields) in enumerate(sample) if not is_title(fields)), 0)
    if header is not None:
        return (start + 1, sample[start][1]) if header else (start, [])
    # Otherwise a header is a row of words above columns of numbers.
    words = next((at for at in range(start, len(sample)) if any(map(is_number, sample[at][1]))), len(sample))
    below = [fields for _, fields in sample[words:]]
    numeric = any(
        all(len(fields) > at and is_number(fields[at]) for fields in below[:20]) for at in range(usual)
    )
    most = 3 if all(_has_whole_ids(fields) for fields in below[:20]) else 1  # rows of words above the data
    if 0 < words - start <= most and below and numeric:
        return words, sample[words - 1][1]
    return start, []
