"""Reads adjacency lists, in which each line holds a node and then the targets of its edges."""

import itertools
import re

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import fields, first_row, table
from edgefuse.graph.files.node_ids import Collector
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.source import Contents

_NUMBERS = re.compile(r"[0-9\s,;|:\[\]()]*")
_WEIGHT = re.compile(r"\{.*|[0-9]*\.0*[1-9][0-9]*")  # NetworkX's dict, or a fraction
_AFTER_NODE = re.compile(r":(?:\s+|$)")


def _items(cell: str) -> list[str]:
    """The ids in a cell such as "4 5 6", "Bo;Cy" or "['Bo', 'Cy']"."""
    if _NUMBERS.fullmatch(cell):
        return re.findall(r"[0-9]+", cell)
    return [item.strip(" '") for item in re.split(r"[,;|]", cell.strip("[]()"))]


def has_lists_in_cells(rows: list[list[str]]) -> bool:
    """Whether each row is another node, and its second field lists several nodes."""
    nodes = {row[0] for row in rows}
    if len(nodes) < len(rows) or any(len(row) > 2 for row in rows):
        return False
    cells = [row[1] for row in rows if len(row) > 1 and row[1] not in nodes]
    if all(map(str.isdigit, nodes)) and all(map(_NUMBERS.fullmatch, cells)):
        return not all(map(str.isdigit, cells))
    return any(cell.startswith("['") or len(nodes & set(_items(cell))) > 1 for cell in cells)


def has_colons(rows: list[list[str]]) -> bool:
    """Whether every row begins as "0: 4 5 6" or "0:4,5,6" does."""
    if all(":" in field for row in rows for field in row):  # they are part of the ids, or the delimiter
        return False
    return all(_AFTER_NODE.search(row[0]) or re.fullmatch(r"[0-9]+:[0-9]+", row[0]) for row in rows)


def read(options: Options) -> Contents:
    found = table.detect(options)
    # Among names, what looks like a title may be a node with few neighbours.
    first_line = found.first_line if found.header or all(map(fields.is_number, found.column(0))) else 1
    sample = [fields.without_trailer(row) for _, row in found.sample]
    in_cells = has_lists_in_cells(sample)
    colons = has_colons(sample)
    collector = Collector()
    listed = []  # the positions of the loops that stand for each line's own node
    with options.open_text() as file:
        lines = itertools.islice(enumerate(file, 1), first_line - 1, None)
        for line, row in fields.rows(lines, found.delimiter):
            node, *neighbours = _ids(line, row, in_cells, colons)
            listed.append(len(collector.lines))
            for each in (node, *neighbours):  # first a loop, which keeps a node that has no edges
                collector.add(line, node, each)
    is_edge = np.ones(len(collector.lines), bool)
    is_edge[listed] = False
    contents = collector.edges(options.text_ids).contents(bool(options.bipartite), kept=is_edge)
    if options.header is None and not (options.bipartite or found.header) and is_edge[1:2].any():
        first_row.check(found, contents)
    return contents


def _ids(line: int, row: list[str], in_cells: bool, colons: bool) -> list[str]:
    if not row[0]:
        raise GraphError(f"line {line} has no node in column 1")
    has_pairs = row[0].isdigit() and any(re.fullmatch(r"[0-9]+:[0-9.]+", field) for field in row[1:])
    if has_pairs or any(map(_WEIGHT.fullmatch, row[1:])):
        raise GraphError(
            f"line {line} holds weights or attributes, which an adjacency list cannot; save an edge list"
        )
    row = fields.without_trailer(row)
    if (in_cells or colons) and all(map(_NUMBERS.fullmatch, row)):
        return _items(" ".join(row))
    if colons:
        row = [*_AFTER_NODE.split(row[0], maxsplit=1), *row[1:]]
    if colons or in_cells:
        row = [row[0], *itertools.chain.from_iterable(map(_items, row[1:]))]
    return list(filter(None, row))
