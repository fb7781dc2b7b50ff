"""HeteroLinear, whose rows each have a type, and HeteroDictLinear, which has a matrix of rows for each type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.graph.indices import as_array
from edgefuse.graph.relations import Relations, Sizes, TypedEdges
from edgefuse.pyg import preconditions
from edgefuse.pyg.blocks import typed_edges, typed_modules
from edgefuse.pyg.blocks.projections import applied
from edgefuse.pyg.callers import caller_for
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.pyg.registry import Outcome
from edgefuse.runtime.typed_matmul import for_backward

_MAX_NARROW_WIDTH = 128  # at a weight's narrower side, beyond which torch's product is as fast as ours


def attempt_by_row(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_linear(module, _by_row, ("x", "type_vec"), args, kwargs)


def attempt_by_key(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call_linear(module, _by_key, ("x_dict",), args, kwargs)


def _call_linear(
    module: Any,
    compute: Callable[..., Outcome],
    names: tuple[str, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
        return NotImplemented
    caller = caller_for(module)
    with decisions.calling(caller):
        try:
            preconditions.check_call(caller, (args, kwargs))
            result, method = compute(module, *args, **kwargs)
        except Unsupported as refusal:
            caller.fell_back(str(refusal), refusal.cause)
            return NotImplemented
        caller.ran(method)
    return result


def _by_row(module: Any, x: Any, type_vec: Any) -> Outcome:
    if not (
        isinstance(x, Tensor)
        and x.dim() == 2
        and typed_edges.is_index(type_vec, 1)
        and len(type_vec) == len(x) > 0
    ):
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
    if not relations.is_sorted:  # stock then saves a sorted copy, so the program may change x in place
        x = for_backward(x, module.weight)
    out = typed_edges.row_product(relations, x, module.weight.unsqueeze(1), module.bias)
    return Outcome(out, f"one product by type, for {module.num_types} types")


def _by_key(module: Any, x_dict: Any) -> Outcome:
    """Each type keeps a node of autograd to itself, so that an unused one's parameters get no gradient."""
    if type(x_dict) is not dict:
        raise Unsupported("its features are not in a dictionary")
    linears = typed_modules.linears_by_key(module, list(x_dict))
    typed_edges.check_without_autocast()
    typed_edges.check_operands(*(x_dict[key] for key in linears))
    results = {
        key: applied(lin, x_dict[key]) if min(lin.weight.shape) <= _MAX_NARROW_WIDTH else lin(x_dict[key])
        for key, lin in linears.items()
    }
    return Outcome(results, "a product for each type")
