"""Picks the columns of an edge list that hold the source, the target and the weight."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgefuse.core.errors import GraphError
from edgefuse.graph.files import column_names, weights
from edgefuse.graph.files.fields import is_number
from edgefuse.graph.files.options import Options
from edgefuse.graph.files.table import Table


@dataclass(frozen=True)
class Columns:
    source: int
    target: int
    weight: int | None
    names: list[str]  # empty if the columns have none that mean anything
    are_ends_known: bool  # whether the caller or the names gave the ends, and not their position alone

    @property
    def used(self) -> dict[str, int]:
        ends = {"source": self.source, "target": self.target}
        return ends if self.weight is None else ends | {"weight": self.weight}


def choose(table: Table, options: Options) -> Columns:
    """Without `options.weights` a third column of numbers may still be chosen, as it can show what the file is."""
    names = _names(table)
    if options.columns is not None:
        return _given(table, names, options.columns, options.weights)
    known = column_names.named_ends(names)
    source, target = known or _first_two(table, names)
    if known and not options.is_edge_list:
        _check_start_and_end(names, source, target)
    if not names or (not table.header and (source, target) == (0, 1)):
        after = 2 * target - source
        weight = after if weights.are_weights([fields[after:] for _, fields in table.sample]) else None
    elif options.weights:
        weight = _named_weight(table, names, (source, target), known is not None)
    else:
        unexplained = [] if known else _unexplained(table, names, (source, target), False)
        weight = target + 1 if target + 1 in unexplained else None
    return Columns(source, target, weight, names, known is not None)


def _names(table: Table) -> list[str]:
    if not table.header:
        is_header = column_names.named_ends(table.comment) or any(map(column_names.is_id, table.comment[:2]))
        return table.comment if is_header else []
    given = [name for name in table.header if not column_names.is_index(name)]
    return [] if all(map(column_names.is_placeholder, given)) else table.header


def _given(table: Table, names: list[str], columns: Sequence[str | int], with_weights: bool) -> Columns:
    places = [table.header.index(each) if isinstance(each, str) else each for each in columns]
    if len(set(places)) < len(places):
        raise GraphError(f"columns={tuple(columns)} gives one column twice")
    return Columns(places[0], places[1], places[2] if with_weights and places[2:] else None, names, True)


def _first_two(table: Table, names: list[str]) -> tuple[int, int]:
    """The first two columns that hold anything and are not named as something else."""
    width = max(len(table.header), *(len(fields) for _, fields in table.sample))
    places = [
        at
        for at in range(min(width, 100))
        if table.column(at) and not (at < len(table.header) and column_names.is_index(table.header[at]))
    ]
    places = [at for at in places if at not in column_names.with_role(names, "weight")]
    if len(names) > max(places, default=0) and len(places) > 2:
        if column_names.is_time(names[places[0]]):
            del places[0]
        elif column_names.is_predicate(names[places[1]]):
            del places[1]
    first, second = places[:2] if len(places) > 1 else (0, 1)
    return first, second


def _check_start_and_end(names: list[str], source: int, target: int) -> None:
    """Behind two other columns, start and end are as likely to be times as nodes."""
    before = [name for name in names[: min(source, target)] if not column_names.is_index(name)]
    if (names[source].lower(), names[target].lower()) == ("start", "end") and len(before) > 1:
        raise GraphError(
            f"the columns {names[source]!r} and {names[target]!r} could hold nodes or times; pass "
            f"columns={names[source], names[target]} or columns={before[0], before[1]}"
        )


def _named_weight(table: Table, names: list[str], ends: tuple[int, int], are_ends_known: bool) -> int | None:
    """The weight's column. A column of numbers is never dropped silently, unless another is named as the weight."""
    named = [at for at in column_names.with_role(names, "weight") if at not in ends]
    candidates = named or _unexplained(table, names, ends, are_ends_known)
    if not candidates:
        return None
    if len(candidates) == 1 and (named or names[candidates[0]] == "0"):  # pandas' name for a Series
        return candidates[0]
    listed = " or ".join(repr(names[at]) for at in candidates[:5])
    source, target, weight = (names[at] if table.header else at for at in (*ends, candidates[0]))
    message = (
        f"the column {listed} could be the weight; pass columns={source, target, weight} to use it, "
        f"or columns={source, target} or weights=False to leave it out"
    )
    if not (are_ends_known or named):
        message += f"; if it holds the targets, pass columns={source, weight} or columns={target, weight}"
    raise GraphError(message)


def _unexplained(table: Table, names: list[str], ends: tuple[int, int], are_ends_known: bool) -> list[int]:
    """The other columns of numbers, less those whose names say that they are neither weights nor ends."""

    def is_explained(name: str, values: list[str]) -> bool:
        is_weight = column_names.with_role([name], "weight")
        if is_weight or column_names.is_index(name) or column_names.is_time(name):
            return True
        if column_names.is_relation(name):  # types are numbered from 0, so a label of -1 is a sign
            return not any(value.startswith("-") for value in values)
        return are_ends_known and column_names.is_id(name)

    others = {at: table.column(at) for at in range(len(names)) if at not in ends}
    numeric = [at for at, values in others.items() if 2 * sum(map(is_number, values)) > len(values)]
    return [at for at in numeric if not is_explained(names[at], others[at])]
