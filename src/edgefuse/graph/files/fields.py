"""Splits lines of text into fields, and tells comments and numbers from other text."""

import csv
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal

from edgefuse.core.errors import GraphError

COMMENTS = ("#", "%", "//")
# As spreadsheets, pandas and NumPy write whole numbers. 1.000 could be a thousand, and 007 is a name.
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,18})(\.00?)?|-?[0-9]\.[0-9]{15,20}e\+[01][0-9]")
_NUMBER = re.compile(
    r"[-+\u2212]?([0-9][0-9.,' \u00a0\u202f]*|[.,][0-9]+)(e[-+]?[0-9]+)?|[-+]?(nan|inf|infinity)", re.I
)

Row = tuple[int, list[str]]  # a line's number, and its fields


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


def has_whole_ids(fields: list[str], source: int = 0, target: int = 1) -> bool:
    ends = (source, target)
    return len(fields) > max(ends) and all(whole_number(fields[at]) is not None for at in ends)


def without_trailer(fields: list[str]) -> list[str]:
    """The fields without what may end any line: empty fields, a comment, or NetworkX's dict of attributes."""
    trailers = (at for at, field in enumerate(fields) if at and re.match(r"\{('|\}$)|(#|%|//)(\s|$)", field))
    end = next(trailers, len(fields))
    while end and not fields[end - 1]:
        end -= 1
    return fields[:end]


def rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without comments. A space as the delimiter stands for any white space."""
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
