"""Calls on lazy tensors as Python makes them, above autograd: scatters, and meetings with real tensors."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import compat, internals
from edgefuse.core.trees import map_tensors, tensors_in
from edgefuse.frontend.lazy import (
    backing,
    barriers,
    batches,
    channels,
    decompositions,
    gathered_weights,
    indexing,
    scatters,
)
from edgefuse.frontend.lazy.edge_sets import blame
from edgefuse.frontend.lazy.tensor import Lazy, adopt, is_deferred, is_pending, materialise, spans_cell
from edgefuse.frontend.originals import original
from edgefuse.passes.columns import MAX_UNROLLED_PRODUCT
from edgefuse.runtime.torch_state import (
    Op,
    OpPacket,
    active_transform,
    holds_plain_values,
    saved_tensor_hooks,
)

# These reach for the memory itself, and never come to dispatch.
_RAW = {
    *("data", "data_ptr", "numpy", "tolist", "storage", "untyped_storage", "share_memory_", "is_shared"),
    *("apply_", "__array__", "__dlpack__", "__repr__", "__format__"),
    *("__float__", "__int__", "__index__", "__bool__", "__complex__"),  # as `torch.tensor` calls them
}
_RAW_WITH_HISTORY = {"numpy", "__array__", "__dlpack__", "__repr__"}  # which refuse, or show, a gradient
_METADATA = {"__get__", "__set__", "dim", "size", "__len__", "numel", "new_zeros", "new_ones"}
# A real tensor that is given to these may come back itself or as a view, and takes no values from the others.
_CONFORMING = {"expand_as", "view_as", "reshape_as", "type_as", "to", "broadcast_tensors"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "mv", "einsum"}
_REDUCTIONS = {"sum", "mean", "var", "std", "logsumexp"}
_BATCHED_PRODUCTS = {"bmm", "matmul", "__matmul__", "__rmatmul__", "einsum"}
_AUTOGRAD = {"grad", "backward"}  # these must get the very tensors that they were given
_HOOKS_THAT_TAKE_LAZY_TENSORS = ("torch.utils.checkpoint", __name__, compat.__name__)


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = original(function)
    hooks = saved_tensor_hooks()
    name = getattr(function, "__name__", "")
    if torch.jit.is_tracing() and name not in _RAW:  # a trace must hold torch's ops, and none of ours
        return function(*args, **kwargs)
    if name in backing.PICKS and (out := backing.picked_in_loop(function, name, args, kwargs)) is not None:
        return out
    if (out := _indexed(name, args, kwargs)) is not None:
        return out
    if (
        name in channels.RULES
        and (out := channels.apply(_as_program, function, name, args, kwargs)) is not None
    ):
        return out
    if (
        name in decompositions.RULES
        and (out := decompositions.apply(_as_program, name, args, kwargs)) is not None
    ):
        return out
    if hooks is None or _takes_lazy_tensors(hooks[0]):
        if name in _BATCHED_PRODUCTS and torch.is_grad_enabled():
            make = functools.partial(_call, function, name, args, kwargs)
            out = gathered_weights.deferring_gradients(make, tensors_in((args, kwargs)))
        else:
            out = _call(function, name, args, kwargs)
        if is_deferred(out) and (_sums_features(name, out) or _narrows_rows(name, out)):
            barriers.make_gradient_lazy(out, out.cell.row_set)  # or that of the wide operand would be stored
        return out
    with _saving_real_tensors(*hooks):
        return _call(function, name, args, kwargs)


def _sums_features(name: str, out: Lazy) -> bool:
    """As `(x * att).sum(-1)` and a Linear to a score do. A real gradient times a real weight would be as large as x."""
    is_sum = name in _REDUCTIONS or (name in _PRODUCTS and out.cell.width <= MAX_UNROLLED_PRODUCT)
    return is_sum and spans_cell(out)


def _narrows_rows(name: str, out: Lazy) -> bool:
    """Whether it is a stage's product on each row, or its dot product on each member of a group."""
    if not out.cell.row_set.is_staged:
        return False
    if name in _PRODUCTS and out.dim() in (1, 2) and spans_cell(out):
        return True
    if name in _PRODUCTS and out.dim() > 2 and out.shape[:-1].numel() == out.cell.row_set.count:
        return is_pending(out) and out.is_contiguous() and out.shape[-1] == out.cell.width
    is_dot = (name == "sum" or name in _BATCHED_PRODUCTS) and out.cell.width == 1
    return is_dot and out.dim() > 1 and out.numel() == out.cell.row_set.count != len(out)


