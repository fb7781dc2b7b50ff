"""The executor that records a dynamic plan. It follows integer tensors too, and makes up numbers that depend on data.

Where the model asks for `batch.max()`, or picks rows by a mask, it gets a size of its own in place of the true number.
The values that the model then computes are wrong, but only its ops and shapes are kept.
"""

from typing import Any

import torch
from torch import Tensor

from edgefuse.core.trees import tensors_in
from edgefuse.frontend.originals import original
from edgefuse.frontend.views import NoRule
from edgefuse.frozen.capture.escapes import Escapes
from edgefuse.frozen.capture.recorder import Recorder
from edgefuse.frozen.dynamic import rules
from edgefuse.frozen.dynamic.builder import DynamicBuilder
from edgefuse.frozen.dynamic.examples import Example
from edgefuse.graph.matrices import Matrix
from edgefuse.graph.topology import Topology
from edgefuse.ir.elementwise import clamp, for_aten, sqrt
from edgefuse.ir.expressions import ZERO, if_equal
from edgefuse.runtime.eager import LazyGather

aten = torch.ops.aten

_MOVING = {
    "clone",
    "cat",
    "stack",
    "flip",
    "repeat",
    "index",
    "index_select",
    "embedding",
    "where",
    "index_put",
}
_EXACT_ON_INTEGERS = {
    *_MOVING,
    *("_to_copy", "copy", "fill", "zero", "add", "sub", "rsub", "mul", "neg", "abs", "clamp", "clamp_min"),
    *("clamp_max", "minimum", "maximum", "masked_fill", "sum", "scatter_add", "index_add"),
}
_FROM_DEGREES = {
    "divisors": lambda degree: clamp(degree, 1),
    "scales": lambda degree: if_equal(degree, ZERO, ZERO, 1 / sqrt(clamp(degree, 1))),
}


class _Functions(Escapes):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (
            name in ("__getitem__", "__setitem__")
            and type(args[1]) is tuple
            and list not in map(type, args[1])
        ):
            return original(func)(*args)  # its tensors go to the dispatcher
        if name == "one_hot":  # which would look at its input's values
            ids, classes = (*args, *(kwargs or {}).values(), -1)[:2]
            if classes > 0:
                return torch.eye(classes, dtype=torch.int64, device="cpu")[ids]
        return super().__torch_function__(func, types, args, kwargs)


class DynamicRecorder(Recorder):
    sees_values = False
    rules = Recorder.rules | rules.RULES
    build: DynamicBuilder

    def __init__(self, model: object, example: Example, shares_sizes: bool) -> None:
        super().__init__(model, DynamicBuilder(example.sizes))
        self.escapes = _Functions(self.escape)
        self._shares_sizes = shares_sizes
        with self.recording("the input"):
            for given, value in example.inputs.items():
                if isinstance(value, Tensor):
                    is_held = value.dtype == torch.float32 or not value.is_floating_point()
                    self.storages.fill(
                        value, self.build.input(given) if is_held else None, f"{value.dtype} input"
                    )

    def topology(self, matrix: Matrix, loops: int | None, layer: str) -> Topology:
        with self.recording("edge_index"):
            topology = matrix.topology()
            if loops is not None:
                nodes = torch.arange(loops, device="cpu")
                ends = (torch.cat([end, nodes]).numpy() for end in (matrix.columns, matrix.rows))
                topology = Topology(*ends, topology.num_sources, topology.num_targets)  # type: ignore[call-arg,arg-type]
            if not matrix.compressed and loops in (None, min(matrix.shape)):
                sources, targets = (
                    self.build.index_value(self._operand(end)) for end in (matrix.columns, matrix.rows)
                )
                sizes = (topology.num_sources, topology.num_targets)
                self.build.known_edges[topology] = self.build.edges(
                    sources, targets, sizes, loops is not None
                )
                return topology
            raise NoRule("a dynamic plan takes an edge_index, with a self loop on every node or on none")

    def degree_values(self, topology: Any, kind: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        with self.recording(kind):
            out = super().degree_values(topology, kind, dtype, device).clone()
            values = self.build.map(_FROM_DEGREES[kind], self.build.degrees(topology))
            self.storages.fill(out, values.reshaped(values.columns.reshape(1)))
            return out

    def gather(self, x: Tensor, index: Tensor, ends: tuple[Tensor, ...] | None, lazily: LazyGather) -> None:
        """Torch gathers, and the builder fuses that with the scatter."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.paused and args and self._is_live_vector(args[0], func):
            with self.recording(func.overloadpacket.__name__):
                return (
                    self._positions(args[0]).view(-1, 1)
                    if func is aten.nonzero.default
                    else self._largest(args[0])
                )
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _is_live_vector(self, first: Any, func: Any) -> bool:
        if not self.is_from_input(first):
            return False
        is_index = first.dtype in (torch.int32, torch.int64)
        return (func is aten.max.default and is_index) or (func is aten.nonzero.default and first.dim() == 1)

    def _largest(self, index: Tensor) -> Tensor:
        size = self.build.extent(self.storages.read(index), max(int(index.max()) + 1, 1), self._shares_sizes)
        return index.new_full((), size - 1)

    def _positions(self, mask: Tensor) -> Tensor:
        rows = self.build.nonzero(self.storages.read(mask))
        positions = torch.arange(rows.count, device="cpu") % len(mask)
        self.storages.fill(positions, rows)
        return positions

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("index", "index_put", "index_put_"):
            masks = [
                each
                for each in args[1]
                if self.is_from_input(each) and each.dtype in (torch.bool, torch.uint8)
            ]
            is_fill = name != "index" and not any(args[3:]) and args[2].numel() == 1
            if is_fill and len(masks) == len(args[1]) == 1:
                mask = masks[0].view(*masks[0].shape, *[1] * (args[0].dim() - masks[0].dim()))
                fill = aten.masked_fill_.Tensor if name.endswith("_") else aten.masked_fill.Tensor
                given = (args[0], mask, args[2].view(()))
                return super()._record(fill, name.replace("index_put", "masked_fill"), given, {})
            if any(mask.dim() > 1 for mask in masks):
                raise NoRule("it picks elements by a mask over rows and features")
            indices = [
                self._positions(each) if any(each is mask for mask in masks) else each for each in args[1]
            ]
            args = (args[0], indices, *args[2:])
        return super()._record(func, name, args, kwargs)

    def _can_hold(self, dtype: torch.dtype, op: str, given: list[Any]) -> bool:
        """A cast from floats to integers would have to round, and one to conditions would have to compare."""
        tensors = tensors_in(given)
        if dtype == torch.bool:
            is_condition = op in (*_MOVING, "_to_copy") and tensors[op == "where"].dtype == torch.bool
            return is_condition or getattr(for_aten(op), "is_predicate", False)
        if dtype in (torch.int32, torch.int64):
            return op in _EXACT_ON_INTEGERS and not any(each.is_floating_point() for each in tensors)
        return dtype == torch.float32
