"""Lazy tensors of [groups, members, features], such as a node's negatives or a fixed number of its neighbours.

Each member has a row. A broadcast over a group's members is then a gather, and a sum over them is a scatter.
"""

import functools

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


@functools.lru_cache(maxsize=4)
def _group_of_each(groups: int, members: int) -> RowIndex:
    return subsets.index_of(np.arange(groups).repeat(members))


def can_group(row_set: RowSet, tensor: Tensor) -> bool:
    return row_set.may_stage and tensor.dim() == 3 and tensor.dtype == torch.float32 and len(tensor) > 1


def for_each_member(row_set: RowSet, shared: Tensor) -> Tensor:
    """A [groups, features] tensor, with each row repeated so that it has those of `row_set`."""
    table = stored_matrix(row_set.with_count(len(shared)), shared)
    row_set.is_staged = True
    rows = Data(table, Domain.SOURCE, _group_of_each(len(table), row_set.count // len(table)))
    return from_expr(row_set, rows, shared.shape[1:], shared.dtype)


def reduced(row_set: RowSet, rows: Tensor, groups: int, is_mean: bool) -> Tensor:
    """The sum or mean of each group's rows, as [groups, features]. As any scatter, it waits only in backward."""
    members = row_set.count // groups
    expr = expr_of(row_set, rows)
    row_set.is_staged = True
    total = totals.scattered(expr, _group_of_each(groups, members), groups)
    out = total_tensor(row_set, total / members if is_mean else total, groups)
    del total  # so that the result need not be copied
    return materialise(out) if row_set.is_in_forward() else out
