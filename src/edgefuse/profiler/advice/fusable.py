"""Sorts the ops of a stock step by what the patch would do with them, for `patch.py`. It mirrors the rules on sizes."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from edgefuse.ir import break_even
from edgefuse.ir.break_even import BreakEven
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.steps import Site, Step, Totals
from edgefuse.profiler.recording.work import Kind, Work
from edgefuse.runtime.stages import MIN_ROWS

Ops = list[tuple[Site, Totals]]
EDGE_KINDS = (Kind.GATHER, Kind.SCATTER, Kind.TORCH_SPARSE)
MIN_SHARE_OF_EDGES = 0.7  # for an op's rows to be the edges, which may yet get self loops
_RELATIONAL_LAYERS = ("RGCNConv", "FastRGCNConv")
_TYPED_LAYERS = (*_RELATIONAL_LAYERS, "HGTConv")
_MIN_BUNDLED_LAYERS = 4
_MAX_RATIO_OF_ROWS = 1.5  # between the batches of one run, or a graph with and without its self loops


class Size(NamedTuple):
    nodes: int
    edges: int
    width: int


class _Path(NamedTuple):
    limit: BreakEven
    is_one_kernel: bool  # its messages are computed in an edge kernel, and not in stages
    may_defer: bool = False
    runs_own_code: bool = False  # on lazy tensors


@dataclass
class Layer:
    """A message-passing layer that would be accelerated."""

    name: str
    size: Size
    ops: Ops
    is_one_kernel: bool
    may_defer: bool
    runs_own_code: bool
    share_of_rows: float  # of those that stock computes; for each relation it computes all nodes
    matrix_elements: int  # of the matrix that stock makes for each edge, or 0


@dataclass
class Fusable:
    layers: list[Layer] = field(default_factory=list)
    gathers: dict[str, Size] = field(default_factory=dict)  # outside layers, by the module or the line
    staged: Ops = field(default_factory=list)  # the ops outside layers that would join a stage
    by_type: Ops = field(default_factory=list)  # those on gathered matrices, which products by type replace
    unchanged: Ops = field(default_factory=list)

    @property
    def sizes(self) -> list[Size]:
        return [*(layer.size for layer in self.layers), *self.gathers.values()]


@functools.cache
def _paths() -> dict[str, _Path]:
    try:
        from edgefuse.pyg import layers, registry  # noqa: F401
    except (ImportError, AttributeError):  # a release of PyG that lacks one of those layers
        return {}

    staged = {kind.__name__: _Path(path.sizes.least, False) for kind, path in registry.STAGED_PATHS.items()}
    fast = registry.FAST_PATHS.items()
    return {kind.__name__: _Path(path.break_even, True, path.may_defer) for kind, path in fast} | staged


def _size_of(ops: Ops) -> Size | None:
    shapes = [totals.example.shape for _, totals in ops if totals.example.kind in EDGE_KINDS]
    return max(
        (Size(*shape) for shape in shapes if shape), key=lambda size: size.edges * size.width, default=None
    )


def _share_of_pairs(ops: Ops, size: Size) -> float:
    """How many of the pairs of a relation and a node can have an edge."""
    sums = [
        totals
        for site, totals in ops
        if site.phase != "backward"
        and totals.example.kind is Kind.SCATTER
        and totals.example.shape[2:] == (size.width,)
    ]
    pairs = sum(totals.calls * size.nodes for totals in sums)
    return min(sum(totals.flops for totals in sums) / size.width / pairs, 1) if pairs else 1


def _matrix_elements(scope: Scope, ops: Ops) -> int:
    """For NNConv, whose matrices take the rows that it gathers to its outputs."""
    if scope.kind != "NNConv" or type(scope.outputs) is not int:
        return 0
    gathered = _size_of(
        [
            (site, totals)
            for site, totals in ops
            if totals.example.kind is Kind.GATHER and site.phase != "backward"
        ]
    )
    return gathered.width * scope.outputs if gathered else 0


def _accelerated(scope: Scope, ops: Ops, siblings: int) -> Layer | None:
    if (size := _size_of(ops)) is None or not size.width:
        return None
    path = _paths().get(scope.kind, _Path(break_even.ANY_MESSAGE, False, runs_own_code=True))
    width = max(size.width, scope.outputs * scope.heads if type(scope.outputs) is int else 0)
    matrix_elements = _matrix_elements(scope, ops)
    width = matrix_elements or width
    is_bundled = scope.parent and scope.parent.kind == "ModuleDict" and siblings >= _MIN_BUNDLED_LAYERS
    is_typed = scope.kind in _TYPED_LAYERS
    if not (is_bundled or is_typed or path.limit.steps(size.edges, width) >= path.limit.min_steps):
        return None
    share = _share_of_pairs(ops, size) if scope.kind in _RELATIONAL_LAYERS else 1
    return Layer(
        scope.name,
        size,
        ops,
        path.is_one_kernel or is_typed,
        path.may_defer,
        path.runs_own_code and not is_typed,
        share,
        matrix_elements,
    )


def _lazy_gather(ops: Ops) -> Size | None:
    """The largest gather of one module or line, if it would give a lazy tensor."""
    has_backward = any(site.phase == "backward" for site, _ in ops)
    rows = [
        (site, totals)
        for site, totals in ops
        if totals.example.kind is Kind.GATHER
        and site.phase != "backward"
        and _takes_whole_rows(totals.example)
    ]
    if (size := _size_of(rows)) is None or size.edges < MIN_ROWS:
        return None
    limit = break_even.STAGE_FROM_TABLE
    is_worth_copying = has_backward or size.edges >= 2 * size.nodes
    return size if is_worth_copying and limit.steps(size.edges, size.width) >= limit.min_steps else None


def touches_matrices(totals: Totals, rows: int, elements: int) -> bool:
    """Whether the op moves a matrix of so many elements for each of about so many rows."""
    return 0 < 4 * MIN_SHARE_OF_EDGES * rows * elements <= (totals.read + totals.written) / totals.calls


def _gathered_matrices(ops: Ops) -> Size | None:
    """The size of a gather such as `weight[types]`, whose width is a matrix's elements, if `bmm` reads it."""
    forward = [(site, totals) for site, totals in ops if site.phase != "backward"]
    size = _size_of([(site, totals) for site, totals in forward if totals.example.kind is Kind.GATHER])
    limit = break_even.STAGE_FROM_TABLE
    if size is None or size.edges < MIN_ROWS or limit.steps(size.edges, size.width) < limit.min_steps:
        return None
    products = [totals.example for site, totals in forward if site.op == "bmm" and totals.example.shape]
    is_read = any(
        work.dtype == "float32" and min(work.shape) > 1 and math.prod(work.shape) == size.edges * size.width
        for work in products
    )
    return size if is_read else None


