"""Runs torch's dense modules on our kernels: a Linear on a bag of words anywhere, and more in a graph model.

That means in a layer's own code, on a graph's features, or on a tensor that follows from a graph op. There a
Sequential, an MLP or a GRUCell replays as stages, and a lone Linear gets our product where that is the faster.
The wrappers are on `__call__`, where TorchScript does not look. Any other call runs torch's own ops, bit for bit.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from edgefuse.core import decisions, overrides
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.ir.break_even import replaying_pays
from edgefuse.pyg import bypass, edge_encoders, graph_features, own_code, preconditions, replacements
from edgefuse.pyg.blocks import gru, networks
from edgefuse.runtime import matmul, provenance, stages
from edgefuse.runtime.torch_state import has_history, saved_tensor_hooks, writable_later

_WIDTH_ATTRIBUTES = {torch.nn.Linear: "in_features", torch_geometric.nn.Linear: "in_channels"}
_MIN_MULTIPLY_ADDS = 1 << 25  # beside which it costs little to look at a dense input
_MIN_MULTIPLY_ADDS_IN_LAYER = 1 << 24
_MIN_BATCH_ELEMENTS = 1 << 21  # with fewer, asking where it came from would slow a transformer
_MIN_DEPTH = 8  # a product of fewer takes as long, in writing its result
_caller = decisions.Caller("Linear", "Linear")
_hooks = ExitStack()
_active = False  # a wrapper of ours that someone has kept runs stock


def install(undo: ExitStack) -> None:
    global _active
    if deferral.uses_compiler():
        return
    _active = True
    wrappers = {kind: _linear_wrapper(kind) for kind in _WIDTH_ATTRIBUTES}
    wrappers |= {kind: _replaying_wrapper(kind) for kind in _REPLAYED}
    for kind, wrapper in wrappers.items():
        if "__call__" not in vars(kind):  # anyone else's is left to do what it does
            overrides.override(_hooks, kind, "__call__", wrapper)
    graph_features.install(_hooks)
    undo.callback(withdraw)


def withdraw() -> None:
    """Also before `torch.compile`, which would otherwise compile the wrapper for each module that it left eager."""
    global _active
    _active = False
    _hooks.close()


@functools.cache
def _linear_wrapper(kind: Any) -> Callable[..., Any]:
    width = _WIDTH_ATTRIBUTES[kind]

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(self) is kind and _active and not torch.compiler.is_compiling() and len(args) == 1:
            is_wide = (self.__dict__.get(width) or 0) >= matmul.MIN_SPARSE_FEATURES
            if (is_wide or _may_be_in_model(args[0])) and not kwargs and _is_large_input(self, args[0]):
                out = _our_product(self, args[0])
                if out is not None:
                    return out
        return super(kind, self).__call__(*args, **kwargs)

    replacements.calls_over_stock.add(__call__)
    return __call__


def _may_be_in_model(x: object) -> bool:
    """The first test of `_is_in_model`, which spares most small calls the others."""
    call = own_code.innermost.get()
    if call is None:
        return torch.is_grad_enabled() or id(x) in provenance.features
    return type(call) is own_code.LayerCall


def _is_in_model(x: Tensor) -> bool:
    """In a layer that has passed the size rule, or on a graph model's tensor. Autocast's products stay torch's."""
    if not _may_be_in_model(x) or torch.is_autocast_enabled("cpu"):
        return False
    if own_code.innermost.get() is None:
        return provenance.is_in_graph_model(x)
    call = own_code.current()
    return call is not None and call.is_lazy


def _rows(x: Tensor) -> int:
    """Of a matrix, or of a large, contiguous batch of them. It is 0 for any other tensor."""
    if torch.jit.is_tracing() or x.is_nested:
        return 0
    if (dims := x.dim()) == 2:
        return x.shape[0]
    is_large = dims > 2 and x.numel() >= _MIN_BATCH_ELEMENTS
    return x.shape[:-1].numel() if is_large and x.layout is torch.strided and x.is_contiguous() else 0


def _as_batch(out: Tensor, x: Tensor) -> Tensor:
    """For the result on the rows of `x`."""
    return out if x.dim() == 2 else writable_later(out.unflatten(0, x.shape[:-1]))


def _is_large_input(module: Any, x: Any) -> bool:
    if type(x) is not Tensor or not x.is_cpu or (rows := _rows(x)) < matmul.MIN_ROWS:
        return False
    weight = getattr(module, "weight", None)
    in_layer = type(own_code.innermost.get()) is own_code.LayerCall
    least = _MIN_MULTIPLY_ADDS_IN_LAYER if in_layer else _MIN_MULTIPLY_ADDS
    if type(weight) is not torch.nn.Parameter or weight.dim() != 2:
        return False
    return rows * weight.shape[0] * max(weight.shape[1], _MIN_DEPTH) >= least


