"""The parts of a plan's file that only a worker's share has. `file.py` writes and reads the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgefuse.frozen.consistency import require, sizes_in
from edgefuse.frozen.sharded.graph import Route, ShareGraph
from edgefuse.graph.indices import checked_copy, checked_pointers, index_dtype
from edgefuse.graph.layouts import Rows
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Expr

_ROUTE_FIELDS = ("rows", "sent", "received")
_LAYOUT_FIELDS = ("pointers", "columns", "ids")

Arrays = dict[str, np.ndarray]


def of_share(graph: ShareGraph, number: Callable[[Expr], int]) -> tuple[dict[str, Any], Arrays]:
    """Its edges are stored as they lie, since sorting them again would change the order of the sums."""
    routes = list(dict.fromkeys(graph.routes.values()))
    arrays = {"input rows": graph.input_rows}
    arrays |= {f"output rows {at}": rows for at, rows in enumerate(graph.output_rows)}
    arrays |= {
        f"route {at} {name}": getattr(each, name) for at, each in enumerate(routes) for name in _ROUTE_FIELDS
    }
    for at, topology in enumerate(graph.topologies):
        arrays |= {f"{name} {at}": getattr(topology.rows(), name) for name in _LAYOUT_FIELDS}
    record = {name: getattr(graph, name) for name in ("worker", "workers", "chunks", "whole", "whole_rows")}
    return record | {
        "routes": [(number(value), routes.index(each)) for value, each in graph.routes.items()]
    }, arrays


def topology_of(arrays: Arrays, at: int, sources: int, targets: int) -> Topology:
    pointers, columns, ids = (arrays.pop(f"{name} {at}") for name in _LAYOUT_FIELDS)
    is_layout = pointers.shape == (targets + 1,) and columns.ndim == 1 and ids.shape == columns.shape
    require(is_layout and columns.dtype.kind == ids.dtype.kind == "i", f"graph {at} has the wrong shape")
    dtype = index_dtype(sources, targets, len(columns))
    checked = (
        checked_pointers(pointers, len(columns), f"graph {at}").astype(dtype),
        checked_copy(columns, sources, "source", dtype),
        checked_copy(ids, len(columns), "edge", dtype),
    )
    return Topology.of_rows(Rows(*checked, sources, is_renumbered=True))


def share_of(record: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], dict[int, Route]]:
    """The fields of a `ShareGraph` but for its routes, and those by their values' numbers. It takes the arrays."""
    pairs = [sizes_in(each) for each in record["routes"]]
    routes = {
        at: Route(*(arrays.pop(f"route {at} {name}") for name in _ROUTE_FIELDS))
        for at in {at for _, at in pairs}
    }
    whole_rows = sizes_in(record["whole_rows"])
    names = ("worker", "workers", "chunks")
    fields = {
        **dict(zip(names, sizes_in([record[name] for name in names]), strict=True)),
        "whole": str(record["whole"]),
        "whole_rows": whole_rows,
        "input_rows": arrays.pop("input rows"),
        "output_rows": tuple(arrays.pop(f"output rows {at}") for at in range(len(whole_rows))),
    }
    return fields, {number: routes[at] for number, at in pairs}
