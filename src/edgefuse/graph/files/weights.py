"""Turns the fields of an edge list into weights, however their numbers are spelled."""

import re
from collections.abc import Sequence

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.fields import is_comment, is_number

_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})(e.*)?$|^\W?0?,|\d{4},|\..*,", re.I)
_DECIMAL_POINT = re.compile(r"\.(\d{1,2}|\d{4,})(e.*)?$|^\W?0?\.|\d{4}\.|,.*\.", re.I)
_SIGNS = {"+": "1", "-": "-1"}
_IN_ATTRIBUTES = re.compile(r"""[{ ]['"]weight['"]: (?:np\.\w+\()?([^,)} ]+)""")


def text_of(fields: list[str]) -> str:
    """The weight that `fields` begin with, or that NetworkX wrote as {'weight': 3}; empty if there is none."""
    if fields and fields[0].startswith("{"):
        found = _IN_ATTRIBUTES.search(" ".join(fields))
        return found[1] if found else ""
    return _SIGNS.get(fields[0], fields[0]) if fields else ""


def are_weights(rests: list[list[str]]) -> bool:
    """Whether a column without a name holds weights, given each row's fields from that column on."""
    if all(rest[:1] in ([], ["-"]) for rest in rests):  # dashes alone are no signs, but blanks
        return False
    texts = [text for text in map(text_of, rests) if text and not is_comment(text)]
    return bool(texts) and 2 * sum(map(is_number, texts)) >= len(texts)


def parse(texts: list[str], lines: Sequence[int]) -> np.ndarray:
    """A comma is the decimal mark if some value can only be read so."""
    decimal_comma = any(map(_DECIMAL_COMMA.search, texts))
    decimal_point = any(map(_DECIMAL_POINT.search, texts))
    grouping = "." if decimal_comma else ","
    weights = np.empty(len(texts))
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
