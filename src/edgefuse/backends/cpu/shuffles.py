"""Generates the step of a stage that rearranges each row's features, by permutes in registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from edgefuse.ir.stage import Permutation

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value


def permutation(k: Builder, spec: Permutation) -> None:
    lanes = k.target.vector_bytes // 4
    with k.loop(0, k.integer("count")) as row:
        source, into = (k.array(place, "float32") + row * k.integer(f"{place} stride") for place in "01")

        @functools.cache
        def vector(number: int) -> Value:
            return (source + number * lanes).load(lanes, min(lanes, spec.source_width - number * lanes))

        for start in range(0, spec.width, lanes):
            columns = spec.columns[start : start + lanes]
            (into + start).store(_gathered(vector, columns, lanes), len(columns))


def _gathered(vector: Callable[[int], Value], columns: Sequence[int], lanes: int) -> Value:
    """A vector that begins with these columns. Each of the source's vectors that holds some takes one permute."""
    places = [divmod(column, lanes) for column in (*columns, *[columns[-1]] * (lanes - len(columns)))]
    first, *others = dict.fromkeys(number for number, _ in places)
    found = vector(first).pick([lane for _, lane in places])
    for other in others:
        chosen = [lanes + lane if number == other else at for at, (number, lane) in enumerate(places)]
        found = found.pick(chosen, vector(other))
    return found
