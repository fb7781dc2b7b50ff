"""Cuts a plan's graph into shares. Each row keeps its order of summation, so the shares give the whole plan's bits."""

import functools
import hashlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgefuse.frozen.sharded.graph import MAX_CHUNKS, Route, ShareGraph
from edgefuse.frozen.steps import PlanGraph, graph_of, keeps_edges, reads, row_count
from edgefuse.graph import layouts
from edgefuse.graph.indices import padded
from edgefuse.graph.partitioning import partitioner
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, Input, Origin, Rows
from edgefuse.ir.primitives import Argument, Columns, Data, MatMul
from edgefuse.ir.program import EdgeKernel, Fused, RowKernel, interned
from edgefuse.passes.weights import constant

_COPY = interned("halo", Input("rows", Domain.TARGET))
_EDGES_A_ROW = 16  # that take about as long as the work on a node's own row
_MIN_CHUNK_ROWS = 4096
_PIECES = 64  # at least. A worker's rows lie piece by piece, so that an edge's source is often in cache


class _LocalGraph(NamedTuple):
    topology: Topology
    edges: np.ndarray  # the whole graph's numbers for them, ascending


class Cut:
    """Rows are told apart by their number: all values with that many have the same owners."""

    def __init__(self, graph: PlanGraph, workers: int, digest: str) -> None:
        """`digest` stands for the whole plan."""
        self._graph = graph
        self.workers = workers
        rows = row_count(graph.arguments[0])
        self._chunks = max(1, min(MAX_CHUNKS, rows // workers // _MIN_CHUNK_ROWS))
        pieces_each = -(-_PIECES // workers)
        labels = _pieces(graph, rows, workers * pieces_each)
        self._owners: dict[int, np.ndarray] = {rows: labels // pieces_each}
        self._orders = {rows: np.argsort(labels, kind="stable")}
        for step in graph.steps:
            self._assign(step)
        self._digest = hashlib.sha256(f"{digest} {workers}".encode() + labels.tobytes()).hexdigest()
        self._rows = functools.cache(self._computed_rows)
        self._chunk_of = functools.cache(self._chunks_of_rows)
        self._halo = functools.cache(self._halo_rows)

    def _assign(self, step: Expr) -> None:
        """An edge goes with its target, and a target of a new kind with its first source."""
        if topology := graph_of(step):
            layout = topology.rows()
            if topology.num_targets not in self._owners and topology.num_edges:
                firsts = layout.columns[np.minimum(layout.pointers[:-1], topology.num_edges - 1)]
                self._owners[topology.num_targets] = self._owners_of(topology.num_sources)[firsts]
            if keeps_edges(step):
                self._owners.setdefault(
                    topology.num_edges, self._owners_of(topology.num_targets)[topology.edges()[1]]
                )

    def _owners_of(self, count: int) -> np.ndarray:
        return self._owners.setdefault(count, np.arange(count) * self.workers // count)

    def _in_order(self, is_chosen: np.ndarray) -> np.ndarray:
        order = self._orders.get(len(is_chosen))
        return np.flatnonzero(is_chosen) if order is None else order[is_chosen[order]]

    def _computed_rows(self, count: int, worker: int) -> np.ndarray:
        """A worker that owns none computes the first again, so that a single row is on every worker."""
        rows = self._in_order(self._owners_of(count) == worker)
        return rows if len(rows) else np.zeros(1, np.int64)

    def _positions(self, topology: Topology, worker: int) -> tuple[np.ndarray, np.ndarray]:
        """The pointers of the worker's targets, and where their edges lie in the whole layout."""
        whole = topology.rows().pointers
        targets = self._rows(topology.num_targets, worker)
        pointers = np.zeros(len(targets) + 1, whole.dtype)
        np.cumsum(whole[targets + 1] - whole[targets], out=pointers[1:])
        shifts = np.repeat(whole[targets] - pointers[:-1], np.diff(pointers))
        return pointers, shifts + np.arange(pointers[-1], dtype=whole.dtype)

    def _chunks_of_rows(self, count: int) -> np.ndarray:
        """For each row, the chunk in which its owner computes it."""
        chunks = np.zeros(count, np.int64)
        for worker in range(self.workers):
            own = self._in_order(self._owners_of(count) == worker)
            for chunk in range(self._chunks):
                chunks[own[len(own) * chunk // self._chunks :]] = chunk
        return chunks

    def _halo_rows(self, count: int, worker: int) -> np.ndarray:
        is_needed = np.zeros(count, bool)
        for topology in self._graph.topologies:
            if topology.num_sources == count:
                is_needed[topology.rows().columns[self._positions(topology, worker)[1]]] = True
        is_needed[self._rows(count, worker)] = False
        rows = self._in_order(is_needed)
        return rows[np.lexsort((self._owners_of(count)[rows], self._chunk_of(count)[rows]))]

    def _route(self, count: int, worker: int) -> Route | None:
        halos = [self._halo(count, other) for other in range(self.workers)]
        if not any(map(len, halos)):
            return None
        owners = self._owners_of(count)
        chunks = self._chunk_of(count)
        mine = [halo[owners[halo] == worker] for halo in halos]
        parts = [rows[chunks[rows] == chunk] for chunk in range(self._chunks) for rows in mine]
        shape = (self._chunks, self.workers)
        received = np.bincount(
            chunks[halos[worker]] * self.workers + owners[halos[worker]], minlength=len(parts)
        )
        rows = _places(self._rows(count, worker), count)[np.concatenate(parts)]
        return Route(rows, np.array(list(map(len, parts))).reshape(shape), received.reshape(shape))

    def _with_halo(self, count: int, worker: int) -> np.ndarray:
        return np.concatenate([self._rows(count, worker), self._halo(count, worker)])

    def _local_graph(self, topology: Topology, worker: int) -> _LocalGraph:
        whole = topology.rows()
        pointers, positions = self._positions(topology, worker)
        sources = self._with_halo(topology.num_sources, worker)
        places = _places(sources, topology.num_sources).astype(whole.columns.dtype)
        columns = padded(len(positions), places.dtype)
        columns[:] = places[whole.columns[positions]]
        edges = positions if whole.ids is None else whole.ids[positions]
        is_kept = np.zeros(topology.num_edges, bool)
        is_kept[edges] = True
        ids = padded(len(edges), places.dtype)
        ids[:] = np.cumsum(is_kept, dtype=places.dtype)[edges] - 1
        layout = layouts.Rows(pointers, columns, ids, len(sources), is_renumbered=True)
        return _LocalGraph(Topology.of_rows(layout), np.flatnonzero(is_kept))

    def input_rows(self, worker: int) -> np.ndarray:
        return self._rows(row_count(self._graph.arguments[0]), worker)

    def share(self, worker: int) -> ShareGraph:
        """Raises ValueError for a plan that cannot be cut."""
        graph = self._graph
        (argument,) = graph.arguments
        local_graph = functools.cache(lambda topology: self._local_graph(topology, worker))
        route_for = functools.cache(lambda count: self._route(count, worker))
        input_rows = self.input_rows(worker)
        values: dict[Expr, Expr] = {argument: Argument(Rows(len(input_rows)), argument.width)}
        routes: dict[Expr, Route] = {}

        def operand(value: Expr, domain: Domain, topology: Topology | None) -> Expr:
            count = row_count(value)
            if isinstance(value, Columns):
                return Columns(operand(value.operand, domain, topology), value.start, value.width)
            if domain is Domain.EDGE:
                edges = local_graph(topology).edges
                self._check_edges(edges, count, worker, isinstance(value, Data))
                return constant(value.values[edges]) if isinstance(value, Data) else values[value]
            if isinstance(value, Data):
                return constant(
                    value.values[(self._with_halo if domain is Domain.SOURCE else self._rows)(count, worker)]
                )
            local = values[value]
            if domain is Domain.SOURCE and (route := route_for(count)):
                if value is argument or value in graph.results:  # whose memory has no room for a halo
                    local = RowKernel(_COPY, (local,), local.domain, 1, local.width)
                    local.origin = Origin("copy", "the halo")
                routes[local] = route
            return local

        for step in graph.steps:
            topology = graph_of(step)
            given = step.inputs if isinstance(step, MatMul) else step.operands
            operands = [
                operand(each, read.input.domain, topology)
                for each, read in zip(given, reads(step), strict=True)
            ]
            operands += step.operands[len(given) :]
            rows = Rows(len(self._rows(row_count(step), worker)))
            if keeps_edges(step):
                self._check_edges(local_graph(topology).edges, row_count(step), worker, False)
            if isinstance(step, Fused):
                more = {"graph": local_graph(topology).topology} if isinstance(step, EdgeKernel) else {}
                values[step] = replace(step, operands=tuple(operands), domain=rows, **more)  # type: ignore[arg-type]
            else:
                values[step] = step.with_operands(tuple(operands))
            values[step].origin = step.origin
        output_rows = tuple(self._rows(row_count(each), worker) for each in graph.results)
        shapes = zip(graph.results, graph.output_shapes, output_rows, strict=True)
        return ShareGraph(
            arguments=(values[argument],),  # type: ignore[arg-type]
            results=tuple(values[each] for each in graph.results),
            output_shapes=tuple(_own_shape(*each) for each in shapes),
            tree=graph.tree,
            input_shape=(len(input_rows), *graph.input_shape[1:]),
            worker=worker,
            workers=self.workers,
            chunks=self._chunks,
            whole=self._digest,
            routes=routes,
            input_rows=input_rows,
            output_rows=output_rows,
            whole_rows=tuple(map(row_count, graph.results)),
        )

    def _check_edges(self, edges: np.ndarray, count: int, worker: int, is_constant: bool) -> None:
        if not len(edges):
            raise ValueError(f"worker {worker} of {self.workers} would get no edges; use fewer workers")
        if not (is_constant or np.array_equal(edges, self._rows(count, worker))):
            raise ValueError(
                "the plan keeps values on edges that follow the edges' targets in one step and other nodes in "
                "another, so it cannot be cut"
            )


def _places(rows: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` rows that is among these, where."""
    places = np.zeros(count, np.int64)
    places[rows] = np.arange(len(rows))
    return places


def _own_shape(result: Expr, shape: tuple[int, ...], rows: np.ndarray) -> tuple[int, ...]:
    if row_count(result) == 1:
        return shape
    if shape[0] != row_count(result):
        raise ValueError(
            f"a result of shape {list(shape)} cannot be cut, since its rows are not its first dimension"
        )
    return (len(rows), *shape[1:])


def _pieces(graph: PlanGraph, nodes: int, count: int) -> np.ndarray:
    """Each row's piece of the largest graph among the argument's rows. METIS, which a worker may lack, is not used."""
    square = [each for each in graph.topologies if each.num_sources == each.num_targets == nodes]
    if not square:
        return np.arange(nodes) * count // nodes
    topology = max(square, key=lambda each: each.num_edges)

    def build() -> np.ndarray:
        sources, targets = topology.edges()
        return partitioner.cut(
            sources, targets, topology.degrees().astype(np.int64) + _EDGES_A_ROW, count, metis=False
        )

    return topology.memo.once(("pieces", count), build)
