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
from edgefuse.frozen.capture.recorder import READS_VALUES, Recorder
from edgefuse.frozen.dynamic import rules
from edgefuse.frozen.dynamic.builder import DynamicBuilder
from edgefuse.frozen.dynamic.examples import Example
from edgefuse.frozen.dynamic.inputs import MASK_DTYPES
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
    *("_to_copy", "copy", "fill", "zero", "add", "sub", "rsub", "neg", "abs", "clamp", "clamp_min"),
    *("clamp_max", "minimum", "maximum", "masked_fill", "sum", "scatter_add", "index_add"),
}
_ITEM = ("item", "_local_scalar_dense")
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
        if name == "__int__" and not args[0].is_floating_point():
            return int(args[0].item())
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
        self._made_up: dict[int, Tensor] = {}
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
        if self.paused or not args:
            return super().__torch_dispatch__(func, types, args, kwargs)
        first = args[0]
        is_live = self.is_from_input(first)
        is_index = is_live and first.dtype in (torch.int32, torch.int64)
        if is_live and func is aten.nonzero.default and first.dim() == 1:
            with self.recording("nonzero"):
                return self._positions(first).view(-1, 1)
        if is_index and func is aten.max.default:
            with self.recording("max"):
                return self._as_made_up(first.new_full((), self._extent(first) - 1))
        if is_index and func.overloadpacket.__name__ in _ITEM:
            with self.recording("item"):
                return self._last_entry(first)
        if any(id(each) in self._made_up for each in tensors_in((args, kwargs))):
            with self.recording(func.overloadpacket.__name__):
                return self._on_made_up(func, args, kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _extent(self, index: Tensor) -> int:
        return self.build.extent(self.storages.read(index), max(int(index.max()) + 1, 1), self._shares_sizes)

    def _as_made_up(self, number: Tensor) -> Tensor:
        self._made_up[id(number)] = number
        return number

    def _on_made_up(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name not in (*_ITEM, "add", "detach") or any(map(self.is_from_input, tensors_in(args))):
            raise NoRule("the largest of some integers may serve only as a number of rows")
        out = func(*args, **kwargs)
        return self._as_made_up(out) if isinstance(out, Tensor) else out

    def _last_entry(self, entry: Tensor) -> int:
        """As in `batch[-1].item() + 1`."""
        length = entry.untyped_storage().nbytes() // entry.element_size()
        if not (self.build.is_dynamic(length) and entry.storage_offset() == length - 1):
            raise NoRule(READS_VALUES)
        vector = entry.as_strided((length,), (1,), 0)
        self.build.require_sorted(self.storages.read(vector), extent := self._extent(vector))
        return extent - 1

    def _positions(self, mask: Tensor) -> Tensor:
        rows = self.build.nonzero(self.storages.read(mask))
        positions = torch.arange(rows.count, device="cpu") % len(mask)
        self.storages.fill(positions, rows)
        return positions

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("index", "index_put", "index_put_"):
            masks = [each for each in args[1] if self.is_from_input(each) and each.dtype in MASK_DTYPES]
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
            is_masking = op == "mul" and any(
                each.dtype == torch.bool for each in tensors
            )  # any other could round
            return (op in _EXACT_ON_INTEGERS or is_masking) and not any(
                each.is_floating_point() for each in tensors
            )
        return dtype == torch.float32
