"""HeteroLinear, whose rows each have a type, and HeteroDictLinear, which has a matrix of rows for each type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from edgefuse.core import decisions, settings
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.indices import as_array
from edgefuse.graph.relations import Relations, Sizes, TypedEdges
from edgefuse.pyg import preconditions
from edgefuse.pyg.blocks import typed_edges, typed_modules
from edgefuse.pyg.blocks.projections import applied
from edgefuse.pyg.callers import caller_for
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.registry import Outcome
from edgefuse.runtime.typed_matmul import edge_by_edge

TINY = "its input is so small that stock is faster"

_ELEMENTS_A_TYPE = 40_000  # that take stock as long as one more turn of its loop over the types
_MIN_ELEMENTS = 400_000
_MIN_ELEMENTS_BY_KEY = 1 << 20  # in the largest matrix


def attempt_by_row(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs.get("x")
    if (
        not isinstance(x, Tensor)
        or len(args) + len(kwargs) != 2
        or (len(args) < 2 and "type_vec" not in kwargs)
    ):
        return NotImplemented
    elements = x.numel() + module.num_types * _ELEMENTS_A_TYPE
    return _call_linear(
        module, elements < _MIN_ELEMENTS, _by_row, x, kwargs["type_vec"] if len(args) < 2 else args[1]
    )


def attempt_by_key(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x_dict = args[0] if args else kwargs.get("x_dict")
    if type(x_dict) is not dict or len(args) + len(kwargs) != 1:
        return NotImplemented
    is_large = any(type(x) is Tensor and x.numel() >= _MIN_ELEMENTS_BY_KEY for x in x_dict.values())
    return _call_linear(module, not is_large, _by_key, x_dict)


def _call_linear(module: Any, is_tiny: Any, compute: Callable[..., Outcome], *arguments: Any) -> Any:
    caller = caller_for(module)
    if is_tiny is True and settings.backend() == "auto":  # a tracer's sizes are not numbers
        caller.fell_back(TINY)
        return NotImplemented
    with decisions.calling(caller):
        try:
            preconditions.check_call(caller, arguments)
            result, method = compute(module, *arguments)
        except Unsupported as refusal:
            caller.fell_back(str(refusal), refusal.cause)
            return NotImplemented
        caller.ran(method)
    return result


def _by_row(module: Any, x: Tensor, type_vec: Any) -> Outcome:
    if not (x.dim() == 2 and typed_edges.is_index(type_vec, 1) and len(type_vec) == len(x) > 0):
        raise Unsupported("it takes a matrix that has rows, and an int64 vector with a type for each")
    typed_modules.check_by_row(module, module.num_types, x.shape[1])
    typed_edges.check_without_autocast()
    typed_edges.check_operands(module.weight, module.bias)
    x = for_reading(x)
    typed_edges.check_operands(x)
    sizes = Sizes(len(x), len(x), module.num_types)

    def prepare() -> Relations:
        rows = np.arange(len(x))
        return Relations(TypedEdges(rows, rows, as_array(type_vec)), sizes)

    relations = typed_edges.remembered((type_vec,), sizes, prepare)
    if module.is_sorted and not relations.is_sorted:
        raise Unsupported("is_sorted is set, but the types are not sorted")
    # Stock saves x itself if it is sorted, and otherwise a copy.
    weight = module.weight.unsqueeze(1)
    out = typed_edges.product(
        relations, x, weight, edge_by_edge, bias=module.bias, snapshot=not relations.is_sorted
    )
    return Outcome(out, f"one product by type, for {module.num_types} types")


def _by_key(module: Any, x_dict: dict[Any, Any]) -> Outcome:
    """Each type keeps a node of autograd to itself, so that an unused one's parameters get no gradient."""
    linears = typed_modules.linears_by_key(module, list(x_dict))
    typed_edges.check_without_autocast()
    typed_edges.check_operands(*(x_dict[key] for key in linears))
    return Outcome(
        {key: applied(lin, x_dict[key]) for key, lin in linears.items()}, "a product for each type"
    )
