"""One call of a layer that runs its own code, with lazy gathers."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.decisions import Caller
from edgefuse.frontend.entry import can_gather, gather
from edgefuse.frontend.route import Route, index_content
from edgefuse.frontend.tensor import is_pending
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import location
from edgefuse.graph.indices import as_indices
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.pyg import preconditions, recognition, sizes
from edgefuse.runtime.torch_state import holds_plain_values, is_sharded, on_shards, saved_tensor_hooks

_ENDS = (Domain.SOURCE, Domain.TARGET)


@dataclass
class Visit:
    layer: Any
    caller: Caller
    reason: str  # why nothing ran on our kernels, should that be so
    is_lazy: bool
    edges: int | None  # in the graph that the layer was given, which has passed the size rule
    hooks: object = field(default_factory=saved_tensor_hooks)
    products: int = 0
    routes: dict[Hashable, Route] = field(default_factory=dict)  # by the contents of both ends
    _by_location: dict[Hashable, Route] = field(default_factory=dict)  # where both ends were last seen
    _by_index: dict[Hashable, tuple[Route, Domain]] = field(default_factory=dict)  # by the content of one

    def close(self) -> None:
        for route in self.routes.values():
            route.close()

    def method(self) -> str | None:
        if any(route.reductions for route in self.routes.values()):
            return "its own code, with its messages fused"
        return "its own code, with its sparse products on our kernels" if self.products else None

    def find(self, index: object, values: Any) -> tuple[Route, Domain] | None:
        """A route that has `index` as one of its ends. If `values` are lazy, it is their own."""
        if is_pending(values):
            end = values.cell.route.end_of(index)
            return end and (values.cell.route, end)
        return self._by_index.get(index_content(index, recognition.static_graphs)) if self.routes else None

    def lazy_rows(self, x: Tensor, index: Tensor) -> Tensor | None:
        """x[index] if it can be lazy. A bad index gives None, and so stock's error."""
        if not (self.is_lazy and x.dim() and self.layer.node_dim in (0, -x.dim())):
            return None
        if is_sharded(index):
            ends = _ends_in_caller()
            return on_shards(index, self.lazy_rows, self, x, index, ends) if ends else None
        if sizes.is_tiny_gather(x, index, self.edges):
            self.reason = sizes.TINY_GATHERS
            return None
        return self.local_rows(x, index, None)

    def local_rows(self, x: Tensor, index: Tensor, ends: tuple[Tensor, ...] | None) -> Tensor | None:
        if not can_gather(x, index.numel()) or x.device != index.device:
            return None
        if reason := preconditions.device_refusal(x):
            self.reason = f"x is on {x.device.type}: {reason}"
            return None
        found = self._route_for(index, ends or _ends_in_caller(), len(x))
        return gather(found[0], x, found[1]) if found and len(x) >= found[0].needed[found[1]] else None

    def _route_for(
        self, index: Tensor, ends: tuple[Tensor, ...] | None, rows: int
    ) -> tuple[Route, Domain] | None:
        """Where the ends lie only suggests a route. The content of `index` decides."""
        if ends is None:
            return self.find(index, None)
        where = tuple(map(location, ends))
        route = self._by_location.get(where)
        if route is not None and (end := route.end_of(index)):
            return route, end
        if (route := self._open(ends, rows)) is None:
            return None
        self._by_location[where] = route
        plain = index.as_tensor() if hasattr(index, "as_tensor") else index
        end = dict(zip(where, _ENDS, strict=True)).get(location(plain)) or route.end_of(index)
        return end and (route, end)

    def _open(self, ends: tuple[Tensor, ...], rows: int) -> Route | None:
        is_static = recognition.static_graphs
        contents = tuple(graphs.contents(ends, is_static))
        if contents not in self.routes:
            memo = graphs.memo_of(contents, "lazy", location(ends[0]))
            arrays = [as_indices(end, "edge_index") for end in ends]
            lowest, *needed = memo.once("range", lambda: _range(*arrays))
            if lowest < 0 or min(needed) > rows:
                return None
            # PyG has not said how many nodes the other end has. If it could be as many, that saves padding.
            nodes = tuple(rows if 0.9 * rows < count <= rows else count for count in needed)
            self.routes[contents] = Route(
                memo.once(nodes, lambda: Topology(arrays[0], arrays[1], *nodes)),
                self.caller,
                ends[0].device,
                dict(zip(_ENDS, needed, strict=True)),
                dict(zip(_ENDS, contents, strict=True)),
                is_static,
            )
        route = self.routes[contents]
        self._by_index |= {content: (route, end) for end, content in route.contents.items()}
        return route


@dataclass(frozen=True)
class Stock:
    """A call in which PyG's functions run stock."""

    hooks: object = field(default_factory=saved_tensor_hooks)


_running: ContextVar[Visit | Stock | None] = ContextVar("edgefuse visit", default=None)


@contextmanager
def running(call: Visit | Stock) -> Iterator[None]:
    token = _running.set(call)
    try:
        yield
    finally:
        _running.reset(token)


def _innermost() -> Visit | Stock | None:
    """A checkpoint within a layer is recomputed outside the layer's call, so it must first run as if it were."""
    call = _running.get()
    return call if call is not None and call.hooks == saved_tensor_hooks() else None


def current() -> Visit | None:
    call = _innermost()
    return call if isinstance(call, Visit) else None


def is_stock() -> bool:
    return isinstance(_innermost(), Stock)


def _range(sources: Any, targets: Any) -> list[int]:
    """The lowest node, then the fewest rows that each end needs."""
    bounds = [sources.min(), targets.min(), sources.max(), targets.max()]
    first, second, *highest = (
        torch.stack(bounds) if isinstance(sources, Tensor) else np.stack(bounds)
    ).tolist()
    return [min(first, second), *(node + 1 for node in highest)]


def _ends_in_caller() -> tuple[Tensor, ...] | None:
    """The sources and the targets. A gather is told only one, and the methods that see both must stay scriptable."""
    frame = sys._getframe()
    while frame.f_code.co_name != "_index_select" and frame.f_back is not None:
        frame = frame.f_back
    names = {} if frame.f_back is None else frame.f_back.f_locals
    if "edge_index_j" in names and "edge_index_i" in names:  # a generated `collect`
        ends = [names["edge_index_j"], names["edge_index_i"]]
    elif (
        isinstance(pair := names.get("edge_index"), Tensor)
        and pair.layout == torch.strided
        and pair.shape[:-1] == (2,)
    ):
        ends = [pair[0], pair[1]]
    else:
        return None
    plain = tuple(end.as_tensor() if hasattr(end, "as_tensor") else end for end in ends)
    usable = all(
        (holds_plain_values(end) or is_sharded(end)) and end.dtype in (torch.int32, torch.int64)
        for end in plain
    )
    return plain if usable else None
