"""Reads Matrix Market files through SciPy, and adds line numbers to its errors."""

import io
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.source import Contents, check_memory, open_text

BANNER = re.compile(
    r"^\W*(%MatrixMarket|%%\S*\s+matrix\s+(coordinate|array)\b)", re.IGNORECASE | re.MULTILINE
)
_SIZE_LINE = re.compile(rb"^[ \t]*[^%\s].*\n", re.MULTILINE)
_INTEGER_CHARACTERS = b"0123456789+- \t\n"
_REAL_CHARACTERS = _INTEGER_CHARACTERS + b".eEinfINFatyATY"


def read(path: Path, encoding: str | None) -> Contents:
    with open_text(path, encoding) as file:
        data = file.read().encode("ascii", "replace").rstrip() + b"\n"
    blank_lines = data[: len(data) - len(data.lstrip())].count(b"\n")
    data = data.lstrip()

    def line_at(position: int) -> str:
        return "line " + str(blank_lines + data.count(b"\n", 0, position) + 1)

    try:
        return _parse(data, line_at)
    except GraphError:
        raise
    except (ValueError, OverflowError) as error:
        found = re.match(r"Line (\d+): (.*)", str(error), re.DOTALL)
        line = f"line {blank_lines + int(found[1])}" if found else line_at(len(data) - 1)
        raise GraphError(f"{line}: {found[2] if found else error}") from None


def _parse(data: bytes, line_at: Callable[[int], str]) -> Contents:
    rows, columns, entries, _, field, symmetry = scipy.io.mminfo(io.BytesIO(data))
    sizes = _SIZE_LINE.search(data)
    if field == "complex":
        raise GraphError(f"{line_at(0)}: the matrix is complex, but edge weights must be real")
    if sizes is None:
        raise GraphError(f"{line_at(len(data) - 1)}: the file ends before the line that gives its size")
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
    matrix = scipy.sparse.coo_array(scipy.io.mmread(io.BytesIO(data)))
    weights = None if field == "pattern" else matrix.data.astype(np.float64)
    return Contents(matrix.row, matrix.col, (rows, columns), weights, ids=1)
