"""A call in which a layer runs its own code. Its gathers become lazy tensors, which then look after themselves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.index import ptr2index

from edgefuse.backends.cpu import recycling
from edgefuse.core.decisions import Caller
from edgefuse.frontend.lazy.edge_sets import EdgeSets
from edgefuse.frontend.lazy.entry import can_gather, consider_stages, gather
from edgefuse.graph.indices import plain_index
from edgefuse.graph.matrices import is_sparse_tensor
from edgefuse.pyg import break_even, preconditions
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime.executors import executor_for
from edgefuse.runtime.torch_state import saved_tensor_hooks


@dataclass
class LayerCall:
    layer: Any
    caller: Caller
    refusal: Unsupported  # why nothing ran on our kernels, should that be so
    is_lazy: bool
    edge_count: int | None  # of the graph that the layer was given, which has passed the size rule
    hooks: object = field(default_factory=saved_tensor_hooks)
    products: int = 0  # sparse ones that ran on our kernels
    edge_sets: EdgeSets = field(default_factory=EdgeSets)
    _graph: Any = None
    _ends: tuple[Tensor, ...] | None = None

    def __post_init__(self) -> None:
        self._reductions_before = self.caller.fused_reductions

    def method(self) -> str | None:
        if self.caller.fused_reductions > self._reductions_before:
            return "its own code, with its messages fused"
        return "its own code, with its sparse products on our kernels" if self.products else None

    def begin_propagate(self, graph: Any) -> None:
        """A gather is told only one end of the edges, so it finds the other here."""
        self._graph = graph
        self._ends = None

    def has_edges(self, count: int) -> bool:
        """Whether the layer was given so many edges, or has gathered along so many, as it may with self loops."""
        return count == self.edge_count or any(
            count == each.count for each in self.edge_sets.by_contents.values()
        )

    def lazy_rows(self, x: Tensor, index: Tensor) -> Tensor | None:
        """x[index] if it can be lazy. A bad index gives None, and so stock's error."""
        if not (self.is_lazy and x.dim() and self.layer.node_dim in (0, -x.dim())):
            return None
        if break_even.is_tiny_gather(self.layer, x, index, self.edge_count):
            self.refusal = Unsupported(break_even.TINY_GATHERS)
            return None
        self._ends = self._ends or _ends_of(self._graph, self.layer.flow)
        return executor_for(index).gather(x, index, self._ends, self._gather_lazily)

    def _gather_lazily(self, x: Tensor, index: Tensor, ends: tuple[Tensor, ...] | None) -> Tensor | None:
        if not can_gather(x, index.numel()) or x.device != index.device:
            return None
        if reason := preconditions.device_refusal(x):
            self.refusal = Unsupported(f"x is on {x.device.type}: {reason}")
            return None
        end = self.edge_sets.find(index, ends, len(x))
        if end is None or len(x) < end.edges.needed[end.side]:
            return None
        consider_stages(end.edges, x)
        if end.edges.may_stage:
            recycling.keep_while_alive(self.layer)
        return gather(end.edges, x, end.side)


def _ends_of(graph: Any, flow: str) -> tuple[Tensor, ...] | None:
    """The sources and the targets, as PyG's `propagate` takes them from its first argument."""
    if is_sparse_tensor(graph):
        targets, sources, _ = graph.coo()
    elif not isinstance(graph, Tensor):
        return None
    elif graph.layout == torch.strided:
        first = plain_index(graph)[0]
        second = plain_index(graph)[1]
        sources, targets = (first, second) if flow == "source_to_target" else (second, first)
    elif graph.layout == torch.sparse_csr:
        sources = graph.col_indices()
        targets = ptr2index(graph.crow_indices(), output_size=sources.numel())
    elif graph.layout == torch.sparse_coo:
        targets, sources = graph._indices()
    else:
        return None
    is_usable = all(
        preconditions.is_dense(end) and end.dtype in (torch.int32, torch.int64) for end in (sources, targets)
    )
    return (sources, targets) if is_usable else None


class StockCall(NamedTuple):
    """A call in which PyG's functions run stock."""

    hooks: object


# Wrappers first compare `innermost.get()` with this, which runs no Python function and so suits a tiny call.
PLAIN_STOCK = StockCall(None)
innermost: ContextVar[LayerCall | StockCall | None] = ContextVar("edgefuse layer call", default=None)


@contextmanager
def running(call: LayerCall) -> Iterator[None]:
    token = innermost.set(call)
    try:
        yield
    finally:
        innermost.reset(token)


def run_stock(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its gathers and PyG's functions do not come back to us. A context manager would slow a tiny call by more."""
    hooks = saved_tensor_hooks()
    token = innermost.set(PLAIN_STOCK if hooks is None else StockCall(hooks))
    try:
        return function(*args, **kwargs)
    finally:
        innermost.reset(token)


def _has_hooks_of(call: LayerCall | StockCall) -> bool:
    """A checkpoint within a layer is recomputed outside the layer's call, so it must first run as if it were."""
    return call.hooks == saved_tensor_hooks()


def current() -> LayerCall | None:
    call = innermost.get()
    return call if isinstance(call, LayerCall) and _has_hooks_of(call) else None


def is_stock() -> bool:
    call = innermost.get()
    return isinstance(call, StockCall) and _has_hooks_of(call)
