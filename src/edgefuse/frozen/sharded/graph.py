"""What one worker computes of a plan, and which rows it exchanges with the others.

A value that an edge kernel reads as its sources is followed in memory by its *halo*: the rows that other workers own.
Its stage runs in a few *chunks* of rows, and each chunk's rows travel while the next is computed.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from edgefuse.frozen import consistency
from edgefuse.frozen.consistency import require
from edgefuse.frozen.steps import PlanGraph, is_step, row_count
from edgefuse.ir.expressions import Expr

MAX_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class Route:
    """For all values with the same rows. The halo lies by chunk, and within a chunk by owner."""

    rows: np.ndarray  # that it sends, by chunk and then by receiver
    sent: np.ndarray  # [chunks, workers]
    received: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ShareGraph(PlanGraph):
    worker: int
    workers: int
    chunks: int
    whole: str  # a digest, which is equal for the shares of one cut
    routes: Mapping[Expr, Route]
    input_rows: np.ndarray  # of the whole plan's, in the order in which this worker holds them
    output_rows: tuple[np.ndarray, ...]
    whole_rows: tuple[int, ...]  # of each result

    def halo_rows(self, value: Hashable) -> int:
        route = self.routes.get(value)  # type: ignore[call-overload]
        return 0 if route is None else int(route.received.sum())


def check(graph: ShareGraph) -> None:
    """Raises ValueError."""
    require(0 <= graph.worker < graph.workers and 1 <= graph.chunks <= MAX_CHUNKS, "it is no worker's share")
    for value, route in graph.routes.items():
        require(
            is_step(value) and value in graph.steps and value not in graph.results, "it sends no step's rows"
        )
        for counts in (route.sent, route.received):
            is_table = counts.dtype == np.int64 and counts.shape == (graph.chunks, graph.workers)
            require(
                is_table and counts.min() >= 0 and counts.max() < 1 << 40, "an exchange has the wrong shape"
            )
        require(_are_rows(route.rows, int(route.sent.sum()), row_count(value)), "it sends rows that it lacks")
    consistency.check(graph)
    require(graph.input_rows.shape == graph.input_shape[:1], "its input has other rows than it lists")
    lists = zip(graph.results, graph.output_rows, graph.whole_rows, strict=True)
    fit = (_are_rows(rows, row_count(result), count) for result, rows, count in lists)
    require(all(fit), "a result has other rows than it lists")


def _are_rows(rows: np.ndarray, count: int, limit: int) -> bool:
    return rows.dtype == np.int64 and rows.shape == (count,) and bool(((rows >= 0) & (rows < limit)).all())
