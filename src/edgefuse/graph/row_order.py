"""Reorders a layout's rows for schedules with `order=1`: by community, so that neighbours are in cache, then by length.

A mesh or a road network has no communities, and is ordered breadth first. Within a row nothing moves, so no sum
changes. The labels themselves may differ from run to run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from edgefuse.core import watch
from edgefuse.graph.indices import padded
from edgefuse.graph.layouts import Rows, addresses
from edgefuse.jit.compiler import compiled

if TYPE_CHECKING:
    from edgefuse.jit.builder import Builder
    from edgefuse.jit.values import Value

_LABELS = 256
_ROUNDS = 12
_MAX_VOTING_NEIGHBOURS = 48
# The weight of a label's share. With 1, as in modularity, communities merge and outgrow the cache.
_RESOLUTION = 4
_ONE_VOTE = 1 << 20  # in fixed point
_MIN_NODES = 1 << 14  # fewer fit in cache in any order
_SAMPLE_EDGES = 1024
_MESH_SPAN_DIVISOR = 16  # on a mesh, nine edges in ten span fewer than the nodes divided by this
_WINDOW_ROWS = 1024  # are sorted by length together where there are no labels


def _relabel(k: Builder, index: str) -> None:
    """Each node takes the label that is most common among its neighbours, beyond that label's share of the graph."""
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    labels, shares = k.array("labels", "uint16"), k.array("shares", "int64")
    votes = k.local("uint16", _LABELS)
    with k.share(k.integer("rows")) as row:
        for at in range(0, _LABELS // 2, 16):
            (votes.viewed("word") + at).store(k.constant(0, "word").broadcast(16), 16)
        start = pointers[row]
        length = pointers[row + 1] - pointers[row]
        count = length.at_most(_MAX_VOTING_NEIGHBOURS)
        start = start + (length - count) * k.integer("round") // (_ROUNDS - 1)
        best = k.variable(labels[row] - (1 << 50))  # a score, and its label below it
        with k.loop(start, start + count) as position:
            label = labels[columns[position]]
            votes[label] = votes[label] + 1
            score = (votes[label] * _ONE_VOTE - count * shares[label]) * _LABELS + label
            best.value = (score > best.value).select(score, best.value)
        labels[row] = best.value & (_LABELS - 1)


def _search(k: Builder, index: str) -> None:
    """Gives each node its position in a breadth-first search. The "places" start negative."""
    pointers, columns = k.array("pointers", index), k.array("columns", index)
    places, queue = k.array("places", index), k.array("queue", index)
    done, found = k.variable(k.constant(0)), k.variable(k.constant(0))

    def enqueue(node: Value) -> None:
        with k.when(places[node] < 0):
            places[node], queue[found.value] = found.value, node
            found.value = found.value + 1

    with k.loop(0, k.integer("rows")) as start:
        enqueue(start)
        with k.repeat(lambda: done.value < found.value):
            row = queue[done.value]
            done.value = done.value + 1
            with k.loop(pointers[row], pointers[row + 1]) as position:
                enqueue(columns[position])


def _breadth_first(rows: Rows) -> np.ndarray | None:
    """Each node's place, or None if that leaves neighbours far apart."""
    places, queue = np.full((2, rows.num_rows), -1, rows.pointers.dtype)
    arrays = addresses(pointers=rows.pointers, columns=rows.columns, places=places, queue=queue)
    compiled(_search, places.dtype.name).launch(1, arrays | {"rows": rows.num_rows})
    positions = np.random.default_rng(0).integers(0, len(rows.columns), _SAMPLE_EDGES, rows.pointers.dtype)
    gaps = places[np.searchsorted(rows.pointers, positions, "right") - 1] - places[rows.columns[positions]]
    return places.copy() if np.quantile(abs(gaps), 0.9) * _MESH_SPAN_DIVISOR < rows.num_rows else None


class Communities:
    """A label for each row, which its neighbours tend to share, or on a mesh to be near.

    Finding them takes as long as ten or twenty products, so the tuner has it done in steps, one at each call.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._labels: np.ndarray | None = None
        self._rounds_left = 0
        if rows.num_rows != rows.num_columns or rows.num_rows < _MIN_NODES or not len(rows.columns):
            self._labels = np.arange(rows.num_rows) // _WINDOW_ROWS

    @property
    def are_found(self) -> bool:
        return self._labels is not None and not self._rounds_left

    def labels(self) -> np.ndarray:
        while not self.are_found:
            self.step()
        assert self._labels is not None
        return self._labels

    @watch.point("prepare")
    def step(self) -> None:
        """The breadth-first search, and if the graph is no mesh then one round of label propagation at a time."""
        rows = self._rows
        if self._labels is None:
            self._labels = _breadth_first(rows)
            if self._labels is None:
                self._rounds_left = _ROUNDS
                self._labels = np.random.default_rng(0).integers(0, _LABELS, rows.num_rows, np.uint16)
        elif self._rounds_left:
            edges = np.bincount(self._labels, np.diff(rows.pointers), _LABELS)
            shares = (edges * (_RESOLUTION * _ONE_VOTE / len(rows.columns))).astype(np.int64)
            arguments = addresses(
                pointers=rows.pointers, columns=rows.columns, labels=self._labels, shares=shares
            )
            arguments |= {"rows": rows.num_rows, "round": _ROUNDS - self._rounds_left}
            compiled(_relabel, rows.pointers.dtype.name).share(True, arguments)
            self._rounds_left -= 1


def _move_rows(k: Builder, index: str, has_ids: bool) -> None:
    visit, old, new = (k.array(name, index) for name in ("visit", "old", "new"))
    with k.share(k.integer("rows")) as row:
        shift = old[visit[row]] - new[row]
        with k.loop(new[row], new[row + 1]) as position:
            k.array("new_columns", index)[position] = k.array("columns", index)[position + shift]
            edge = k.array("ids", index)[position + shift] if has_ids else position + shift
            k.array("new_ids", index)[position] = edge


def reordered(rows: Rows, labels: np.ndarray) -> Rows:
    dtype = rows.pointers.dtype
    lengths = np.diff(rows.pointers)
    visit = padded(rows.num_rows, dtype)
    pointers = np.zeros(rows.num_rows + 1, dtype)
    by_length = np.argsort(~np.minimum(lengths, 65535).astype(np.uint16), kind="stable")
    visit[:] = by_length[np.argsort(labels[by_length], kind="stable")]
    np.cumsum(lengths[visit], out=pointers[1:])
    columns, ids = padded(len(rows.columns), dtype), padded(len(rows.columns), dtype)
    arguments = addresses(visit=visit, old=rows.pointers, new=pointers, columns=rows.columns, ids=rows.ids)
    arguments |= addresses(new_columns=columns, new_ids=ids) | {"rows": rows.num_rows}
    compiled(_move_rows, dtype.name, rows.ids is not None).share(True, arguments)
    return Rows(pointers, columns, ids, rows.num_columns, visit)
