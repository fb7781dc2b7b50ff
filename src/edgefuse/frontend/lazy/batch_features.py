"""A sampled batch's features as a lazy gather, which the first layer reads through `n_id`.

The loaders call it for `batch.x`, and `indexing.py` for the program's own `x[batch.n_id]`.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import row_gather
from edgefuse.core import internals
from edgefuse.frontend.lazy import deferral, demand, tables
from edgefuse.frontend.lazy.barriers import to_plain
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.frontend.lazy.tensor import Lazy, from_expr, from_rows, materialise
from edgefuse.graph.row_index import row_index
from edgefuse.ir.expressions import Domain
from edgefuse.ir.primitives import Data
from edgefuse.runtime.torch_state import holds_plain_values

# A write to a shared table copies it, which must not outweigh a stock step's memory.
_MAX_TABLE_IN_BATCHES = 16

_node_ids: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_handed_out: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()
_stores: weakref.WeakValueDictionary[int, MutableMapping[str, Any]] = weakref.WeakValueDictionary()
_constants: dict[int, Tensor] = {}  # by a table's identity


@contextlib.contextmanager
def reading_in_place(snapshots: dict[int, Tensor]) -> Iterator[None]:
    """For tables that the caller knows to stay as they are. Each has an alias, by its identity, that batches read.

    That copies nothing, whatever a table's size and whoever owns its memory. Batches that outlive the block get copies.
    """
    _constants.update(snapshots)
    try:
        yield
    finally:
        make_plain()
        _constants.clear()


def note_stores(stores: Iterable[MutableMapping[str, Any]]) -> None:
    """A batch's attributes, for each type of node."""
    if _handed_out:
        _stores.update({id(store): store for store in stores})


def note_node_ids(index: Tensor) -> None:
    _node_ids[id(index)] = index


def _gains(table: Tensor, index: Tensor) -> bool:
    is_wanted = id(table) in _constants or demand.has_layers_on_sampled_batches()
    if not (id(index) in _node_ids and index.dim() == 1 and is_wanted):
        return False
    if not (holds_plain_values(table) and table.dim() == 2 and table.dtype == torch.float32):
        return False
    is_plain = table.is_contiguous() and not (table.requires_grad or table.is_neg())
    return is_plain and deferral.is_large(len(index), table.shape[1]) and deferral.can_hand_out(table)


def gather(table: Tensor, index: Tensor) -> Tensor | None:
    """`table[index]` as it is now, or None unless these are a batch's nodes and some layer would gain."""
    if not _gains(table, index) or (rows := row_index(index, len(table))) is None:
        return None
    snapshot = _constants.get(id(table))
    if snapshot is None and len(table) <= _MAX_TABLE_IN_BATCHES * len(index):
        snapshot = tables.snapshot(table)
    if snapshot is None:
        features = from_rows(row_gather.gather(tables.for_kernel(table), rows.array))
    else:
        values = Data(snapshot, Domain.SOURCE, rows)
        features = from_expr(RowSet.staged(rows.count), values, table.shape[1:], table.dtype)
    _handed_out[id(features)] = features
    return features


def make_plain() -> None:
    """Turns the features of live batches into plain tensors, since compilers cannot trace a lazy one."""
    live = dict(_handed_out)
    _handed_out.clear()
    for features in live.values():
        if features.is_leaf and features.grad is None:
            with contextlib.suppress(RuntimeError), internals.without_subclass_functions():
                plain = materialise(features).detach().requires_grad_(features.requires_grad)
                torch.utils.swap_tensors(features, plain)
    # Torch does not swap one that a view or a backward pass holds.
    for store in list(_stores.values()):
        for name, value in list(store.items()):
            if id(value) in live and isinstance(value, Lazy):
                store[name] = to_plain(value)
