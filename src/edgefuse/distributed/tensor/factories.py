"""New tensors with a row for each node or edge, of which each worker makes only its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgefuse.distributed.tensor import rules, views
from edgefuse.distributed.tensor.calls import Call, rule
from edgefuse.distributed.tensor.sharded import Sharded
from edgefuse.distributed.tensor.spaces import World
from edgefuse.frontend.originals import original

_FILLED = {torch.zeros, torch.ones, torch.full}
_LIKE = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}


class Stepping(TorchFunctionMode):
    """Active while the user's closure runs."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None:
            views.check(self._world)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = original(function), kwargs or {}
        if self._world.slices_taken:
            views.check(self._world, getattr(function, "__name__", ""), args)
        if function in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], Sharded):
            converted = args[0].to(kwargs.get("device"), kwargs.get("dtype"))
            return converted.detach().clone() if function is torch.tensor else converted
        if function is torch.arange:
            return _counted(self._world, args, kwargs)
        if function in _FILLED or (function in _LIKE and not isinstance(args[0], Sharded)):
            return _filled(self._world, function, args, kwargs)
        return function(*args, **kwargs)


def _filled(world: World, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    at = int(bool(args) and isinstance(args[0], Tensor))
    before, rest = args[:at], args[at:]
    if not rest or kwargs.keys() & {"out", "requires_grad", "layout"} or str(kwargs.get("device")) == "meta":
        return function(*args, **kwargs)
    shape, after = (rest[0], rest[1:]) if isinstance(rest[0], tuple | list) else (rest, ())
    space = world.guess(shape[0]) if shape and isinstance(shape[0], int) else None
    if space is None:
        return function(*args, **kwargs)
    local = function(*before, (space.rows, *shape[1:]), *after, **kwargs)
    facts = (space.name, shape, after, local.dtype)
    return Sharded(local, space).named(rules.token_for(function.__name__, facts, kwargs))


def _counted(world: World, args: Any, kwargs: dict[str, Any]) -> Tensor:
    plain = all(type(each) is int for each in args) and kwargs.keys() <= {"dtype", "device"}
    space = world.guess(args[-1]) if plain and (len(args) == 1 or args[:-1] == (0,)) else None
    if space is None:
        return torch.arange(*args, **kwargs)
    local = space.positions().to(torch.arange(0, **kwargs), copy=True)
    return Sharded(local, space).named(rules.token_for("arange", (space.name, local.dtype), {}))


@rule("new_zeros new_ones new_full new_empty new_tensor")
def _new(call: Call) -> Tensor:
    if not isinstance(call.x, Sharded):
        call.refuse()
    args = (torch.empty(0, dtype=call.x.dtype, device=call.x.device), *call.args[1:])
    if call.stem == "new_tensor":
        return call.function(*args, **call.kwargs)
    return _filled(call.x.space.world, call.function, args, call.kwargs)
