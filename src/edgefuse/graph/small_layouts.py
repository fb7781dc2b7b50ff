"""Both compressed layouts of a small graph from one call, for `Topology`. They are those that `layouts.py` gives.

On a mini-batch of some thousand edges, the Python between the steps of a sort would take longer than the steps.
"""

from typing import NamedTuple

import numpy as np

from edgefuse.core import watch
from edgefuse.graph.indices import padded
from edgefuse.graph.layouts import Rows
from edgefuse.jit.calls import Arguments, Array, Builder, Value, run

# Under this, a graph's fixed costs in Python outweigh its edges, in the graph cache and the tuner too.
MAX_SMALL_EDGES = 1 << 16
_MAX_NODES = 1 << 16


class Layouts(NamedTuple):
    by_target: Rows
    by_source: Rows


def is_small(num_sources: int, num_targets: int, edges: int) -> bool:
    return edges < MAX_SMALL_EDGES and max(num_sources, num_targets) <= _MAX_NODES


def _count(k: Builder, keys: Array, edges: Value, pointers: Array, rows: Value) -> None:
    """Turns `pointers` from zeros into the start of each row, and then the end."""
    with k.loop(0, edges) as edge:
        pointers[keys[edge] + 1] += 1
    with k.loop(0, rows) as row:
        pointers[row + 1] += pointers[row]


def _sort(k: Builder, args: Arguments) -> list[Value]:
    """Three stable counting sorts: by source, by target, and by source again.

    For each layout, it returns a number that is 0 only if the edges were in its order already.
    """
    _count(k, args.sources, args.edges, args.source_pointers, args.num_sources)
    _count(k, args.targets, args.edges, args.target_pointers, args.num_targets)

    def by(end: str, other_end: str, order: Array | None) -> Value:
        keys, others = getattr(args, f"{end}s"), getattr(args, f"{other_end}s")
        pointers, columns, ids = (getattr(args, f"{end}_{name}") for name in ("pointers", "columns", "ids"))
        with k.loop(0, getattr(args, f"num_{end}s")) as row:
            args.cursors[row] = pointers[row]
        moved = k.variable(k.constant(0))
        with k.loop(0, args.edges) as at:
            edge = at if order is None else order[at]
            key = keys[edge]
            position = args.cursors[key]
            args.cursors[key] = position + 1
            ids[position] = edge
            columns[position] = others[edge]
            moved.value |= position ^ edge
        return moved.value

    by("source", "target", None)
    return [by("target", "source", args.source_ids), by("source", "target", args.target_ids)]


@watch.point("prepare")
def sorted_both_ways(sources: np.ndarray, targets: np.ndarray, num_sources: int, num_targets: int) -> Layouts:
    """The ends are validated copies. Raises CompileError."""
    edges = len(sources)
    dtype = sources.dtype
    source_pointers = np.zeros(num_sources + 1, dtype)
    target_pointers = np.zeros(num_targets + 1, dtype)
    source_columns, source_ids, target_columns, target_ids = (padded(edges, dtype) for _ in range(4))
    moved_by_target, moved_by_source = run(
        _sort,
        sources=sources,
        targets=targets,
        edges=edges,
        num_sources=num_sources,
        num_targets=num_targets,
        cursors=np.empty(max(num_sources, num_targets), dtype),
        source_pointers=source_pointers,
        source_columns=source_columns,
        source_ids=source_ids,
        target_pointers=target_pointers,
        target_columns=target_columns,
        target_ids=target_ids,
    )[:2]
    return Layouts(
        Rows(target_pointers, target_columns, target_ids if moved_by_target else None, num_sources),
        Rows(source_pointers, source_columns, source_ids if moved_by_source else None, num_targets),
    )
