"""Which calls of torch's functions reach our hooks, judged in machine code by the C++ object behind each tensor.

Its fields are found by their values in an example. If one is not found, every plain tensor gets through.
"""

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.jit.call_filters import Filter, find_field, word_at
from edgefuse.pyg.own_code import PLAIN_STOCK, innermost

_EXAMPLE_SHAPE = (1009, 1013)  # no other field of it holds their product


def _example() -> Tensor | None:
    example = torch.empty((), device="cpu").expand(_EXAMPLE_SHAPE)
    return example if type(example) is Tensor and not internals.FILTERS.obstacle else None


def at_least(elements: int) -> Filter:
    example = _example()
    field = None if example is None else find_field(example, example._cdata, example.numel())
    return Filter(Tensor, field, range(elements), innermost, PLAIN_STOCK)


def not_dense() -> Filter:
    """A sparse tensor's object is of another class, and so begins with another table of virtual functions."""
    example = _example()
    table = 0 if example is None else word_at(example._cdata)
    field = None if example is None else find_field(example, example._cdata, table)
    return Filter(Tensor, field, range(table, table + 1), innermost, PLAIN_STOCK)
