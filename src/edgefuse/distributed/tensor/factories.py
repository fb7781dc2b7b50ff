"""Shards new tensors that have a row for each node or edge, such as `torch.zeros(num_nodes)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgefuse.distributed.tensor import rules, views
from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.row_sharding import ShardContext
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.frontend.originals import original

_FILLED = {torch.zeros, torch.ones, torch.full}
_LIKE = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}


class FactoryMode(TorchFunctionMode):
    """`Job` enters it round the user's closure, since a factory has no sharded argument to dispatch on."""

    def __init__(self, context: ShardContext) -> None:
        super().__init__()
        self._context = context

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None:
            views.check(self._context)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = original(function)
        kwargs = kwargs or {}
        if self._context.slices_taken:
            views.check(self._context, getattr(function, "__name__", ""), args)
        if function in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], Sharded):
            converted = args[0].to(kwargs.get("device"), kwargs.get("dtype"))
            return converted.detach().clone() if function is torch.tensor else converted
        if function is torch.arange:
            return _counted(self._context, args, kwargs)
        if function in _FILLED or (function in _LIKE and not isinstance(args[0], Sharded)):
            return _filled(self._context, function, args, kwargs)
        return function(*args, **kwargs)


def _filled(
    context: ShardContext, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]
) -> Tensor:
    at = int(bool(args) and isinstance(args[0], Tensor))
    rest = args[at:]
    if not rest or kwargs.keys() & {"out", "requires_grad", "layout"} or str(kwargs.get("device")) == "meta":
        return function(*args, **kwargs)
    shape, after = (rest[0], rest[1:]) if isinstance(rest[0], tuple | list) else (rest, ())
    sharding = context.guess(shape[0]) if shape and isinstance(shape[0], int) else None
    if sharding is None:
        return function(*args, **kwargs)
    local = function(*args[:at], (sharding.rows, *shape[1:]), *after, **kwargs)
    facts = (sharding.name, shape, after, local.dtype)
    return Sharded(local, sharding).with_static_key(rules.static_key_for(function.__name__, facts, kwargs))


def _counted(context: ShardContext, args: Any, kwargs: dict[str, Any]) -> Tensor:
    plain = all(type(each) is int for each in args) and kwargs.keys() <= {"dtype", "device"}
    sharding = context.guess(args[-1]) if plain and (len(args) == 1 or args[:-1] == (0,)) else None
    if sharding is None:
        return torch.arange(*args, **kwargs)
    local = sharding.positions().to(torch.arange(0, **kwargs), copy=True)
    key = rules.static_key_for("arange", (sharding.name, local.dtype), {})
    return Sharded(local, sharding).with_static_key(key)


@rule("new_zeros new_ones new_full new_empty new_tensor")
def _new(call: Call) -> Tensor:
    if not isinstance(call.x, Sharded):
        call.refuse()
    args = (torch.empty(0, dtype=call.x.dtype, device=call.x.device), *call.args[1:])
    if call.stem == "new_tensor":
        return call.function(*args, **call.kwargs)
    return _filled(call.x.sharding.context, call.function, args, call.kwargs)
