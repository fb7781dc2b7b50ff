"""Reads Matrix Market files through SciPy, in such a way that its errors give the file's own line numbers."""

import io
import re

import numpy as np
import scipy.io
import scipy.sparse

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.source import Contents, check_memory

BANNER = re.compile(
    r"^\W*(%MatrixMarket|%%\S*\s+matrix\s+(coordinate|array)\b)", re.IGNORECASE | re.MULTILINE
)
_EXAMPLE = "%%MatrixMarket matrix coordinate real general"
_DATA_LINE = re.compile(rb"^[ \t]*[^%\s].*\n", re.MULTILINE)
_INTEGER_CHARACTERS = b"0123456789+- \t\n"
_REAL_CHARACTERS = _INTEGER_CHARACTERS + b".eEinfINFatyATY"


def read(options: Options) -> Contents:
    with options.open_text() as file:
        data = file.read().encode("ascii", "replace").rstrip() + b"\n"
    blank_lines = data[: len(data) - len(data.lstrip())].count(b"\n")
    # SciPy wants the banner first. Blank lines above it become comments below it, so the rest keep their numbers.
    data = data.lstrip().replace(b"\n", b"\n" + b"%\n" * blank_lines, 1) if blank_lines else data.lstrip()

    def line_at(position: int) -> str:
        return "line " + str(max(data.count(b"\n", 0, position), blank_lines) + 1)

    sizes = _DATA_LINE.search(data)
    if sizes is None:
        raise GraphError(f"{line_at(len(data) - 1)}: the file ends before the line that gives its size")
    if (header := _header(data)) is None:
        banner = data[: data.index(b"\n")]
        if not any(_header(banner + valid_sizes) for valid_sizes in (b"\n1 1 1\n", b"\n1 1\n")):
            raise GraphError(f"{line_at(0)} must be a banner such as {_EXAMPLE!r}, but is {_shown(banner)}")
        raise GraphError(f"{line_at(sizes.start())} must give the matrix's size, but is {_shown(sizes[0])}")
    rows, columns, entries, layout, field, symmetry = header
    if field == "complex":
        raise GraphError(f"{line_at(0)}: the matrix is complex, but edge weights must be real")
    if symmetry != "general" and rows != columns:
        raise GraphError(
            f"{line_at(sizes.start())}: a {symmetry} matrix must be square, but is {rows} by {columns}"
        )
    check_memory(max(rows, columns), entries, line_at(sizes.start()))
    # SciPy stops at the first character that it does not expect, and would read 1,5 as 1.
    allowed = _INTEGER_CHARACTERS if "integer" in field else _REAL_CHARACTERS
    if stray := data[sizes.end() :].translate(None, allowed)[:1]:
        raise GraphError(
            f"{line_at(data.index(stray, sizes.end()))}: {stray.decode()!r} is no part of {field} entries"
        )
    try:
        matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(data)))
    except (ValueError, OverflowError) as error:
        listed = sum(1 for _ in _DATA_LINE.finditer(data, sizes.end()))
        if listed < entries and (layout == "coordinate" or symmetry == "general"):  # SciPy would name no line
            raise GraphError(
                f"{line_at(len(data) - 1)}: the file ends after {listed} of {entries} entries"
            ) from None
        raise GraphError(str(error)) from None
    weights = None if field == "pattern" else matrix.data.astype(np.float64)
    return Contents(matrix.row, matrix.col, (rows, columns), weights, ids=1)


def _shown(line: bytes) -> str:
    return repr(line.decode().strip()[:80])


def _header(data: bytes) -> tuple[int, int, int, str, str, str] | None:
    """What `mminfo` gives, or None if the banner or the line of sizes is invalid."""
    try:
        return scipy.io.mminfo(io.BytesIO(data))
    except (ValueError, OverflowError):
        return None
