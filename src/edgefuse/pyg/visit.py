"""One call of a layer that runs its own code, with lazy gathers."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.decisions import Caller
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import location
from edgefuse.graph.indices import as_indices
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Place
from edgefuse.lazy.entry import can_gather, gather
from edgefuse.lazy.route import Route, version
from edgefuse.ops.tracing import holds_plain_values, is_sharded, on_shards
from edgefuse.pyg import guards, recognition


@dataclass
class Visit:
    layer: Any
    caller: Caller
    reason: str  # why nothing ran on our kernels, should that be so
    is_lazy: bool
    borrowable: frozenset[int]
    products: int = 0
    routes: dict[object, Route] = field(default_factory=dict)

    def close(self) -> None:
        for route in self.routes.values():
            route.close()

    def method(self) -> str | None:
        if any(route.reductions for route in self.routes.values()):
            return "its own code, with its messages fused"
        return "its own code, with its sparse products on our kernels" if self.products else None

    def find(self, index: object) -> tuple[Route, Place] | None:
        return next(((route, end) for route in self.routes.values() if (end := route.end_of(index))), None)

    def lazy_rows(self, x: Tensor, index: Tensor) -> Tensor | None:
        """x[index] if it can be lazy. A bad index gives None, and so stock's error."""
        if not (self.is_lazy and x.dim() and self.layer.node_dim in (0, -x.dim())):
            return None
        if is_sharded(index):
            ends = _ends_in_caller()
            return on_shards(index, self.lazy_rows, self, x, index, ends) if ends else None
        return self.local_rows(x, index, None)

    def local_rows(self, x: Tensor, index: Tensor, ends: tuple[Tensor, ...] | None) -> Tensor | None:
        if not can_gather(x, index.numel()) or x.device != index.device:
            return None
        if reason := guards.device_refusal(x):
            self.reason = f"x is on {x.device.type}: {reason}"
            return None
        if self.find(index) is None and (both := ends or _ends_in_caller()):
            self._open(both, len(x))
        found = self.find(index)
        return gather(found[0], x, found[1]) if found and len(x) >= found[0].needed[found[1]] else None

    def _open(self, ends: tuple[Tensor, ...], rows: int) -> None:
        memo = graphs.recognise(ends, "lazy", recognition.static_graphs)
        arrays = [as_indices(end, "edge_index") for end in ends]
        lowest, *needed = memo.once("range", lambda: _range(*arrays))
        if lowest < 0 or min(needed) > rows:
            return
        # PyG has not yet said how many nodes the other end has. If it could be as many, that saves padding.
        sizes = tuple(rows if 0.9 * rows < count <= rows else count for count in needed)
        topology = memo.once(sizes, lambda: Topology(arrays[0], arrays[1], *sizes))
        places = (Place.SOURCE, Place.TARGET)
        route = Route(
            topology, self.caller, ends[0].device, dict(zip(places, needed, strict=True)), self.borrowable
        )
        route.indices = {place: (end, version(end)) for place, end in zip(places, ends, strict=True)}
        self.routes[tuple(map(location, ends))] = route


current: ContextVar[Visit | None] = ContextVar("edgefuse visit", default=None)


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
