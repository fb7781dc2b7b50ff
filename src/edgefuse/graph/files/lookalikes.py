"""Refuses tables whose first rows would pass for an edge list, but may be something else.

Adjacency lists, matrices and triples all begin each line with two ids. Each refusal names the option that settles it.
"""

import re

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import adjacency_lists, column_names
from edgefuse.graph.files.columns import Columns
from edgefuse.graph.files.fields import is_number, whole_number, without_trailer
from edgefuse.graph.files.table import SAMPLE_ROWS, Table

_MAX_UNNAMED_COLUMNS = 8
_DATE_OR_SIGN = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{1,2}:\d\d|[-+]$")
_IF_EDGES = "if it is an edge list, pass format='edges'"

Numbers = list[list[int | None]]  # None where a field is no whole number


def adjacency_list_error(cause: str) -> GraphError:
    return GraphError(
        f"{cause}; if each line lists a node and its neighbours, pass format='adjacency'; "
        f"if it is a METIS file, format='metis'; {_IF_EDGES}"
    )


def triples_error(cause: str, columns: Columns) -> GraphError:
    third = columns.target + 1
    return GraphError(
        f"{cause}; for triples of head, relation and tail, pass columns={columns.source, third}; for a row's label "
        f"and then its edge, columns={columns.target, third}; for an edge in the first two, "
        f"columns={tuple(columns.used.values())}"
    )


def _matrix_error() -> GraphError:
    return GraphError(
        f"it looks like a dense matrix; load it yourself, and save it with scipy.sparse.save_npz; {_IF_EDGES}"
    )


def check(table: Table, columns: Columns) -> None:
    """For a table whose ends were taken by their position alone."""
    rows = [without_trailer(fields)[columns.source :] for _, fields in table.sample]
    if not all(rows):
        return  # the reader names the line that lacks a source
    if any(len(fields) > 1 and re.match(r"\{['}]", fields[1]) for _, fields in table.sample):
        raise GraphError(
            "it is a multi-line adjacency list of NetworkX's; save it with networkx.write_edgelist"
        )
    if adjacency_lists.has_lists_in_cells(rows) or adjacency_lists.has_colons(rows):
        raise adjacency_list_error(f"from line {table.first_line} on, it looks like an adjacency list")
    if not columns.names:
        _check_lengths(table, rows, has_weights=columns.weight is not None)
        if len(set(map(len, rows))) == 1 and all(is_number(field) for row in rows for field in row):
            _check_numbers([list(map(whole_number, row)) for row in rows], columns)
    third = columns.target + 1
    name = columns.names[third] if third < len(columns.names) else ""
    if columns.target > columns.source + 1 or column_names.is_relation(name):
        return
    if _could_be_triples([row for row in rows if len(row) > 2], is_named=bool(name)):
        raise triples_error(f"from line {table.first_line} on, column {third + 1} could hold nodes", columns)


def check_labelled_matrix(table: Table) -> None:
    """Refuses a table whose rows have the labels of its columns, as when pandas saves a square frame."""
    labels = table.column(0)
    width = len(table.header)
    is_square = len(labels) == min(width - 1, SAMPLE_ROWS)
    if width > 3 and is_square and table.header[1 : len(labels) + 1] == labels:
        has_names = not all(map(str.isdigit, labels))
        if has_names or width > 4:  # three edges with weights make a square too
            raise _matrix_error()


def _check_lengths(table: Table, rows: list[list[str]], has_weights: bool) -> None:
    """Rows of different lengths are lists of neighbours, unless what follows the edge is unlike an id."""
    odd = next((at for at, row in enumerate(rows) if len(row) != len(rows[0])), None)
    is_below_count = len(rows[0]) == 1 and len(set(map(len, rows[1:]))) == 1 and len(rows) > 3
    if odd is None or max(map(len, rows)) < 3 or is_below_count:
        return
    if all(row[0].isdigit() for row in rows):
        could_be_lists = all(field.removesuffix(".0").isdigit() for row in rows for field in row)
    else:
        could_be_lists = not has_weights or all(field.isdigit() for row in rows for field in row[1:])
    if could_be_lists:
        line = table.sample[odd][0]
        raise adjacency_list_error(
            f"line {line} has {len(rows[odd])} fields, but line {table.first_line} has {len(rows[0])}"
        )


def _is_matrix(rows: Numbers) -> bool:
    """Whether it is square, and has only zeros and ones, or one value along its diagonal."""
    if not len(rows) == len(rows[0]) > 2:
        return False
    diagonal = {row[at] for at, row in enumerate(rows)}
    return diagonal == {0} or (len(rows) > 3 and diagonal == {1}) or all(set(row) <= {0, 1} for row in rows)


def _check_numbers(rows: Numbers, columns: Columns) -> None:
    """For rows of one length that hold numbers only."""
    width = len(rows[0])
    firsts = [row[0] for row in rows]
    if _is_matrix(rows):
        raise _matrix_error()
    if width < 4:
        return
    limit = 10 * max(end or 0 for row in rows for end in row[:2]) + 1000  # which a timestamp exceeds
    are_ids = [all(n is not None and 0 <= n <= limit for n in column) for column in zip(*rows, strict=True)]
    are_lists = len(set(firsts)) == len(rows) and all(len(set(row[1:])) == width - 1 for row in rows)
    if all(are_ids) and len(rows) == 2:
        raise GraphError(
            f"it has 2 rows of {width} ids; if it is an edge_index, save its transpose; "
            f"if each line lists a node and its neighbours, pass format='adjacency'; {_IF_EDGES}"
        )
    if all(are_ids) and are_lists:
        raise adjacency_list_error(
            f"each line begins with another node, and has {width - 1} more numbers that could be ids"
        )
    if width > _MAX_UNNAMED_COLUMNS:
        raise _matrix_error()
    seconds, thirds = ({row[at] for row in rows} for at in (1, 2))
    if firsts == list(range(len(rows))) and are_ids[2] and len(thirds) > 1 and seconds & thirds:
        first = columns.source
        raise GraphError(
            f"column {first + 1} could number the rows; pass columns={first + 1, first + 2, first + 3} if it does, "
            f"or columns={first, first + 1, first + 2} if it holds the sources"
        )


def _could_be_triples(rows: list[list[str]], is_named: bool) -> bool:
    """Whether the third column is as fit to hold nodes as the second, where there is text among the three."""
    if not rows:
        return False
    firsts, seconds, thirds = columns = [{row[at] for row in rows} for at in range(3)]
    first_numeric, second_numeric, third_numeric = (
        2 * sum(map(is_number, each)) >= len(each) for each in columns
    )
    if third_numeric:  # a weight, unless words stand between two columns of ids
        return not (second_numeric or is_named) and all(map(str.isdigit, firsts | thirds))
    if (first_numeric and second_numeric) or all(map(_DATE_OR_SIGN.match, thirds)):
        return False
    if thirds & (firsts | seconds):
        return True
    are_labels = len(seconds) > 10 and 4 * len(thirds) <= len(seconds)
    return not (firsts & seconds or are_labels)