@torch.compiler.disable
def _our_product(module: Any, x: Tensor) -> Tensor | None:
    """None if torch should compute it. A checkpoint must save the same tensors twice, perhaps once unpatched."""
    if bypass.obstacle() or saved_tensor_hooks() is not None:
        return None
    in_layer = type(own_code.innermost.get()) is own_code.LayerCall
    is_words = x.dim() == 2 and (in_layer or not has_history(x)) and matmul.is_bag_of_words(x)
    if not (is_words or ((in_layer or matmul.outruns_torch()) and _is_in_model(x))):
        return None
    if preconditions.has_global_hooks() or not preconditions.is_plain_linear(module):
        return None
    if not is_words:
        return _dense_product(module, x, in_layer)
    out = matmul.project_words(x, module.weight, module.bias)
    if out is not None:
        _caller.ran("our product, as its input is mostly zeros")
    return out


def _dense_product(linear: Any, x: Tensor, in_layer: bool) -> Tensor | None:
    if not matmul.is_plain_float32(rows := x.flatten(0, -2)):
        return None
    may_encode = in_layer and x.dim() == 2 and networks.linear_step(linear, x.shape[1]) is not None
    if may_encode and (lazy := edge_encoders.lazy_input(x, [linear.weight])) is not None:
        return linear.forward(lazy)
    if not matmul.outruns_torch():
        return None
    return _as_batch(matmul.project([rows], [([linear.weight], linear.bias)])[0], x)


@functools.cache
def _replaying_wrapper(kind: Any) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        may_gain = type(self) is kind and _active and not torch.compiler.is_compiling()
        if may_gain and args and not kwargs and _may_be_in_model(args[0]) and _has_many_rows(self, args[0]):
            out = _replayed(self, args)
            if out is not None:
                return out
        return super(kind, self).__call__(*args, **kwargs)

    replacements.calls_over_stock.add(__call__)
    return __call__


def _has_many_rows(module: Any, x: Any) -> bool:
    """A network keeps a lazy input lazy, while a GRUCell would store it anyway. A CNN's blocks end here."""
    is_taken = type(x) is Tensor or (type(x) is Lazy and type(module) is torch.nn.GRUCell)
    if not is_taken or _rows(x) < stages.MIN_ROWS:
        return False
    is_sequence = x.dim() > 2 and type(module) is torch.nn.Sequential
    return not is_sequence or type(next(iter(module), None)) in _WIDTH_ATTRIBUTES


@torch.compiler.disable
def _replayed(module: Any, args: tuple[Any, ...]) -> Tensor | None:
    """None if torch should run it."""
    x = args[0]
    if not _is_in_model(x):
        return None
    if bypass.obstacle() or preconditions.has_global_hooks() or not deferral.can_stage(x):
        return None
    return _REPLAYED[type(module)](module, *args) if replacements.is_call_stock(type(module)) else None


def _pays(x: Tensor, weights: list[Any]) -> bool:
    are_matrices = all(isinstance(weight, Tensor) and weight.dim() == 2 for weight in weights)
    return are_matrices and replaying_pays(_rows(x), [each.shape for each in weights], matmul.outruns_torch())


def _replay_network(module: Any, x: Tensor, *others: object) -> Tensor | None:
    """It must begin with a Linear, for which stock too saves its input."""
    if others or not networks.is_float32(x, *x.shape):
        return None
    network = networks.read_network(module, x.shape[-1])
    steps = network.steps
    if not steps or steps[0].form.op != "linear":
        return None
    if x.dim() > 2 and any(step.norm is not None for step in steps):
        return None  # batch norm takes dimension 1 for the features
    weights = [step.tensors[0] for step in steps if step.form.op == "linear"]
    later = [each.weight for each in network.rest if preconditions.is_plain_linear(each)]
    if x.dim() == 2 and (lazy := edge_encoders.lazy_input(x, weights + later)) is not None:
        return module.forward(lazy)
    if len(steps) == 1 or not _pays(x, weights):
        return None
    out = _as_batch(networks.run_network(x.flatten(0, -2), networks.Network(steps, [])), x)
    return functools.reduce(lambda out, later: later(out), network.rest, out)


def _replay_gru(module: Any, x: Tensor, *others: Any) -> Tensor | None:
    if len(others) != 1 or x.dim() != 2 or not _pays(x, [module.weight_ih, module.weight_hh]):
        return None
    return gru.run_cell(module, for_reading(x), for_reading(others[0]))


_REPLAYED: dict[type, Callable[..., Tensor | None]] = {
    torch.nn.Sequential: _replay_network,
    torch_geometric.nn.MLP: _replay_network,
    torch.nn.GRUCell: _replay_gru,
}
