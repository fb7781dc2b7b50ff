"""Reorders a layout's rows for schedules with `order=1`: by community, so that neighbours are in cache, then by length.

A mesh or a road network has no communities, and is ordered breadth first. Within a row nothing moves, so no sum
changes. The labels themselves may differ from run to run.
"""

import numpy as np

from edgefuse.core import watch
from edgefuse.graph.indices import padded
from edgefuse.graph.layouts import Rows
from edgefuse.jit.calls import Arguments, Builder, Value, run
from edgefuse.jit.launch import thread_count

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


def _relabel(k: Builder, args: Arguments) -> None:
    """Each node takes the label that is most common among its neighbours, beyond that label's share of the graph."""
    votes = k.local("uint16", _LABELS)
    with k.share(args.num_rows) as row:
        for at in range(0, _LABELS // 2, 16):
            (votes.viewed("word") + at).store(k.constant(0, "word").broadcast(16), 16)
        length = args.pointers[row + 1] - args.pointers[row]
        count = length.at_most(_MAX_VOTING_NEIGHBOURS)
        start = args.pointers[row] + (length - count) * args.turn // (_ROUNDS - 1)
        best = k.variable(args.labels[row] - (1 << 50))  # a score, and its label below it
        with k.loop(start, start + count) as position:
            label = args.labels[args.columns[position]]
            votes[label] += 1
            score = (votes[label] * _ONE_VOTE - count * args.shares[label]) * _LABELS + label
            best.value = score.at_least(best.value)
        args.labels[row] = best.value & (_LABELS - 1)


def _search(k: Builder, args: Arguments) -> None:
    """Gives each node its position in a breadth-first search. The places start negative."""
    done = k.variable(k.constant(0))
    found = k.variable(k.constant(0))

    def enqueue(node: Value) -> None:
        with k.when(args.places[node] < 0):
            args.places[node] = found.value
            args.queue[found.value] = node
            found.value += 1

    with k.loop(0, args.num_rows) as start:
        enqueue(start)
        with k.repeat(lambda: done.value < found.value):
            with k.span(args.pointers, args.queue[done.value]) as position:
                enqueue(args.columns[position])
            done.value += 1


def _breadth_first(rows: Rows) -> np.ndarray | None:
    """Each node's place, or None if that leaves neighbours far apart."""
    places = np.full(rows.num_rows, -1, rows.pointers.dtype)
    run(_search, places=places, queue=np.empty_like(places), **rows.arguments)
    positions = np.random.default_rng(0).integers(0, len(rows.columns), _SAMPLE_EDGES, rows.pointers.dtype)
    gaps = places[np.searchsorted(rows.pointers, positions, "right") - 1] - places[rows.columns[positions]]
    return places if np.quantile(abs(gaps), 0.9) * _MESH_SPAN_DIVISOR < rows.num_rows else None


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
            turn = _ROUNDS - self._rounds_left
            run(
                _relabel,
                threads=thread_count(),
                labels=self._labels,
                shares=shares,
                turn=turn,
                **rows.arguments,
            )
            self._rounds_left -= 1


def _move_rows(k: Builder, args: Arguments) -> None:
    with k.share(args.num_rows) as row:
        shift = args.pointers[args.visit[row]] - args.new_pointers[row]
        with k.span(args.new_pointers, row) as position:
            old = position + shift
            args.new_columns[position] = args.columns[old]
            args.new_ids[position] = old if args.ids is None else args.ids[old]


def reordered(rows: Rows, labels: np.ndarray) -> Rows:
    dtype = rows.pointers.dtype
    lengths = np.diff(rows.pointers)
    visit = padded(rows.num_rows, dtype)
    pointers = np.zeros(rows.num_rows + 1, dtype)
    by_length = np.argsort(~np.minimum(lengths, 65535).astype(np.uint16), kind="stable")
    visit[:] = by_length[np.argsort(labels[by_length], kind="stable")]
    np.cumsum(lengths[visit], out=pointers[1:])
    columns = padded(len(rows.columns), dtype)
    ids = padded(len(rows.columns), dtype)
    arrays = rows.arguments | {"new_pointers": pointers, "new_columns": columns, "new_ids": ids}
    run(_move_rows, threads=thread_count(), visit=visit, ids=rows.ids, **arrays)
    return Rows(pointers, columns, ids, rows.num_columns, visit)
