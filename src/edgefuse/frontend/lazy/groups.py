"""Lazy tensors of [groups, members, features], such as a node's negatives or a fixed number of its neighbours.

Each member has a row. A broadcast over a group's members is then a gather, and a sum over them is a scatter. Groups
and members may each span several dimensions, in any order, as in [batch, nodes, neighbours, features].
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.frontend.lazy import totals
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.operands import stored_matrix, total_tensor
from edgefuse.frontend.lazy.tensor import expr_of, from_expr, materialise
from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Domain
from edgefuse.ir.primitives import Data
from edgefuse.runtime.torch_state import holds_plain_values

MAX_SUMMED_MEMBERS = 4096  # a scatter adds them one by one, and so loses more digits than torch's `sum`


class Grouping(NamedTuple):
    rows: tuple[int, ...]  # the dimensions that the rows span
    shape: tuple[int, ...]  # the same, with 1 for those of the members

    @classmethod
    def over(cls, rows: tuple[int, ...], member_dims: list[int]) -> "Grouping":
        return cls(tuple(rows), tuple(1 if dim in member_dims else size for dim, size in enumerate(rows)))

    @property
    def groups(self) -> int:
        return math.prod(self.shape)

    @property
    def members(self) -> int:
        return math.prod(self.rows) // self.groups


@functools.lru_cache(maxsize=4)
def group_of_each(grouping: Grouping) -> RowIndex:
    numbers = np.arange(grouping.groups).reshape(grouping.shape)
    return subsets.index_of(np.broadcast_to(numbers, grouping.rows).flatten())


def can_group(row_set: RowSet, tensor: Tensor, grouping: Grouping) -> bool:
    return row_set.may_stage and tensor.dtype == torch.float32 and min(grouping.groups, grouping.members) > 1


def is_repeated(tensor: Tensor, dim: int) -> bool:
    """Whether a real tensor has the same bits all along `dim`, as after `repeat`. Most differ in the first group."""
    if not (holds_plain_values(tensor) and tensor.dtype == torch.float32 and not tensor.is_neg()):
        return False
    bits = tensor.detach().view(torch.int32)
    first_group = bits[(slice(1),) * dim]
    return all(torch.equal(each, each.narrow(dim, 0, 1).expand_as(each)) for each in (first_group, bits))


def for_each_member(row_set: RowSet, shared: Tensor, grouping: Grouping) -> Tensor:
    """A [groups, features] tensor, with each row repeated so that it has those of `row_set`."""
    table = stored_matrix(row_set.with_count(len(shared)), shared)
    row_set.is_staged = True
    rows = Data(table, Domain.SOURCE, group_of_each(grouping))
    return from_expr(row_set, rows, shared.shape[1:], shared.dtype)


def reduced(row_set: RowSet, rows: Tensor, grouping: Grouping, is_mean: bool) -> Tensor:
    """The sum or mean of each group's rows, as [groups, features]. As any scatter, it waits only in backward."""
    expr = expr_of(row_set, rows)
    row_set.is_staged = True
    total = totals.scattered(expr, group_of_each(grouping), grouping.groups)
    out = total_tensor(row_set, total / grouping.members if is_mean else total, grouping.groups)
    del total  # so that the result need not be copied
    return materialise(out) if row_set.is_in_forward() else out
