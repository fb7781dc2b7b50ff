"""What must hold for a fast path to compute a HeteroLinear or a HeteroDictLinear without calling it."""

import inspect
from types import FunctionType
from typing import Any

import torch_geometric.backend
import torch_geometric.typing
from torch_geometric.nn import HeteroDictLinear, HeteroLinear

from edgefuse.pyg import replacements
from edgefuse.pyg.preconditions import Unsupported, is_plain_linear, is_untouched

_MIN_GROUPED_TYPES = 10  # from which HeteroDictLinear calls pyg-lib


def check_stock(module: Any, kind: type) -> None:
    """That it is of this class and has no hooks, and that none of the class's own methods was replaced."""
    if type(module) is not kind:
        raise Unsupported(f"{type(module).__name__} is not {kind.__name__} itself")
    if not is_untouched(module):
        raise Unsupported(f"its {kind.__name__} has hooks, or was compiled")
    for name, method in vars(kind).items():
        if isinstance(method, FunctionType) and not _is_stock_method(vars(module).get(name, method)):
            raise Unsupported(f"{kind.__name__}.{name} was replaced")


def _is_stock_method(method: Any) -> bool:
    if getattr(method, "__globals__", {}).get("__name__", "").startswith("torch.utils."):
        method = inspect.unwrap(method)  # as from `torch.no_grad`
    return replacements.is_stock_code(method) or any(method is ours for ours in replacements.calls_over_stock)


def check_by_row(module: Any, types: int, depth: int) -> None:
    check_stock(module, HeteroLinear)
    fits = module.weight.shape == (types, depth, module.out_channels) and module.num_types == types
    fits = fits and (module.bias is None or module.bias.shape == (types, module.out_channels))
    if not (fits and module.weight.numel()):
        raise Unsupported("the shapes of its features and parameters do not match")


def linears_by_key(module: Any, keys: list[Any]) -> dict[Any, Any]:
    """The plain Linear for each of the keys that has one, in the order of stock's result."""
    check_stock(module, HeteroDictLinear)
    linears = {key: lin for key, lin in module.lins.items() if key in keys}
    if not all(map(is_plain_linear, linears.values())):
        raise Unsupported("one of its Linears is lazy, has hooks or was replaced")
    choice = torch_geometric.backend.use_segment_matmul
    is_grouped = torch_geometric.typing.WITH_GMM and (
        len(keys) >= _MIN_GROUPED_TYPES if choice is None else choice
    )
    if is_grouped and list(linears) != keys:
        raise Unsupported("with pyg-lib, stock names its results in another order than it computes them")
    return linears
