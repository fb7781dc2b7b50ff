"""Works out from the first lines of a text file its delimiter, its header and where its data starts."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import column_names
from edgefuse.graph.files.fields import Row, has_whole_ids, is_comment, is_number, rows, without_trailer
from edgefuse.graph.files.options import Options

_DELIMITERS = ("\t", ";", "|", ",", " ")
SAMPLE_ROWS = 500
_KONECT = re.compile(r"%\s*(sym|asym|bip)\b")


@dataclass(frozen=True)
class Table:
    delimiter: str  # a space stands for any white space
    sample: list[Row]  # the first rows of data
    header: list[str]  # empty if there is none
    comment: list[str]  # the words of a comment just above the data, if there is one for each column
    konect: str | None  # "sym", "asym" or "bip", from the first line of a KONECT file

    @property
    def first_line(self) -> int:
        return self.sample[0][0]

    def column(self, at: int) -> list[str]:
        """The values in the sample that are not empty."""
        return [fields[at] for _, fields in self.sample if len(fields) > at and fields[at]]


def detect(options: Options) -> Table:
    head = []
    counted = itertools.count(1)
    delimiter = options.delimiter
    with options.open_text() as file:
        for number, line in enumerate(file, 1):
            head.append((number, line))
            if line.strip() and not is_comment(line) and next(counted) >= SAMPLE_ROWS:
                break
    if head and (stated := re.fullmatch(r"sep=(.)\n", head[0][1])):
        delimiter = delimiter or stated[1]  # Excel's way to state it
        head = head[1:]
    samples = {each: list(rows(head, each)) for each in ([delimiter] if delimiter else _DELIMITERS)}
    delimiter = max(samples, key=lambda each: _delimiter_rank(samples[each]))
    sample = samples[delimiter]
    start = _header_end(sample, options)
    start, has_header = (start, True) if start else _data_start(sample, delimiter, options.header)
    if start >= len(sample):
        raise GraphError("it lists no edges")

    header = sample[start - 1][1] if has_header else []
    data = sample[start:]
    if header and _has_row_names(header, data):
        header = ["", *header]
    above = [line.strip() for number, line in head if number < data[0][0] and line.strip()]
    konect = _KONECT.match(above[0]) if above else None
    comment = _names_in(above[-1], len(data[0][1])) if above and not header else []
    return Table(delimiter, data, header, comment, konect[1] if konect else None)


def _delimiter_rank(sample: list[Row]) -> tuple[bool, bool, int]:
    """Ranks a delimiter: whether most rows get two whole numbers, whether most get two fields, and else how many do."""
    whole = sum(has_whole_ids(fields) for _, fields in sample)
    split = sum(len(fields) > 1 for _, fields in sample)
    most = 2 * split > len(sample)
    return 2 * whole > len(sample), most, 0 if most else split


def _names_in(line: str, columns: int) -> list[str]:
    """SNAP and numpy.savetxt write the header as a comment."""
    words = re.split(r"[\s,;|]+", line.lstrip("#%/ \t"))
    return words if is_comment(line) and len(words) == columns and all(map(str.isidentifier, words)) else []


def _has_row_names(header: list[str], data: list[Row]) -> bool:
    """R's write.table numbers the rows, and leaves that column out of the header."""
    if not (column_names.named_ends(header) or header[:2] == ["V1", "V2"]) or len(data) < 2:
        return False
    return all(
        len(without_trailer(fields)) == len(header) + 1 and fields[0] == str(count)
        for count, (_, fields) in enumerate(data, 1)
    )


def _header_end(sample: list[Row], options: Options) -> int | None:
    """The row below a header that is known by its names, wherever that stands among the first rows."""
    if wanted := [each for each in options.columns or () if isinstance(each, str)]:
        for at, (_, fields) in enumerate(sample[:20] if options.header is not False else ()):
            if set(wanted) <= set(fields):
                return at + 1
        first = next((fields for _, fields in sample if len(fields) > 1), [])
        raise GraphError(f"no header has the columns {wanted}; the first row is {first[:10]}")
    for at, (_, fields) in enumerate(sample[:20] if options.header is not False else ()):
        if has_whole_ids(fields):
            break
        below = [without_trailer(each) for _, each in sample[at + 1 :]]
        if _is_header(without_trailer(fields) or fields, list(filter(None, below)), is_first=at == 0):
            return at + 1
    return None


def _is_header(fields: list[str], below: list[list[str]], is_first: bool) -> bool:
    names = fields[:-1] if fields[-1] == "0" else fields  # pandas calls an unnamed Series 0
    has_numbers = any(map(is_number, names))
    if not has_numbers and all(column_names.with_role(names, role) for role in ("source", "target")):
        return True
    is_indexed = not fields[0] and len(fields) > 2 and all(fields[1:]) and all(row[0] for row in below)
    labels = {name for name in fields if not column_names.is_index(name)}
    if is_indexed and len(labels) > 1 and labels == set(map(str, range(len(labels)))):
        return True  # a pandas frame whose columns have no names
    fits_rows_below = bool(below) and len(fields) == len(below[0]) >= 2
    if has_numbers or not is_first or not fits_rows_below:
        return False
    if set(fields) & set(itertools.chain(*below)):
        return False
    are_ids = all(re.search(r"[\W_a-z](Id|ID)$|[\W_]id$", name) for name in fields[:2])
    return is_indexed or are_ids


def _data_start(sample: list[Row], delimiter: str, header: bool | None) -> tuple[int, bool]:
    """The first row of data, below any title rows; and whether the row above it is a header."""
    if not sample:
        return 0, False
    usual = Counter(len(fields) for _, fields in reversed(sample)).most_common(1)[0][0]
    uses = Counter(field for _, fields in sample for field in set(fields))

    def is_title(fields: list[str]) -> bool:
        narrow = len(fields) != usual if delimiter == " " and usual > 1 else sum(map(bool, fields)) < 2
        recurring = sum(uses[field] > 1 for field in fields if field and not is_number(field))
        is_data = all(is_number(field.rstrip(":")) for field in fields[:2] if field)
        return narrow and not is_data and 2 * recurring <= sum(map(bool, fields))

    start = next((at for at, (_, fields) in enumerate(sample) if not is_title(fields)), 0)
    if header is not None:
        return start + header, header
    # Otherwise a header is a row of words above columns of numbers.
    words = next((at for at in range(start, len(sample)) if any(map(is_number, sample[at][1]))), len(sample))
    below = [fields for _, fields in sample[words : words + 20]]
    numeric = any(all(len(fields) > at and is_number(fields[at]) for fields in below) for at in range(usual))
    max_word_rows = 3 if all(map(has_whole_ids, below)) else 1
    return (words, True) if 0 < words - start <= max_word_rows and below and numeric else (start, False)
