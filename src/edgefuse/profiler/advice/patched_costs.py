"""The time that a stock step would take under the patch, for `patch.py`.

It is a sum of costs. Each is an amount of work at a rate that was measured on this machine, times a factor. The factors
were fitted to cases of `benchmarks/predictions.py`, which says to which.
"""

import enum

from edgefuse.ir.break_even import MAX_SHARE_OF_ROWS
from edgefuse.machine import workloads
from edgefuse.ops import dropout
from edgefuse.profiler.advice.evidence import Evidence
from edgefuse.profiler.advice.fusable import (
    EDGE_KINDS,
    MIN_SHARE_OF_EDGES,
    Fusable,
    Layer,
    Size,
    touches_matrices,
)
from edgefuse.profiler.recording.steps import Site, Totals
from edgefuse.profiler.recording.work import Kind, Work


class Cost(enum.Enum):
    NODE_PRODUCTS = enum.auto()  # the time of their FLOPs at the rate of our product
    EDGE_PRODUCTS = enum.auto()  # the same, but backward computes those of forward again
    GATHERS = enum.auto()  # the time of our sum on a random graph, for each gather and each scatter
    ATTENTION = enum.auto()  # the time of a FLOP for each feature on an edge, in a layer that has a softmax
    NODE_STREAMS = enum.auto()  # the time to read from memory what stock moves
    EDGE_STREAMS = enum.auto()  # the same, but a stage keeps most of it in cache
    DRAWS = enum.auto()  # the time of our dropout
    LAZY_OPS = enum.auto()  # a trivial torch op, for each op that joins a stage
    LAYERS = enum.auto()  # the same for each layer
    NEW_EDGES = (
        enum.auto()
    )  # the same for each edge that a layer must prepare, as a loader's are new at each step


FACTORS = {
    Cost.NODE_PRODUCTS: 1.4,
    Cost.EDGE_PRODUCTS: 1.75,
    Cost.GATHERS: 0.32,
    Cost.ATTENTION: 40,
    Cost.NODE_STREAMS: 1.2,
    Cost.EDGE_STREAMS: 0.6,
    Cost.DRAWS: 0.5,
    Cost.LAZY_OPS: 80,
    Cost.LAYERS: 120,
    Cost.NEW_EDGES: 0.04,
}
_SHARE_OF_ADAM = 0.4  # of stock's time
_GAP_BETWEEN_OPS_IN_CALLS = 8
_MAX_GAP_BETWEEN_OPS_IN_CALLS = 30
_MAX_FREEING_IN_READS = 3  # the time to hand a large tensor back to the system, over that to read it
_MIN_PROXY = Size(nodes=1 << 13, edges=1 << 16, width=16)
_MIN_PROXY_DEGREE = 8
_MAX_PROXY_WIDTH = 256
_PRODUCT_SHAPE = (1 << 14, 128, 128)
_MIN_BYTES_A_ROW = 128  # a stage reads a vector and writes one, however narrow the row
_FEATURES_A_SCORE = 32  # that take as long as the softmax of an edge
_DROPOUT_ELEMENTS = 1 << 20
_MAX_SPARSE_DENSITY = 0.1  # at which skipping a product's zeros gains nothing
_ONLY_REARRANGE = ("cat", "stack", "select_backward", "slice_backward")  # and so are free in the IR


def draws_negatives(site: Site) -> bool:
    return site.scope.name.startswith("_negative_sampling.py")


