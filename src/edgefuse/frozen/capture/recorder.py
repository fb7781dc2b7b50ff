"""The executor that records a plan. Every op runs for real, and those that depend on x also go into the graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals, watch
from edgefuse.core.call_sites import running_modules
from edgefuse.core.trees import tensors_in
from edgefuse.frontend import row_rules, rules
from edgefuse.frontend.views import NoRule, View
from edgefuse.frozen.capture.builder import PlanBuilder
from edgefuse.frozen.capture.escapes import Escapes
from edgefuse.frozen.capture.storages import Storages
from edgefuse.frozen.results import Tree, flatten
from edgefuse.graph.indices import as_array
from edgefuse.graph.matrices import as_matrix
from edgefuse.graph.topology import Topology
from edgefuse.ir.elementwise import for_aten
from edgefuse.ir.expressions import Domain, Expr, Input, Origin
from edgefuse.ir.program import Task, interned
from edgefuse.runtime.eager import Executor
from edgefuse.runtime.torch_state import is_composite, run_parts

_SHAPE_ONLY = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
)
_OPS_THAT_READ = (
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "_unique2",
)
READS_VALUES = (
    "it reads the values of a tensor that follows from the input, and a plan's course cannot depend on them"
)
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_PRODUCTS = {"mm": 0, "addmm": 1, "_sparse_addmm": 1}


class Results(NamedTuple):
    values: list[Expr]
    shapes: list[tuple[int, ...]]
    tree: Tree


class Recorder(Executor, internals.TorchDispatchMode):
    """It sees torch's ops as a dispatch mode, and our kernels through `launch.run`."""

    records_ops = True
    may_run_stock = False
    has_float64 = False
    rules: ClassVar[dict[str, Callable[..., Any]]] = rules.RULES | row_rules.RULES

    def __init__(self, model: object, build: PlanBuilder) -> None:
        super().__init__()
        self.build = build
        self.paused = False
        self.storages = Storages(self.build)
        self.escapes = Escapes(self.escape)
        self.refused: ValueError | None = None  # the first refusal, in case the model catches it
        root = (
            type(model).__name__
            if isinstance(model, torch.nn.Module)
            else getattr(model, "__name__", "the model")
        )
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        self._root = root
        self._names = {id(module): f"{root}.{name}".rstrip(".") for name, module in modules}

    def results_of(self, run: Callable[[], Any]) -> Results:
        """Records the call. Raises ValueError if a plan cannot do the same."""
        token = watch.recorder.set(self)
        try:
            with self.escapes, self:
                out = run()
        finally:
            watch.recorder.reset(token)
        if self.refused is not None:
            raise self.refused
        tensors: list[Tensor] = []
        with self.recording("the result"):
            tree = flatten(out, tensors)
            if wrong := [each.dtype for each in tensors if each.dtype != torch.float32]:
                raise NoRule(
                    f"it must be float32, but is {wrong[0]}; freeze a function that returns the scores"
                )
            if not (tensors and all(map(self.is_from_input, tensors))):
                raise NoRule("it does not depend on x; a layer with cached=True may have kept its features")
            self.build.origin = self.build.origin._replace(op="copy")
            values = [self.build.result(self.storages.read(each), tuple(each.shape)) for each in tensors]
        return Results(values, [tuple(each.shape) for each in tensors], tree)

    def is_from_input(self, tensor: object) -> bool:
        return self.storages.is_live(tensor)

    def escape(self, way: str, tensor: Tensor) -> None:
        if not self.paused and self.is_from_input(tensor):
            with self.recording(way):
                raise NoRule(READS_VALUES)

    @contextmanager
    def recording(self, op: str) -> Iterator[None]:
        module = next(iter(running_modules()), None)
        kind = type(module).__name__
        name = self._names.get(id(module), self._root if module is None else kind)
        self.build.origin = Origin(
            "linear" if op in ("mm", "addmm") else op.removeprefix("native_").strip("_"), name
        )
        was_paused = self.paused
        self.paused = True
        try:
            yield
        except NoRule as refusal:
            where = name if module is None or name == kind else f"{name} ({kind})"
            self.refused = self.refused or ValueError(f"cannot freeze {op} in {where}: {refusal}")
            raise self.refused from None
        finally:
            self.paused = was_paused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.nn.UninitializedParameter in types:
            with self.recording("a lazy layer"):
                raise NoRule("it has no weights yet; run the model once, or load its state")
        if any(kind is not Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a lazy edge tensor or an EdgeIndex, whose own ops come back here
        if (
            not self.paused
            and is_composite(func)
            and any(map(self.is_from_input, tensors_in((args, kwargs))))
        ):
            with self:
                return run_parts(func, args, kwargs)
        name = func._schema.name.partition("::")[2]
        random = torch.Tag.nondeterministic_seeded in func.tags
        if name.startswith("rrelu_with_noise"):
            random = args[4:5] == (True,)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags or name in _UNMARKED_VIEWS
        is_ignored = self.paused or is_view or name in _SHAPE_ONLY
        if is_ignored or not (random or any(map(self.is_from_input, tensors_in((args, kwargs))))):
            return func(*args, **kwargs)
        with self.recording({"_local_scalar_dense": "item"}.get(name, name)):
            if random:
                raise NoRule(
                    "it draws random numbers; call model.eval(), and pass training=self.training to dropout"
                )
            if name in _OPS_THAT_READ and name not in self.rules:
                raise NoRule(READS_VALUES)
            return self._record(func, name, args, kwargs)

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = func._schema.arguments
        stem = name.removesuffix("_")
        if any(each.is_out for each in schema):
            raise NoRule("it has an out= argument")
        given = [*args, *(kwargs.get(each.name, each.default_value) for each in schema[len(args) :])]
        if name == stem and any(map(self._picks_nothing, tensors_in(given))):
            out = func(*args, **kwargs)
            if isinstance(out, Tensor) and not out.numel():
                return out
        folded: tuple[int, ...] = ()
        if (at := _PRODUCTS.get(name)) is not None and self.is_from_input(given[at]):
            given[at] = self.storages.unfolded(given[at])
            folded = given[at].shape[:-1]
        result = self._result(stem, given)
        out = func(*args, **kwargs)
        first, *others = out if isinstance(out, tuple) else (out,)
        if not self._can_hold(first.dtype, stem, given) or not first.is_cpu or not first.numel():
            raise NoRule(
                f"its result is {first.dtype} of shape {list(first.shape)}, and a plan computes rows of float32"
            )
        if name != stem:
            self.storages.overwrite(first, self._broadcast(result, first))
            return out
        first = first.contiguous()
        shaped = first.unflatten(0, folded) if folded else first
        self.storages.fill(shaped, self._broadcast(result, shaped))
        for other in others:
            self.storages.fill(other, None, f"a further result of {name}")
        return (first, *others) if others else first

    def _can_hold(self, dtype: torch.dtype, op: str, given: list[Any]) -> bool:
        """Whether float32 arithmetic gives the values of this op's result."""
        gives_condition = op == "clone" or getattr(for_aten(op), "is_predicate", False)
        return dtype == torch.float32 or (dtype == torch.bool and gives_condition)

    def _picks_nothing(self, value: object) -> bool:
        if not isinstance(value, Tensor) or value.layout is not torch.strided or self.is_from_input(value):
            return False
        return not value.numel() or (value.dtype == torch.bool and not value.any())

    def _broadcast(self, result: View | np.ndarray, like: Tensor) -> View:
        """With the shape of `like`, as `copy_` broadcasts."""
        if not isinstance(result, View) or (result.count == 1 and self.is_from_input(like)):
            live = self.storages.read(like)
            result = self.build.repeated(
                self.build.aligned([result, live], like.dim())[0][0], live.count, live.axis or 0
            )
        result = result.expanded(max(like.dim(), result.dims))
        shape = [1 if dim == result.axis else size for dim, size in enumerate(like.shape)]
        return replace(result, columns=np.broadcast_to(result.columns, shape))

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._operand, value))
        if not isinstance(value, Tensor):
            return value
        if value.layout is not torch.strided or value.is_complex():
            raise NoRule("it takes a sparse or complex tensor")
        if self.is_from_input(value):
            return self.storages.read(value)
        return as_array(value.float() if value.dtype == torch.bfloat16 else value)

    def _result(self, stem: str, given: list[Any]) -> Any:
        if stem in _PRODUCTS and given[_PRODUCTS[stem]].layout is not torch.strided:
            return self._sparse_product(*(given if stem != "mm" else [None, *given, 0, 1]))
        rule = self.rules.get(stem)
        row = for_aten(stem)
        if not (rule or row or stem in ("copy", "fill", "zero")):
            raise NoRule("a plan has no such op")
        operands = self._operand(given)
        if rule:
            return rule(self.build, *operands)
        if row and row.formula:
            numbers = (
                each.item() if isinstance(each, np.ndarray) and each.size == 1 else each for each in operands
            )
            return self.build.map(row.formula, *numbers)
        value = 0.0 if stem == "zero" else operands[1]
        return value if isinstance(value, View) else np.asarray(value)

    def _sparse_product(
        self, start: Tensor | None, sparse: Tensor, x: Tensor, beta: float, alpha: float
    ) -> View:
        matrix = as_matrix(sparse)
        rows = self._operand(x)
        if not isinstance(rows, View) or rows.axis == 1 or matrix.values is None:
            raise NoRule("its dense factor must hold the rows")
        weight = self.build.constant(as_array(matrix.values) * alpha, 0)
        program = interned("product", Input("x", Domain.SOURCE) * Input("weight", Domain.EDGE, False))
        out = self.build.kernel(program, matrix.topology(), {"x": rows, "weight": weight}, 1, x.shape[1])
        return (
            self.build.map(lambda total, old: total + old * beta, out, self._operand(start)) if beta else out
        )

    def record_kernel(
        self, task: Task, topology: Topology, tensors: Mapping[str, Tensor], compute: Callable[[], Tensor]
    ) -> Tensor:
        """Stands in for the launch of one of our kernels, which `compute` makes."""
        program = task.program
        with self.recording(program.name.partition(" of ")[0]):
            out = compute()
            if not out.numel() or not any(self.is_from_input(tensors[read.name]) for read in program.inputs):
                return out
            if task.result != "float32" or set(task.dtypes) != {"float32"}:
                raise NoRule("it is not in float32")
            operands = {read.name: self._rows(tensors[read.name], read) for read in program.inputs}
            result = self.build.kernel(program, topology, operands, task.head_count, task.width)
            self.storages.fill(out, result.reshaped(result.columns.reshape(1, *out.shape[1:])))
            return out

    def _rows(self, tensor: Tensor, read: Input) -> View:
        shared = read.domain is Domain.SHARED
        operand = self._operand(tensor)
        if not tensor.numel():
            raise NoRule("one of its tensors is empty")
        if not isinstance(operand, View):
            return self.build.constant(operand, None if shared else 0)
        if operand.axis is None and not shared:
            if (operand.columns == operand.columns[:1]).all():
                return View(operand.expr, operand.columns[:1])
        elif operand.axis == (None if shared else 0):
            return operand
        raise NoRule("it takes features for rows")
