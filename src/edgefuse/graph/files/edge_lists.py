"""Edge lists: NumPy reads those of plain numbers, and the csv module all others."""

import array
import itertools
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import columns
from edgefuse.graph.files.columns import COMMENTS, Columns, is_number, whole_number
from edgefuse.graph.files.source import Contents, open_text

Opener = Callable[[], IO[str]]
_FEW_STRAYS = 3


@dataclass(frozen=True)
class Options:
    delimiter: str | None
    header: bool | None
    weights: bool
    text_ids: bool


def read(path: Path, options: Options) -> Contents:
    try:
        return _read(lambda: open_text(path), options)
    except UnicodeDecodeError:
        return _read(lambda: open_text(path, fallback=True), options)


def _read(opened: Opener, options: Options) -> Contents:
    with opened() as file:
        layout = columns.detect(file, options.delimiter, options.header)
    if layout is None:
        raise GraphError("it lists no edges")
    layout = layout if options.weights else replace(layout, weight=None)
    plain = _read_numbers(opened, layout) if layout.whole and not options.text_ids else None
    ends, weights, names = (*plain, None) if plain else _read_anything(opened, layout, options)

    def numbered(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, numbers = _numbered(ends)
        return ids if names is None else names[ids], numbers

    if layout.bipartite:
        (source_ids, sources), (target_ids, targets) = map(numbered, ends)
        return Contents(
            sources, targets, (len(source_ids), len(target_ids)), weights, (source_ids, target_ids)
        )
    ids, numbers = numbered(ends)
    if options.header is None and not layout.has_header:
        _check_first_row(ids, numbers, layout)
    return Contents(numbers[0], numbers[1], (len(ids), len(ids)), weights, ids)


def _numbered(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order, and the place of each of `ends` among them."""
    if ends.dtype.kind == "i" and 0 <= ends.min() <= ends.max() < 4 * ends.size:
        present = np.zeros(ends.max() + 1, bool)
        present[ends] = True
        return np.flatnonzero(present), (np.cumsum(present) - 1)[ends]
    ids, numbers = np.unique(ends, return_inverse=True)
    return ids, numbers.reshape(ends.shape)


def _check_first_row(ids: np.ndarray, numbers: np.ndarray, layout: Columns) -> None:
    """A header can look like an edge: two names that never return, or the counts of nodes and edges."""
    first, edges, uses = ids[numbers[:, 0]].tolist(), numbers.shape[1], np.bincount(numbers.ravel())
    if ids.dtype.kind == "i":
        doubtful = (
            edges > 4
            and first[1] == edges - 1
            and uses[numbers[1, 0]] == 1
            and len(ids) - 2 <= first[0] <= len(ids)
        )
    else:
        doubtful = (uses[numbers[:, 0]] == 1).all() and (uses == 1).mean() < 0.5
    if doubtful:
        raise GraphError(
            f"line {layout.first_line}: {first[0]!r} and {first[1]!r} could be a header or an edge; "
            "pass header=True or header=False"
        )


def _read_numbers(opened: Opener, layout: Columns) -> tuple[np.ndarray, np.ndarray | None] | None:
    """None if any line is unusual."""
    used = {"source": layout.source, "target": layout.target} | (
        {} if layout.weight is None else {"weight": layout.weight}
    )
    try:
        with opened() as file, warnings.catch_warnings():
            warnings.simplefilter("error")
            table = np.loadtxt(
                file,
                [(name, np.float64 if name == "weight" else np.int64) for name in used],
                delimiter=None if layout.delimiter == " " else layout.delimiter,
                skiprows=layout.first_line - 1,
                usecols=list(used.values()),
                comments=None,
                quotechar='"',
                ndmin=1,
            )
    except UnicodeDecodeError:
        raise
    except (ValueError, TypeError, OverflowError, Warning):
        return None
    return np.stack([table["source"], table["target"]]), table["weight"].copy() if "weight" in used else None


def _read_anything(
    opened: Opener, layout: Columns, options: Options
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """The ends and the weights. If the ids are text, the ends are places in the sorted names that come third."""
    seen: dict[str, int] = {}
    ends, lines, texts = array.array("q"), array.array("q"), list[str]()
    with opened() as file:
        numbered = itertools.islice(enumerate(file, 1), layout.first_line - 1, None)
        for line, fields in columns.rows(numbered, layout.delimiter):
            for name, at in (("source", layout.source), ("target", layout.target), ("weight", layout.weight)):
                if at is not None and (at >= len(fields) or not fields[at]):
                    raise GraphError(
                        f"line {line} has no {name} in column {at + 1}: {layout.delimiter.join(fields)[:60]!r}"
                    )
            ends.append(seen.setdefault(fields[layout.source], len(seen)))
            ends.append(seen.setdefault(fields[layout.target], len(seen)))
            lines.append(line)
            if layout.weight is not None:  # NetworkX writes {'weight': 3}
                is_dict = fields[layout.weight] == "{'weight':" and len(fields) > layout.weight + 1
                texts.append(fields[layout.weight + 1].rstrip(",}") if is_dict else fields[layout.weight])
    pairs, names = np.frombuffer(ends, np.int64).reshape(-1, 2).T, list(seen)
    numbers = list(map(whole_number, names))
    is_text = np.array([number is None for number in numbers])
    if (broken := next((at for at, name in enumerate(names) if "\n" in name), None)) is not None:
        raise GraphError(f"line {lines[np.argmax((pairs == broken).any(0))]}: a quote is left open")
    strays = np.flatnonzero(is_text[pairs].any(0))
    if 0 < len(strays) < min(_FEW_STRAYS, len(lines) / 2) and not options.text_ids:
        stray = next(names[at] for at in pairs[:, strays[0]] if is_text[at])
        raise GraphError(
            f"line {lines[strays[0]]} has the id {stray!r} among whole numbers; remove it, or pass text_ids=True"
        )
    weights = None if layout.weight is None else _weights(texts, lines)
    if not (len(strays) or options.text_ids):
        return np.array(numbers, np.int64)[pairs], weights, None
    _check_comments(opened, layout, seen)
    order = sorted(range(len(names)), key=names.__getitem__)
    return np.argsort(order)[pairs], weights, np.array([names[at] for at in order], object)


def _check_comments(opened: Opener, layout: Columns, ids: dict[str, int]) -> None:
    """Names such as hashtags begin as comments do."""
    with opened() as file:
        for number, line in enumerate(file, 1):
            if re.match(r"\s*[#%]\w", line) and columns.is_comment(line):
                fields = [
                    field.strip()
                    for field in line.split(None if layout.delimiter == " " else layout.delimiter)
                ]
                if len(fields) > 1 and (
                    fields[0] in ids or fields[1] in ids or fields[1].startswith(COMMENTS)
                ):
                    raise GraphError(
                        f"line {number} could be a comment or an edge; put the id {fields[0]!r} in quotes"
                    )


def _weights(texts: list[str], lines: array.array) -> np.ndarray:
    """A comma is the decimal mark if some value can only be read so."""
    decimal_comma = any(
        re.search(r",(\d{1,2}|\d{4,})(e.*)?$|^\W?0?,|\d{4},|\..*,", text, re.I) for text in texts
    )
    decimal_point = any(
        re.search(r"\.(\d{1,2}|\d{4,})(e.*)?$|^\W?0?\.|\d{4}\.|,.*\.", text, re.I) for text in texts
    )
    grouping, weights = "." if decimal_comma else ",", np.empty(len(texts))
    for at, text in enumerate(texts):
        digits = re.sub(r"[' \u00a0\u202f]", "", text).replace("\u2212", "-")
        try:
            if not is_number(text) or ("," in text and decimal_comma == decimal_point):
                raise ValueError
            weights[at] = float(digits.replace(grouping, "").replace(",", "."))
        except ValueError:
            raise GraphError(
                f"line {lines[at]}: the weight {text!r} is no number, or could be read in two ways; "
                "write it as 1234.5, or pass weights=False"
            ) from None
    return weights
