"""Reads edge lists: with NumPy where they hold plain numbers, and otherwise with the csv module."""

import itertools
import re
import warnings
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import ambiguities, first_row, lookalikes, weights
from edgefuse.graph.files.columns import Columns, choose
from edgefuse.graph.files.fields import COMMENTS, has_whole_ids, is_comment, is_number, rows, without_trailer
from edgefuse.graph.files.node_ids import Collector, Edges
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.source import Contents
from edgefuse.graph.files.table import Table, detect


@dataclass(frozen=True)
class _Layout:
    table: Table
    columns: Columns
    has_integer_ids: bool  # judged by the first rows
    max_fields: int | None  # in a row; with more it may be no edge list. None if it surely is one


def read(options: Options) -> Contents:
    table = detect(options)
    is_certain = options.is_edge_list or table.konect is not None
    if not is_certain:
        lookalikes.check_labelled_matrix(table)
    columns = choose(table, options)
    if not (is_certain or columns.are_ends_known):
        lookalikes.check(table, columns)
    whole = all(has_whole_ids(fields, columns.source, columns.target) for _, fields in table.sample[:20])
    width = len(table.header) or max(len(without_trailer(fields)) for _, fields in table.sample)
    layout = _Layout(table, columns, whole, None if is_certain else max(width, 2))
    for line, fields in table.sample:
        _check_width(layout, line, fields)

    edges = _read_edges(layout, options)
    is_weight_named = columns.are_ends_known or (bool(columns.names) and options.weights)
    if not (is_certain or is_weight_named):
        ambiguities.check_weights(edges, columns)
    if options.bipartite is None and table.konect is None:
        ambiguities.check_kinds(edges, columns)
    bipartite = table.konect == "bip" if options.bipartite is None else options.bipartite
    if table.konect == "sym":
        edges = _both_ways(edges)
    contents = edges.contents(bipartite)
    if options.header is None and not table.header and table.konect is None:
        joint = edges.contents(bipartite=False) if bipartite else contents
        first_row.check(table, joint)
    return contents


def _both_ways(edges: Edges) -> Edges:
    """The edges as listed, and then the reverse of each that is no loop."""
    is_loop = edges.ends[0] == edges.ends[1]
    ends = np.concatenate([edges.ends, edges.ends[::-1, ~is_loop]], axis=1)
    doubled = None if edges.weights is None else np.concatenate([edges.weights, edges.weights[~is_loop]])
    return Edges(ends, doubled, edges.names)


def _check_width(layout: _Layout, line: int, fields: list[str]) -> None:
    if layout.max_fields is None or len(fields) <= layout.max_fields:
        return
    expected = layout.max_fields
    extra = without_trailer(fields)[expected:]
    if extra and (is_number(extra[0]) or (expected == 2 and not layout.has_integer_ids)):
        others = "the header has" if layout.table.header else "the first lines have"
        raise lookalikes.adjacency_list_error(
            f"line {line} has {expected + len(extra)} fields, but {others} {expected}"
        )


def _read_edges(layout: _Layout, options: Options) -> Edges:
    try:
        plain = _read_numbers(layout, options) if layout.has_integer_ids and not options.text_ids else None
        return plain or _read_anything(layout, options)
    except GraphError:
        if options.weights or layout.columns.weight is None:
            raise
    return _read_edges(replace(layout, columns=replace(layout.columns, weight=None)), options)


def _read_numbers(layout: _Layout, options: Options) -> Edges | None:
    """The fast path, by `np.loadtxt`. None if any line is unusual."""
    table = layout.table
    used = layout.columns.used
    kinds = {at: (name, "f8" if name == "weight" else "i8") for name, at in used.items()}
    # Given a type for every column, NumPy stops at a row of another length.
    is_regular = all(len(fields) == layout.max_fields for _, fields in table.sample)
    places = range(max(len(table.sample[0][1]), max(kinds) + 1)) if is_regular else list(kinds)
    try:
        with options.open_text() as file, warnings.catch_warnings(action="error"):
            values = np.loadtxt(
                file,
                [kinds.get(at, (f"unused {at}", "U1")) for at in places],
                delimiter=None if table.delimiter == " " else table.delimiter,
                skiprows=table.first_line - 1,
                usecols=None if is_regular else places,
                comments=None,
                quotechar='"',
                ndmin=1,
            )
    except (ValueError, TypeError, OverflowError, Warning):
        return None
    ends = np.stack([values["source"], values["target"]])
    return Edges(ends, values["weight"].copy() if "weight" in used else None)


def _read_anything(layout: _Layout, options: Options) -> Edges:
    table = layout.table
    columns = layout.columns
    collector = Collector()
    texts: list[str] = []  # of the weights

    def missing(name: str) -> GraphError:
        fix = "; fill it in, or pass weights=False" if name == "weight" else ""
        if len(fields) == 1 and line == table.first_line:
            fix = "; if it is no edge, pass header=True, and if it is one, its delimiter"
        shown = table.delimiter.join(fields)[:60]
        return GraphError(f"line {line} has no {name} in column {columns.used[name] + 1}: {shown!r}{fix}")

    with options.open_text() as file:
        lines = itertools.islice(enumerate(file, 1), table.first_line - 1, None)
        for line, fields in rows(lines, table.delimiter):
            for name, at in (("source", columns.source), ("target", columns.target)):
                if at >= len(fields) or not fields[at]:
                    raise missing(name)
            _check_width(layout, line, fields)
            collector.add(line, fields[columns.source], fields[columns.target])
            if columns.weight is not None:
                texts.append(weights.text_of(fields[columns.weight :]))
                if not texts[-1]:
                    raise missing("weight")
    edges = collector.edges(options.text_ids)
    if edges.names is not None:
        _check_comments(options, table.delimiter, collector.seen)
    return edges if columns.weight is None else replace(edges, weights=weights.parse(texts, collector.lines))


def _check_comments(options: Options, delimiter: str, ids: dict[str, int]) -> None:
    """Refuses a comment that could be an edge, since ids such as hashtags begin as comments do."""
    with options.open_text() as file:
        for number, line in enumerate(file, 1):
            if not (re.match(r"\s*[#%]\w", line) and is_comment(line)):
                continue
            first, *rest = (field.strip() for field in line.split(None if delimiter == " " else delimiter))
            if rest and (first in ids or rest[0] in ids or rest[0].startswith(COMMENTS)):
                raise GraphError(
                    f"line {number} could be a comment or an edge; put the id {first!r} in quotes"
                )
