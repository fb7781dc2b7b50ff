"""Reads METIS graph files: a line of counts, and then a line of neighbours for each node, numbered from 1."""

import array
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.source import Contents, check_memory, is_symmetric

_COUNTS = re.compile(r"\s*([0-9]{1,18})\s+([0-9]{1,18})(?:\s+([01]{1,3})(?:\s+([0-9]{1,3}))?)?\s*")
_SAMPLE_LINES = 500


@dataclass(frozen=True)
class _Counts:
    line: int
    nodes: int
    edges: int  # each is listed on the lines of both its ends
    node_fields: int  # the node's size and weights, which come before its neighbours
    has_weights: bool


def _lines(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The numbered lines from the counts on, without comments. A blank line is a node with no neighbours."""
    lines = ((number, line) for number, line in enumerate(file, 1) if not line.lstrip().startswith("%"))
    return itertools.dropwhile(lambda each: not each[1].strip(), lines)


def _counts(lines: Iterator[tuple[int, str]]) -> _Counts:
    number, line = next(lines, (1, ""))
    if not (found := _COUNTS.fullmatch(line)):
        raise GraphError(
            f"line {number} of a METIS file must count its nodes and edges, but is {line.strip()[:60]!r}"
        )
    has_sizes, has_node_weights, has_weights = (digit == "1" for digit in (found[3] or "").zfill(3))
    node_fields = has_sizes + has_node_weights * int(found[4] or 1)
    return _Counts(number, int(found[1]), int(found[2]), node_fields, has_weights)


def _neighbours(counts: _Counts, number: int, line: str) -> tuple[list[int], list[float]]:
    """The neighbours on one line, and the weights of the edges to them."""
    fields = line.split()[counts.node_fields :]
    ids, weights = (fields[::2], fields[1::2]) if counts.has_weights else (fields, [])
    try:
        neighbours = list(map(int, ids))
        values = list(map(float, weights))
    except ValueError:
        raise GraphError(f"line {number} must hold numbers only, but is {line.strip()[:60]!r}") from None
    if counts.has_weights and len(values) != len(neighbours):
        raise GraphError(f"line {number} has no weight for its last neighbour")
    if neighbours and not 1 <= min(neighbours) <= max(neighbours) <= counts.nodes:
        stray = next(each for each in neighbours if not 1 <= each <= counts.nodes)
        raise GraphError(f"line {number} has the neighbour {stray}, but the nodes are 1 to {counts.nodes}")
    return neighbours, values


def read(options: Options) -> Contents:
    degrees = array.array("q")
    targets = array.array("q")
    weights = array.array("d")
    with options.open_text() as file:
        lines = _lines(file)
        counts = _counts(lines)
        check_memory(counts.nodes, 2 * counts.edges, f"line {counts.line}")
        for number, line in lines:
            if len(degrees) < counts.nodes:
                neighbours, values = _neighbours(counts, number, line)
                degrees.append(len(neighbours))
                targets.extend(neighbours)
                weights.extend(values)
            elif line.strip():
                raise GraphError(
                    f"line {number} is one too many for the {counts.nodes} nodes of line {counts.line}"
                )
    if len(targets) != 2 * counts.edges:
        raise GraphError(
            f"line {counts.line} counts {counts.edges} edges, which make {2 * counts.edges} neighbours, "
            f"but {len(targets)} are listed"
        )
    ends = np.repeat(np.arange(len(degrees)), degrees), np.array(targets, np.int64) - 1
    if not is_symmetric(*ends):
        raise GraphError("a METIS file lists each edge at both its ends, but this one does not")
    edge_weights = np.array(weights) if counts.has_weights else None
    return Contents(*ends, (counts.nodes, counts.nodes), edge_weights, ids=1)


def recognise(options: Options) -> Contents | None:
    """The graph, if this is a valid METIS file. Reading stops in the first lines of nearly every other file."""
    try:
        contents = read(options)
    except GraphError:
        return None
    with options.open_text() as file:
        lines = _lines(file)
        counts = _counts(lines)
        widths = {len(line.split()) for _, line in itertools.islice(lines, _SAMPLE_LINES)} - {0}
    if counts.edges and widths == {2} and not (counts.node_fields or counts.has_weights):
        raise GraphError(
            "it could be a METIS file, whose first line counts the nodes and edges, or an edge list; "
            "pass format='metis' or format='edges'"
        )
    return contents if counts.edges else None
