"""Dispatches each torch function on a `Sharded` tensor to its rule, and holds the rules that work row by row."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgefuse.core import internals
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.distributed.tensor import executor, gathers, layers, products, reductions, scatters, shapes  # noqa: F401
from edgefuse.distributed.tensor.calls import RULES, Call, Rule, rule
from edgefuse.distributed.tensor.placement import from_local, full_tensor, local_rows
from edgefuse.distributed.tensor.row_sharding import name_of
from edgefuse.distributed.tensor.sharded import Sharded, StaticKey
from edgefuse.runtime import pooled
from edgefuse.runtime.torch_state import OpPacket

_GLOBAL_PROPERTIES = {
    *("size", "numel", "nelement", "ndim", "ndimension"),
    *("dtype", "device", "layout", "element_size", "itemsize"),
    *("nbytes", "is_floating_point", "is_complex", "is_signed", "is_cpu", "is_cuda", "is_meta", "is_sparse"),
    *("is_nested", "is_quantized", "is_mkldnn", "is_sparse_csr", "result_type", "_is_zerotensor", "__hash__"),
}
_LOCAL_PROPERTIES = {"requires_grad", "grad_fn", "is_leaf", "is_inference", "_version", "is_neg", "is_conj"}
# A function whose name holds one of these gives another result at each call.
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "exponential", "gumbel", "rrelu")
_UNREPEATABLE = (*_RANDOM, "empty")
_TENSOR_OPTIONS = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_PLAIN = (int, float, str, type(None), type(...), *_TENSOR_OPTIONS)


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = function.__self__.__name__  # type: ignore[attr-defined]
    if name == "data":  # whose writes no version counter would see
        return args[0].detach()
    if name in _GLOBAL_PROPERTIES:
        with internals.without_subclass_functions():
            return function(*args, **kwargs)
    if name in _LOCAL_PROPERTIES:
        return function(args[0].local)
    if name == "__repr__" and not args[0].sharding.comm.is_open:
        return f"<a sharded tensor of shape {list(args[0].shape)}>"
    for tensor in tensors_in(args):
        getattr(tensor, "local", None)  # which raises if it cannot be used
    current = Call(function, name, tuple(args), kwargs)
    found = RULES.get(current.stem) or _if_pointwise(current.stem)
    before = current.tensors()
    from_factories = (t.is_factory_result for t in before if isinstance(t, Sharded))
    if not (found or current.is_in_place) and all(from_factories):
        return current.run(full_tensor)
    if found is None:
        current.refuse("has no rule for rows that lie on several workers")
    if kwargs.get("out") is not None:
        current.refuse("has no rule for rows that lie on several workers with out=")
    static_key = static_key_for(name, args, kwargs)
    out = found(current)
    if static_key is None:
        return out
    for at, result in enumerate(tensors_in(out)):
        if isinstance(result, Sharded) and (current.is_in_place or all(result is not old for old in before)):
            result.with_static_key(static_key.derived(at))
    return out


def static_key_for(name: str, args: Any, kwargs: dict[str, Any]) -> StaticKey | None:
    """The static key of a function's result, if that follows from static tensors and plain values alone."""
    if any(part in name for part in _UNREPEATABLE) or not _is_fixed((args, kwargs)):
        return None
    is_factory_result = all(tensor.is_factory_result for tensor in tensors_in((args, kwargs)))  # type: ignore[attr-defined]
    arguments = map_tensors(lambda tensor: tensor.static_key, (args, kwargs))
    return StaticKey(name_of(name, arguments), is_factory_result)


def _is_fixed(value: Any) -> bool:
    """Whether its repr, with static keys in place of tensors, identifies its value."""
    if isinstance(value, slice):
        return all(type(part) in (int, type(None)) for part in (value.start, value.stop, value.step))
    if isinstance(value, list | tuple | dict):
        return all(map(_is_fixed, value.values() if isinstance(value, dict) else value))
    return value.static_key is not None if isinstance(value, Sharded) else isinstance(value, _PLAIN)


@functools.cache
def _if_pointwise(name: str) -> Rule | None:
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, OpPacket) else ()
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return pointwise if is_pointwise else None


@rule(
    "radd rsub rmul rdiv truediv rtruediv floordiv rfloordiv floor_divide mod rmod rpow "
    "and or xor invert rand ror rxor "
    "iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor lshift rshift pos "
    "subtract multiply divide true_divide negative absolute greater greater_equal less less_equal not_equal isclose "
    "isfinite masked_fill fill zero copy leaky_relu elu celu selu gelu silu mish relu6 softplus softsign hardtanh "
    "hardswish hardsigmoid hardshrink softshrink tanhshrink threshold logsigmoid log_sigmoid special_expit "
    "double half bfloat16 long short char byte cpu cuda contiguous detach clone resolve_neg "
    "resolve_conj zeros_like ones_like full_like empty_like broadcast_tensors"
)
def pointwise(call: Call) -> Any:
    return call.row_by_row()


@rule("relu")
def _relu(call: Call) -> Any:
    """It follows nearly every layer, and a fresh result of that size costs more than computing it."""
    is_in_place = call.is_in_place or call.given(1, "inplace", False)
    if is_in_place or call.function not in (torch.relu, Tensor.relu, functional.relu):
        return call.row_by_row()
    return from_local(pooled.relu(call.x.local), call.x.sharding, call.x.axis)


@rule("to type type_as")
def _converted(call: Call) -> Any:
    """Other tensors lend only their type."""
    out = call.run(lambda tensor: tensor.local if isinstance(tensor, Sharded) else tensor)
    if not (isinstance(call.x, Sharded) and isinstance(out, Tensor)):
        return out
    return call.x if out is call.x.local else Sharded(out, call.x.sharding, call.x.axis)


@rule("where")
def _where(call: Call) -> Any:
    return call.row_by_row() if len(call.args) + len(call.kwargs) > 1 else call.x.nonzero(as_tuple=True)


@rule("isin bucketize")
def _looked_up(call: Call) -> Any:
    x = call.given(0, "elements input")
    out = call.run(lambda t: t.local if t is x and isinstance(x, Sharded) else full_tensor(t))
    return Sharded(out, x.sharding, x.axis) if isinstance(x, Sharded) else out


@rule("rand_like randn_like randint_like bernoulli")
def _drawn(call: Call) -> Any:
    """Every worker draws the whole, from generators that are seeded alike."""
    x = call.primary()
    if call.name == "bernoulli":
        drawn = call.run(full_tensor)
    else:
        drawn = call.run(lambda t: torch.empty(t.shape, dtype=t.dtype, device=t.device))
    rows = from_local(local_rows(x.sharding, drawn, x.axis), x.sharding, x.axis)
    return x.copy_(rows) if call.is_in_place else rows


@rule("normal uniform exponential")
def _filled_at_random(call: Call) -> Any:
    return _drawn(call) if call.is_in_place else call.run(full_tensor)


@rule("tolist numpy array repr format item")
def _read(call: Call) -> Any:
    out = call.run(full_tensor)
    if isinstance(out, np.ndarray):
        out.flags.writeable = False  # it is a copy, so a write would be lost
    return out


@rule("contains")
def _contains(call: Call) -> bool:
    return bool((call.x == call.args[1]).any())


@rule("float int bool index")
def _as_number(call: Call) -> Any:
    return call.on_meta() if call.name.startswith("__") else call.row_by_row()


rule("base")(lambda call: None)
# Contiguity may differ between workers, and asking for a copy is always right.
rule("is_contiguous")(lambda call: False)
Sharded.function = staticmethod(call)
