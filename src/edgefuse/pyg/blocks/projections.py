"""A layer's Linear modules, run as one product where nobody could tell."""

from typing import Any

from torch import Tensor

from edgefuse.ops.linear import project
from edgefuse.pyg.preconditions import is_plain_linear


def each_of(x: Tensor, *modules: Any) -> list[Tensor]:
    """[module(x) for module in modules]"""
    if not all(is_plain_linear(module) for module in modules):
        return [module(x) for module in modules]
    return list(project([x], [([module.weight], module.bias) for module in modules]))


def applied(module: Any, x: Tensor) -> Tensor:
    return each_of(x, module)[0]


def both_ends(x: Tensor, of_x: list[Any], y: Tensor, of_y: list[Any]) -> list[Tensor]:
    return each_of(x, *of_x, *of_y) if x is y else each_of(x, *of_x) + each_of(y, *of_y)


def summed(first: Any, x: Tensor, second: Any, y: Tensor) -> Tensor:
    """first(x) + second(y)"""
    if is_plain_linear(first) and is_plain_linear(second) and second.bias is None:
        return project([x, y], [([first.weight, second.weight], first.bias)])[0]
    return first(x) + second(y)
