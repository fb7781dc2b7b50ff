"""What a patched layer does when it is called: its staged or fast path, its own code on lazy tensors, or stock.

Whichever it is, the report is told why.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from edgefuse.core import compat, decisions, internals
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.demand import Demand, looks_sampled
from edgefuse.frontend.lazy.entry import to_plain
from edgefuse.frontend.lazy.kernels import DeferringExecutor
from edgefuse.frontend.lazy.ownership import as_lazy, for_reading, owned_if_large
from edgefuse.frontend.lazy.tensor import Lazy, is_deferred
from edgefuse.pyg import break_even, checkpoints, layers, own_code, preconditions  # noqa: F401
from edgefuse.pyg.break_even import is_edge_index, is_sparse_matrix
from edgefuse.pyg.callers import caller_for, demand_of
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.registry import FAST_PATHS, STAGED_PATHS, Outcome
from edgefuse.pyg.typed import sizes as typed_sizes
from edgefuse.runtime import cpu
from edgefuse.runtime.executors import using
from edgefuse.runtime.torch_state import holds_plain_values

active = False  # set by `patch`; a wrapper that someone kept after `unpatch` runs stock

_WRAPPED = "someone else has wrapped MessagePassing.__call__"
_CAN_TRACE = compat.compiler_traces_fast_paths()
_is_exporting = compat.exporting_test()


class _Size(NamedTuple):
    is_tiny: bool  # for the fast path, and for lazy tensors
    suits_stages: bool
    edges: int | None


@compat.constant_when_compiled  # so this runs once, while the compiler traces
def _log_traced(kind: str, reason: str) -> bool:
    decisions.named(f"{kind} under torch.compile").fell_back(reason)
    return True


@compat.constant_when_compiled
def _cpu_obstacle() -> str:
    return cpu.obstacle()


def inherited_call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return super(MessagePassing, layer).__call__(*args, **kwargs)  # looked up each time: torch.fx swaps it


def _trace_layer(stock: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    reason = _untraceable(layer, args, kwargs) if stock is inherited_call else _WRAPPED
    if reason is None:
        try:
            preconditions.check_edges_unwatched(layer)
            preconditions.check_layer(layer)
            return FAST_PATHS[type(layer)].run(layer, *args, **kwargs).result
        except Unsupported as refusal:
            reason = refusal.args[0]
    _log_traced(type(layer).__name__, reason)
    return stock(layer, *args, **kwargs)


def _untraceable(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if not _CAN_TRACE:
        return "the fast paths compile only from torch 2.8 on"
    if _is_exporting():
        return "torch.export traces the stock code"
    if type(layer) not in FAST_PATHS:
        return "it has no fast path, and lazy edge tensors cannot be compiled"
    edge_index = _graph_in(args, kwargs)
    if type(edge_index) is not Tensor or edge_index.layout != torch.strided:
        return "only a plain edge_index can be compiled"
    if internals.functorch_is_active():
        return "a torch.func transform is active"
    if reason := _cpu_obstacle():
        return reason
    return break_even.TINY if break_even.is_tiny(layer, _features_in(args, kwargs), edge_index) else None


def layer_call(stock: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not active:
            return stock(self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return _trace_layer(stock, self, args, kwargs)
        if len(args) > 1:
            # A layer such as GCN2Conv takes two matrices of features first.
            is_third = len(args) > 2 and type(args[1]) is Tensor and args[1].dtype is torch.float32
            graph = args[2] if is_third else args[1]
            if break_even.is_plainly_tiny(self, args[0], graph):
                return _run_tiny(stock, self, graph, args, kwargs)
        graph = _graph_in(args, kwargs)
        pays = typed_sizes.layer_pays(self, args, kwargs)
        is_tiny = break_even.is_tiny(self, _features_in(args, kwargs), graph) if pays is None else not pays
        suits_stages = type(self) in STAGED_PATHS and _suits_stages(self, graph, args, kwargs)
        if is_tiny and not suits_stages:
            return _run_tiny(stock, self, graph, args, kwargs)
        if any(isinstance(value, torch.fx.Proxy) for value in (*args, *kwargs.values())):
            return stock(self, *args, **kwargs)
        if reason := checkpoints.refusal() or (checkpoints.first_ran_lazy(self) and checkpoints.LAZY):
            caller_for(self).fell_back(reason)
            return stock(self, *args, **kwargs)
        return _call_layer(
            stock, self, _Size(is_tiny, suits_stages, break_even.edges_in(graph)), args, kwargs
        )

    return __call__


def _run_tiny(
    stock: Callable[..., Any], layer: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    caller_for(layer).fell_back(break_even.TINY)
    is_known = type(layer) in FAST_PATHS or type(layer) in STAGED_PATHS
    if not is_known and type(graph) is Tensor and graph.layout is torch.strided:
        return stock(layer, *args, **kwargs)
    return own_code.run_stock(stock, layer, *args, **kwargs)


def _suits_stages(layer: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_second = graph is (args[1] if len(args) > 1 else kwargs.get("edge_index"))
    return is_second and break_even.suits_stages(layer, _features_in(args, kwargs), graph)


@torch.compiler.disable
def _call_layer(
    stock: Callable[..., Any], layer: Any, size: _Size, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    caller = caller_for(layer)
    is_lazy = False
    with decisions.calling(caller):
        try:
            preconditions.check_untraced()
            preconditions.check_kernels(caller, (args, kwargs))
            preconditions.check_edges_unwatched(layer)
            is_lazy = not size.is_tiny
            if stock is not inherited_call:
                raise Unsupported(_WRAPPED)
            demand = demand_of(layer)
            *result, method = _fast_path(layer, size, demand, args, kwargs)
        except Unsupported as error:
            refusal = Unsupported(*error.args)  # without the traceback, which holds the layer's tensors
        else:
            caller.ran(method)
            return owned_if_large(result, demand, size.edges or 0)
        call = own_code.LayerCall(layer, caller, refusal, is_lazy, size.edges)
        return _run_own_code(call, stock, args, kwargs)


def _run_own_code(
    call: own_code.LayerCall, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        with own_code.running(call):
            result = [stock(call.layer, *args, **kwargs)]
        if call.edge_sets.by_contents:
            result[0] = map_tensors(_for_the_program, result[0], Lazy)
        return owned_if_large(result) if call.method() else result[0]
    finally:
        if method := call.method():
            call.caller.ran(method)
        elif call.edge_sets.by_contents and type(call.layer) not in FAST_PATHS:
            call.caller.fell_back("its messages were materialised before it reduced them")
        else:
            call.caller.fell_back(str(call.refusal), call.refusal.cause)


def _for_the_program(tensor: Lazy) -> Tensor:
    return tensor if is_deferred(tensor) and deferral.can_hand_out(tensor) else to_plain(tensor)


def _fast_path(
    layer: Any, size: _Size, demand: Demand, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Outcome:
    path = FAST_PATHS.get(type(layer))
    if path is None and not size.suits_stages:
        raise Unsupported(
            "it has no fast path, and gathers no plain floating-point [nodes, ...] tensor on the CPU or CUDA"
        )
    preconditions.check_layer(layer)
    if path and path.may_defer and not size.is_tiny and _defers(layer, demand, args, kwargs):
        features = _replaced(args[0], as_lazy)
        others, kwargs = _replaced((args[1:], kwargs), for_reading)
        with using(DeferringExecutor(demand)):
            result, method = _run(path.run, layer, (features, *others), kwargs)
        return Outcome(result, f"{method}, for the rows that are read")
    if size.suits_stages:
        try:
            return _run(STAGED_PATHS[type(layer)].run, layer, args, kwargs)
        except Unsupported:
            if path is None or size.is_tiny:
                raise
    assert path is not None
    if any(map(is_deferred, tensors_in((args, kwargs)))) and _keeps_inputs_to_itself(layer):
        args, kwargs = _replaced((args, kwargs), for_reading)
    return _run(path.run, layer, args, kwargs)


def _keeps_inputs_to_itself(layer: Any) -> bool:
    """A hook could change its input, and a layer of no hops returns it."""
    return all(map(preconditions.is_untouched, layer.modules())) and getattr(layer, "K", 1) > 0


def _defers(layer: Any, demand: Demand, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if demand.is_first_call and _can_defer(layer, args):
        targets = len(tensors_in(args[:1])[-1])
        is_large = deferral.is_large_after_layer(targets, break_even.width_of(layer, args[0]))
        if is_large and looks_sampled(_graph_in(args, kwargs), targets):
            demand.expect_sampled_batches()
    return demand.begin_call() and _can_defer(layer, args)


def _can_defer(layer: Any, args: tuple[Any, ...]) -> bool:
    features = tensors_in(args[:1])
    return bool(features) and all(map(_suits_deferring, features)) and _keeps_inputs_to_itself(layer)


def _suits_deferring(x: Tensor) -> bool:
    is_matrix = (is_deferred(x) or holds_plain_values(x)) and x.dim() == 2 and len(x) >= 2 and x.numel() > 0
    return (
        is_matrix
        and x.dtype == torch.float32
        and deferral.can_hand_out(x)
        and not preconditions.is_autocast(x)
    )


def _replaced(tree: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A tensor that is given twice stays one."""
    changed = {id(tensor): tensor for tensor in tensors_in(tree)}
    changed = {key: change(tensor) for key, tensor in changed.items()}
    return map_tensors(lambda tensor: changed[id(tensor)], tree)


def _run(path: Callable[..., Outcome], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
    try:
        return path(layer, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise Unsupported("the arguments do not fit its forward") from None


def _graph_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A layer's edge_index or sparse matrix, or None. A sparse first argument holds features."""
    second = args[1] if len(args) > 1 else None
    if is_edge_index(second):
        return second
    named = [kwargs.get("edge_index"), *(value for name, value in kwargs.items() if name != "x")]
    dense = next(filter(is_edge_index, (*named, *args)), None)
    return dense if dense is not None else next(filter(is_sparse_matrix, (*named, *args[1:])), None)


def _features_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("x")
