"""What every public op does on entry: check its arguments, and list the call in the report."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.ops.aggregate import REDUCTIONS
from edgefuse.runtime.launch import DTYPES

P = ParamSpec("P")


def public_op(op: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Lists the op in `report()`. Under torch.compile, its programs do that as they run."""
    caller = decisions.Caller(f"edgefuse.{op.__name__}", f"edgefuse.{op.__name__}")

    def logged(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        with decisions.calling(caller):
            out = op(*args, **kwargs)
        caller.ran("called directly")
        return out

    @functools.wraps(op)
    def entry(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return (op if torch.compiler.is_compiling() else logged)(*args, **kwargs)

    return entry


def reads_only(op: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For an op that neither changes its tensors nor returns them. It gets real ones in the place of lazy ones."""

    @functools.wraps(op)
    def entry(*args: Any, **kwargs: Any) -> Tensor:
        return op(*map(for_reading, args), **{name: for_reading(value) for name, value in kwargs.items()})

    return entry


def checked_reduction(reduce: str) -> str:
    if reduce != "add" and reduce not in REDUCTIONS:
        raise ValueError(f"reduce is {reduce!r}; use one of {', '.join(REDUCTIONS)}")
    return "sum" if reduce == "add" else reduce


def check_dense(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, but is {type(tensor).__name__}; use torch.as_tensor")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but is {tensor.layout}; use .to_dense()")


def check_floats(tensor: Tensor, name: str) -> None:
    check_dense(tensor, name)
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}; convert it to one of {', '.join(DTYPES.values())}")


def check_rows(tensor: Tensor, name: str, rows: int, what: str) -> None:
    check_dense(tensor, name)
    if tensor.dim() == 0 or len(tensor) != rows:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but the graph has {rows} {what} and needs [{rows}, ...]"
        )


def check_one_device(**tensors: Tensor | None) -> None:
    given = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, device in given[1:]:
        if device != given[0][1]:
            raise ValueError(
                f"{name} is on {device} and {given[0][0]} on {given[0][1]}; move them to one device"
            )


def checked_weight(weight: Tensor, dtype: torch.dtype, device: torch.device, edges: int) -> Tensor:
    """For features of that type, on that device."""
    check_dense(weight, "weight")
    if weight.shape not in ((edges,), (edges, 1)):
        raise ValueError(
            f"weight has shape {list(weight.shape)}, but the graph has {edges} edges and needs [{edges}]"
        )
    if weight.device != device:
        raise ValueError(f"weight is on {weight.device} and x on {device}; move them to one device")
    if not (weight.is_floating_point() or weight.is_complex()):
        weight = weight.to(dtype)
    check_floats(weight, "weight")
    return weight if weight.dim() == 1 else weight.squeeze(1)


def promoted(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors if tensor is not None))