class PatchedStep:
    def __init__(self, evidence: Evidence, fusable: Fusable) -> None:
        self._evidence = evidence
        self._fusable = fusable
        self._roofs = evidence.roofs
        self.share_of_nodes, self._share_of_edges = self._shares_that_are_read()
        self._an_element = self._seconds_an_element()
        case = workloads.dropout_case(evidence.bench, _DROPOUT_ELEMENTS)
        self._a_draw = evidence.least_seconds(case) / _DROPOUT_ELEMENTS
        self._a_flop = self._seconds_a_flop()
        self.work = dict.fromkeys(Cost, 0.0)  # the seconds that each factor multiplies
        for layer in fusable.layers:
            self.work[Cost.LAYERS] += self._roofs.call_seconds
            if layer.is_one_kernel and any(loader.makes_graphs for loader in evidence.run.loaders):
                self.work[Cost.NEW_EDGES] += layer.size.edges * self._roofs.call_seconds
            for site, totals in layer.ops:
                self._add(site, totals, layer)
        for site, totals in fusable.staged:
            self._add(site, totals, None)
        for _, totals in fusable.by_type:
            self.work[Cost.LAZY_OPS] += totals.calls * self._roofs.call_seconds
            if totals.example.kind is Kind.PRODUCT:
                self.work[Cost.EDGE_PRODUCTS] += totals.flops * self._a_flop
        self.unchanged_seconds = self._between_ops() + self._optimiser_seconds()
        for site, totals in fusable.unchanged:
            if site.op == "bernoulli_" and totals.written / totals.calls >= 4 * dropout.MIN_ELEMENTS:
                self.work[Cost.DRAWS] += totals.written / 4 * self._a_draw
            elif not draws_negatives(site):
                self.unchanged_seconds += self._with_gaps(totals)

    @property
    def changed_seconds(self) -> float:
        return sum(FACTORS[cost] * seconds for cost, seconds in self.work.items())

    def _with_gaps(self, totals: Totals) -> float:
        return totals.seconds + totals.calls * _GAP_BETWEEN_OPS_IN_CALLS * self._roofs.call_seconds

    def _optimiser_seconds(self) -> float:
        return sum(
            self._with_gaps(totals) * (_SHARE_OF_ADAM if site.scope.name.startswith("Adam") else 1)
            for site, totals in self._evidence.step.totals_by_site.items()
            if site.phase == "optimiser"
        )

    def _between_ops(self) -> float:
        """What is outside ops, and is neither their own Python nor the freeing of their results, stays."""
        step = self._evidence.step
        run = self._evidence.run
        ops = step.totals_by_site.values()
        python = sum(each.calls for each in ops) * _MAX_GAP_BETWEEN_OPS_IN_CALLS * self._roofs.call_seconds
        freeing = _MAX_FREEING_IN_READS * self._roofs.uncached_read_seconds(sum(each.written for each in ops))
        unattributed = step.seconds - step.op_seconds
        return max(unattributed - python - freeing, min(run.other_seconds / run.steps, unattributed), 0)

    def _add(self, site: Site, totals: Totals, layer: Layer | None) -> None:
        work = totals.example
        if work.kind is Kind.VIEW:
            return
        if layer is None or layer.runs_own_code:
            self.work[Cost.LAZY_OPS] += totals.calls * self._roofs.call_seconds
        if work.kind in EDGE_KINDS or site.op == "embedding_dense_backward":
            elements = totals.flops or totals.written / 4
            self.work[Cost.GATHERS] += elements * self._share_of_edges * self._an_element
            return
        if layer and touches_matrices(totals, layer.size.edges, layer.matrix_elements):
            self._add_mixture(site, totals, layer)
            return
        graph = self._graph_of(work, layer)
        share = self.share_of_nodes * (layer.share_of_rows if layer else 1)
        is_in_kernel = layer is not None and layer.is_one_kernel and (graph or layer.share_of_rows < 1)
        if layer and graph and layer.is_one_kernel and site.op == "exp":
            features = totals.calls * work.rows * (graph.width + _FEATURES_A_SCORE)
            self.work[Cost.ATTENTION] += features * self._share_of_edges * self._a_flop
        if work.kind is Kind.RANDOM:
            self.work[Cost.DRAWS] += share * totals.written / 4 * self._a_draw
            return
        if work.kind is Kind.PRODUCT:
            share *= (
                _share_left_on_edges(work, graph) if graph else min(work.density / _MAX_SPARSE_DENSITY, 1)
            )
            seconds = min(totals.flops * self._a_flop, totals.seconds)
            self.work[Cost.EDGE_PRODUCTS if graph else Cost.NODE_PRODUCTS] += share * seconds
        elif is_in_kernel or site.op in _ONLY_REARRANGE:
            return
        least = totals.calls * work.rows * _MIN_BYTES_A_ROW
        moved = self._roofs.uncached_read_seconds(max(totals.read + totals.written, least))
        self.work[Cost.EDGE_STREAMS if graph else Cost.NODE_STREAMS] += share * moved

    def _add_mixture(self, site: Site, totals: Totals, layer: Layer) -> None:
        """The product that makes the edges' matrices moves to the nodes, after a sum on the edges for each factor."""
        if totals.example.kind is Kind.PRODUCT and site.op != "bmm":
            seconds = totals.flops * self._a_flop
            self.work[Cost.NODE_PRODUCTS] += seconds * layer.size.nodes / layer.size.edges
            self.work[Cost.GATHERS] += totals.flops / 2 / layer.size.width * self._an_element

    def _graph_of(self, work: Work, layer: Layer | None) -> Size | None:
        """The graph on whose edges an op works, or None if it works on nodes."""
        sizes = [layer.size] if layer else [size for size in self._fusable.sizes if size.edges > size.nodes]
        return next(
            (size for size in sizes if work.rows > max(size.nodes, MIN_SHARE_OF_EDGES * size.edges)), None
        )

    def _shares_that_are_read(self) -> tuple[float, float]:
        """Of the nodes and of the edges, over all layers. On a sampled batch, each layer computes a hop less."""
        layers = self._fusable.layers
        sites = self._evidence.step.totals_by_site
        needs_all_rows = any("batch_norm" in site.op or site.dtype == "bfloat16" for site in sites)
        if needs_all_rows or not all(layer.may_defer for layer in layers):
            return 1, 1
        shares = [
            share
            for layer in layers
            for site, totals in layer.ops
            if site.phase in ("forward", "evaluation") and totals.example.kind is Kind.SCATTER
            if (share := totals.example.share_of_targets)
        ]
        loader = next((each for each in self._evidence.run.loaders if each.fan_outs), None)
        if loader and loader.share_of_targets:  # which holds even if self loops make every node a target
            shares = [loader.share_of_targets]
        if not shares or (targets := sum(shares) / len(shares)) >= MAX_SHARE_OF_ROWS:
            return 1, 1
        hops = len(loader.fan_outs) if loader else len(layers)
        growth = 1 / targets
        if loader and loader.batch_size and hops > 1 and layers:
            seeds = min(loader.batch_size / max(layer.size.nodes for layer in layers), targets)
            growth = (targets / seeds) ** (1 / (hops - 1))
        nodes = [targets / growth**hop for hop in range(hops)]
        return sum(nodes) / hops, sum(nodes) / targets / hops

    def _seconds_a_flop(self) -> float:
        case = workloads.projection(self._evidence.bench, *_PRODUCT_SHAPE)
        return self._evidence.least_seconds(case) / case.work

    def _seconds_an_element(self) -> float:
        if not self._fusable.sizes:
            return 0
        largest = max(self._fusable.sizes, key=lambda size: size.edges * size.width)
        nodes, edges, width = map(max, largest, _MIN_PROXY)
        width = min(workloads.power_near(width), _MAX_PROXY_WIDTH)
        nodes, degree = workloads.proxy_graph(nodes, edges, width)
        degree = max(degree, _MIN_PROXY_DEGREE)
        case = workloads.sparse_sum(self._evidence.bench, nodes, degree, width)
        return self._evidence.least_seconds(case) / (nodes * degree * width)


def _share_left_on_edges(product: Work, graph: Size) -> float:
    """A Linear on the two ends of each edge, side by side, is applied to the nodes."""
    widest = sorted(product.shape)[1] if product.shape else 0
    if not 2 * graph.width <= widest < 4 * graph.width:
        return 1
    return 1 - 2 * graph.width / widest * (1 - graph.nodes / product.rows)