def _takes_whole_rows(work: Work) -> bool:
    return bool(work.shape) and work.shape[2] in work.widths and work.dtype in ("float32", "bfloat16")


def _joins_stage(site: Site, totals: Totals, rows: set[int]) -> bool:
    work = totals.example
    has_no_rule = work.is_guess and site.op != "embedding_dense_backward"
    if has_no_rule or (work.kind is Kind.PRODUCT and not work.shape) or work.rows < MIN_ROWS:
        return False
    least_bytes = 2 * break_even.STAGE_AFTER_LAYER.min_steps
    is_large = max(totals.read / 2, totals.written) / totals.calls >= least_bytes
    return is_large and any(_are_alike(work.rows, count) for count in rows)


def _gathers_batch_features(work: Work, layers: list[Layer]) -> bool:
    """Whether it is `x[batch.n_id]`, whose rows the first layer would read where they are."""
    if work.kind is not Kind.GATHER or not _takes_whole_rows(work):
        return False
    _, rows, width = work.shape
    is_large = break_even.STAGE.steps(rows, width) >= break_even.STAGE.min_steps
    return is_large and any(layer.may_defer and _are_alike(rows, layer.size.nodes) for layer in layers)


def _are_alike(rows: int, others: int) -> bool:
    return others / _MAX_RATIO_OF_ROWS < rows < others * _MAX_RATIO_OF_ROWS


def fusable_in(step: Step, is_sampled: bool) -> Fusable:
    by_scope: defaultdict[Scope, Ops] = defaultdict(list)
    for site, totals in step.totals_by_site.items():
        if site.phase not in ("loading", "optimiser") and site.device == "cpu":
            layers = [scope for scope in site.scope.ancestry() if scope.is_message_passing]
            by_scope[layers[-1] if layers else site.scope].append((site, totals))
    siblings: defaultdict[Scope | None, int] = defaultdict(int)
    for scope in by_scope:
        siblings[scope.parent] += scope.is_message_passing
    found = Fusable()
    outside: Ops = []
    for scope, ops in by_scope.items():
        if not scope.is_message_passing:
            if size := _gathered_matrices(ops):
                found.by_type += [op for op in ops if touches_matrices(op[1], size.edges, size.width)]
                ops = [op for op in ops if not touches_matrices(op[1], size.edges, size.width)]
            outside += ops
            if size := _lazy_gather(ops):
                found.gathers[scope.name] = size
        elif layer := _accelerated(scope, ops, siblings[scope.parent]):
            found.layers.append(layer)
        else:
            found.unchanged += ops
    rows = {count for size in found.sizes for count in size[:2] if count}
    for site, totals in outside:
        is_features = is_sampled and _gathers_batch_features(totals.example, found.layers)
        is_staged = is_features or _joins_stage(site, totals, rows)
        (found.staged if is_staged else found.unchanged).append((site, totals))
    return found
