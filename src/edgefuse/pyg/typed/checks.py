"""The checks of `preconditions.py` for many layers of few classes.

What concerns a class is asked once for each call of the model. On small relations, asking it for each layer would take
as long as the layer's work.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from edgefuse.core import internals
from edgefuse.pyg import replacements
from edgefuse.pyg.preconditions import LAYER_METHODS, REDUCTIONS, Unsupported

_module_hooks = operator.itemgetter(*internals.MODULE_HOOKS)
_layer_hooks = operator.itemgetter(*internals.LAYER_HOOKS)


def check_classes(kinds: Iterable[type]) -> None:
    """Of these layers, and of their Linears and aggregations. The other functions here rely on it."""
    for kind in kinds:
        if not all(replacements.is_stock_code(getattr(kind, method)) for method in LAYER_METHODS):
            raise Unsupported(f"a method of {kind.__name__} was replaced")
        if replaced := replacements.found_for(kind):
            raise Unsupported(replaced)
    are_stock = all(replacements.is_stock_code(kind.forward) for kind in (Linear, *REDUCTIONS))
    if not (are_stock and replacements.is_linear_stock(Linear)):
        raise Unsupported("the code of a Linear or an aggregation was replaced")


def _is_bare(module: Any) -> bool:
    """It is quicker than `has_hooks`, which `torch.compile` must be able to trace."""
    state = vars(module)
    return not (any(_module_hooks(state)) or "forward" in state or module._compiled_call_impl is not None)


def reduction_of(layer: Any) -> str:
    """Of a layer that nothing watches, and that has no method of its own."""
    state = vars(layer)
    if not _is_bare(layer) or any(_layer_hooks(state)) or layer.explain:
        raise Unsupported("it has hooks or an explainer, or was compiled")
    if not state.keys().isdisjoint(LAYER_METHODS):
        raise Unsupported("one of its methods was replaced")
    aggregation = layer._modules.get("aggr_module")
    if type(aggregation) not in REDUCTIONS or not _is_bare(aggregation):
        raise Unsupported("it has another aggregation than a plain sum, mean, max or min")
    return REDUCTIONS[type(aggregation)]


def weight_of(lin: Any) -> Tensor:
    """Of a Linear that is only a product with it."""
    if type(lin) is Linear and _is_bare(lin):
        weight = lin.weight
        is_dense = type(weight) in (torch.nn.Parameter, Tensor) and weight.layout is torch.strided
        if is_dense and weight.dtype is torch.float32 and weight.is_cpu:
            return weight
    raise Unsupported("a Linear is lazy, has hooks, was replaced, or is not float32 on the CPU")
