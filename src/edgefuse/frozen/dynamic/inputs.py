"""What a dynamic plan takes, and how it finds and checks those tensors in a call. It needs no PyG."""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.indices import as_count, plain_index
from edgefuse.runtime.torch_state import holds_plain_values

MASK_DTYPES = (torch.bool, torch.uint8)  # by which torch indexes as by a mask
# A request may have these although the sample did not, since loaders add them.
_INCIDENTAL = {"y", "ptr", "batch", "n_id", "e_id", "input_id"}


class Content(enum.StrEnum):
    FLOATS = "floats"  # [rows, ...]
    INTEGERS = "integers"  # [rows, ...]
    MASK = "mask"  # [rows, ...], of bools
    EDGE_LIST = "edge list"  # [2, rows]
    NUMBER = "number"  # of rows, such as a batch's `num_graphs`


@dataclass(frozen=True)
class RequestInput:
    parameter: int  # the place of the argument that holds it, among those that hold any
    keys: tuple[Any, ...]  # that lead from the argument to it
    name: str
    content: Content
    row_shape: tuple[int, ...]
    size: int

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.content is Content.FLOATS else torch.int64

    @functools.cached_property
    def _ready_dtype(self) -> torch.dtype | None:
        return None if self.content is Content.MASK else self.dtype

    @functools.cached_property
    def axis(self) -> int:
        return int(self.content is Content.EDGE_LIST)

    def shape_with(self, rows: Any) -> tuple[Any, ...]:
        return (*self.row_shape, rows) if self.axis else (rows, *self.row_shape)

    def tensor_in(self, arguments: Sequence[Any]) -> Tensor:
        """It is contiguous, and has this input's type and shape."""
        value = self._find(arguments)
        is_ready = (
            type(value) is Tensor and value.dtype is self._ready_dtype and value.layout is torch.strided
        )
        if not (
            is_ready and value.is_cpu and value.is_contiguous() and not value.is_neg() and value.data_ptr()
        ):
            value = self._converted(value)
        shape = value.shape
        if len(shape) <= self.axis or shape != self.shape_with(shape[self.axis]):
            expected = ", ".join(map(str, self.shape_with("edges" if self.axis else "rows")))
            raise ValueError(f"{self.name} must have shape [{expected}], but has {list(shape)}")
        return value

    def number_in(self, arguments: Sequence[Any]) -> int:
        return as_count(self._find(arguments), self.name)

    def _find(self, arguments: Sequence[Any]) -> Any:
        value = arguments[self.parameter]
        for key in self.keys:
            try:
                value = value[key]
            except (KeyError, IndexError, TypeError):
                value = attribute_of(value, key)
        if value is None:
            raise TypeError(f"the plan needs {self.name}, which was not given")
        return value

    def _converted(self, value: Any) -> Tensor:
        value = for_reading(plain_index(value) if isinstance(value, Tensor) else value)
        if not isinstance(value, Tensor) or not holds_plain_values(value):
            kind = value.layout if type(value) is Tensor else type(value).__name__
            raise TypeError(f"{self.name} must be a dense tensor, but is {kind}")
        is_integer = not (value.is_floating_point() or value.is_complex() or value.dtype in MASK_DTYPES)
        fits, wanted, remedy = {
            Content.FLOATS: (value.dtype == torch.float32, "float32", "float"),
            Content.MASK: (value.dtype in MASK_DTYPES, "a mask", "bool"),
        }.get(self.content, (is_integer, "integers", "long"))
        if not (value.is_cpu and fits):
            raise TypeError(
                f"{self.name} must be {wanted} on the CPU, but is {value.dtype} on {value.device}; "
                f"use .{remedy}().cpu()"
            )
        return value.detach().resolve_neg().to(self.dtype).contiguous()


@dataclass(frozen=True)
class Container:
    """A dictionary, a `Data` or one type's part of it. The model may have asked it for what the sample lacked."""

    parameter: int
    keys: tuple[Any, ...]  # that lead from the argument to it
    name: str
    held: tuple[Any, ...]

    @functools.cached_property
    def _known(self) -> frozenset[Any]:
        return frozenset(self.held) | _INCIDENTAL

    def check(self, arguments: Sequence[Any]) -> None:
        value = arguments[self.parameter]
        try:
            for key in self.keys:
                value = value[key]
            extra = [key for key in keys_of(value) if key not in self._known]
        except (AttributeError, KeyError, IndexError, TypeError):
            return  # an input that is missing gives its own error
        for key in extra:
            if isinstance(value[key], Tensor) or (hasattr(value[key], "keys") and len(value[key])):
                raise ValueError(
                    f"{self.name} has {key!r}, which the sample at freeze did not, so the plan would ignore it; "
                    "leave it out, or freeze on a sample that has it"
                )


def keys_of(holder: Any) -> list[Any]:
    return (
        [*holder.node_types, *holder.edge_types]
        if hasattr(type(holder), "node_types")
        else list(holder.keys())
    )


def is_data(value: object) -> bool:
    """Whether it is one of PyG's `Data`, `HeteroData` or `Batch`."""
    return hasattr(type(value), "node_stores")


def attribute_of(holder: Any, name: Any) -> Any:
    """Or None. A single graph stands for a batch of one."""
    value = getattr(holder, name, None) if isinstance(name, str) and not isinstance(holder, Tensor) else None
    if value is None and name == "batch" and (nodes := getattr(holder, "num_nodes", None)) is not None:
        return torch.zeros(nodes, dtype=torch.int64, device="cpu")
    return 1 if value is None and name == "num_graphs" and is_data(holder) else value


def _by_type(data: Any, name: str) -> dict[Any, Any] | None:
    """A `HeteroData`'s dictionary for a parameter such as `x` or `x_dict`."""
    is_typed = hasattr(type(data), "node_types")
    return data.collect(name.removesuffix("_dict"), allow_empty=True) if is_typed else None


def arguments_of(
    parameters: Sequence[str], takes_data: bool, args: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """One for each parameter. A `Data` may stand for its attributes, and named tensors for a `Data`."""
    if len(args) == 1 and not kwargs and not takes_data and is_data(args[0]):
        return [_by_type(args[0], name) or attribute_of(args[0], name) for name in parameters]
    if len(args) == len(parameters) and not kwargs:
        return args
    if takes_data and not args and len(parameters) == 1 and parameters[0] not in kwargs:
        return [kwargs]
    if len(args) > len(parameters) or not kwargs.keys() <= set(parameters[len(args) :]):
        given = ", ".join([f"{len(args)} by position", *kwargs])
        raise TypeError(f"the plan takes {', '.join(parameters)}, but got {given}")
    return [*args, *map(kwargs.get, parameters[len(args) :])]