def _as_program(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    return call(function, args, kwargs)


def _indexed(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    if name.removesuffix("_") in scatters.NAMES and not active_transform():
        return scatters.scatter(name, args, kwargs)
    if name.removesuffix("_") == "index_put" and not active_transform():
        return scatters.accumulate(name, args, kwargs)
    if name == "__getitem__" and is_deferred(args[0]):
        return (indexing.first_rows if type(args[1]) is slice else indexing.subscript)(*args)
    if name == "narrow" and args and is_deferred(args[0]):
        return indexing.narrow(*args, **kwargs)
    if name in indexing.GATHERS and args and is_deferred(args[0]):
        with contextlib.suppress(TypeError):  # torch raises its own error for such arguments
            return getattr(indexing, name)(*args, **kwargs)
    return None


def _call(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "__get__":
        name = "data" if getattr(function.__self__, "__name__", "") == "data" else name
    if name == "__set__" and getattr(function.__self__, "__name__", "") == "data":
        return _set_data(*args)
    if name in _METADATA:
        return function(*args, **kwargs)
    if name in _RAW_WITH_HISTORY and is_deferred(args[0]) and not active_transform():
        return function(barriers.InMemory.apply(args[0], name), *args[1:], **kwargs)
    if name in _RAW and isinstance(args[0], Lazy):
        out = function(materialise(args[0], lambda: blame(name)), *args[1:], **kwargs)
        return args[0] if name in ("share_memory_", "apply_") else out
    if name == "__deepcopy__":
        # `copy` keeps the twin alive. Otherwise the next twin could get its id, and so its copy.
        return copy.deepcopy(_plain_twin(args[0]), *args[1:], **kwargs)
    if name == "__reduce_ex__":
        return _plain_twin(args[0]).__reduce_ex__(*args[1:], **kwargs)
    if name in ("register_hook", "retain_grad") and args[0].requires_grad:
        args[0].register_hook(barriers.to_plain)
    if name == "requires_grad_" and is_deferred(args[0]) and args[0].is_leaf:
        materialise(args[0])  # it is becoming a parameter, which an optimiser will write to
    if name in _AUTOGRAD or name in _CONFORMING:
        return function(*args, **kwargs)
    if isinstance(function, Op | OpPacket) and _bypasses_dispatch(function):
        args, kwargs = map_tensors(lambda each: barriers.InMemory.apply(each, function), (args, kwargs), Lazy)
        return function(*args, **kwargs)

    tensors = tensors_in((args, kwargs))
    real = [tensor for tensor in tensors if not isinstance(tensor, Lazy) and tensor.requires_grad]
    lazy = next((tensor for tensor in tensors if isinstance(tensor, Lazy)), None)
    if lazy is None or not (real and torch.is_grad_enabled()):
        return function(*args, **kwargs)
    writes = (
        name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    )
    count = max(tensor.cell.row_set.count for tensor in tensors if isinstance(tensor, Lazy))
    may_wait = any(is_deferred(tensor) for tensor in tensors)
    if may_wait and active_transform():
        return function(*args, **kwargs)

    def guarded(tensor: Tensor) -> Tensor:
        is_written = writes and tensor is args[0]
        needs = (
            any(tensor is other for other in real)
            and (may_wait or tensor.shape[:1] == (count,))
            and not is_written
        )
        if not (needs and holds_plain_values(tensor)):
            return tensor
        is_shared = may_wait and batches.leading_dims(tensor, count) > 1
        return tensor if is_shared and barriers.put_behind_broadcast(tensor) else barriers.barrier(tensor)

    args, kwargs = map_tensors(guarded, (args, kwargs))
    return function(*args, **kwargs)


def _plain_twin(tensor: Lazy) -> Tensor:
    """A real tensor with the same memory and attributes, which is a parameter if this is one."""
    twin = materialise(tensor).detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, torch.nn.Parameter):
        twin = torch.nn.Parameter(twin, tensor.requires_grad)
    vars(twin).update({key: value for key, value in vars(tensor).items() if key not in ("cell", "is_backed")})
    return twin


def _takes_lazy_tensors(pack: Callable[[Tensor], Any]) -> bool:
    home = getattr(pack, "__module__", None)
    if home == torch.autograd.graph.__name__:
        # This hook knows a saved tensor by its address and version, so it must get the one that is written to.
        return torch.autograd.graph._allow_mutation_on_saved_tensors_enabled
    return home in _HOOKS_THAT_TAKE_LAZY_TENSORS


def _saving_real_tensors(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Any:
    """The user's saved-tensor hooks may do anything to a tensor, such as write its memory to a file."""

    def pack_real(tensor: Tensor) -> Any:
        return pack(
            materialise(tensor, lambda: "a saved-tensor hook") if isinstance(tensor, Lazy) else tensor
        )

    return torch.autograd.graph.saved_tensors_hooks(pack_real, unpack)


@functools.cache
def _bypasses_dispatch(op: Any) -> bool:
    """An extension's op with one kernel above autograd, as in torch-scatter, reads whatever tensor it is given."""
    overloads = [op] if isinstance(op, Op) else [getattr(op, name) for name in op.overloads()]
    names = [each.name() for each in overloads if each.namespace not in ("aten", "prims")]
    return any(
        internals.has_kernel_for(name, "CompositeImplicitAutograd")
        for name in filter(internals.has_kernel, names)
    )


def _set_data(tensor: Tensor, value: Tensor) -> None:
    value = materialise(value, lambda: blame("data")) if isinstance(value, Lazy) else value
    if isinstance(tensor, Lazy):
        adopt(tensor, value)
    else:
        tensor.data = value
