"""From a sampler's output to a batch: the features of its nodes, its `edge_index`, and the ids of its edges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.backends.cpu import row_gather
from edgefuse.core import settings
from edgefuse.core.errors import CompileError
from edgefuse.frontend.lazy import batch_features, tables
from edgefuse.graph.indices import as_array
from edgefuse.runtime.torch_state import active_transform, holds_plain_values


def index_select(stock: Callable[..., Any], value: Any, index: Tensor, dim: int = 0) -> Any:
    """PyG's function of that name. In a worker PyG's own writes straight into shared memory, and so stays."""
    is_cpu_vector = type(index) is Tensor and index.is_cpu and index.dim() == 1
    if dim == 0 and is_cpu_vector and index.dtype == torch.int64 and _can_gather(value, len(index)):
        try:
            if not isinstance(value, Tensor):
                return row_gather.gather(value, as_array(index))
            lazy = batch_features.gather(value, index)
            return row_gather.gather(tables.for_kernel(value), as_array(index)) if lazy is None else lazy
        except (CompileError, IndexError):  # NumPy counts negative indices from the end, and torch raises
            pass
    return stock(value, index, dim)


def _can_gather(value: Any, rows: int) -> bool:
    if not (_is_plain_and_contiguous(value) and row_gather.is_worthwhile(value, rows)):
        return False
    in_worker = torch.utils.data.get_worker_info() is not None
    return not (in_worker or settings.backend() == "reference" or active_transform())


def _is_plain_and_contiguous(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiu" and value.dtype.isnative and value.flags.c_contiguous
    if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    is_special = value.requires_grad or value.is_quantized or value.is_conj() or value.is_neg()
    return holds_plain_values(value) and value.is_contiguous() and not is_special


def filter_data(
    stock: Callable[..., Any], data: Any, node: Any, row: Any, col: Any, edge: Any, perm: Any = None
) -> Any:
    batch_features.note_node_ids(node)
    edge_ids = _edge_ids(edge, perm)
    if edge_ids is None:
        batch = stock(data, node, row, col, edge, perm)
    else:
        batch = stock(data, node, row, col, edge_ids, None)
        _set_ids([(batch, node)], [(batch, edge_ids)])
    batch_features.note_stores(batch.node_stores)
    return batch


def filter_hetero_data(
    stock: Callable[..., Any], data: Any, nodes: Any, rows: Any, cols: Any, edges: Any, perms: Any = None
) -> Any:
    for node in nodes.values():
        batch_features.note_node_ids(node)
    found = {kind: _edge_ids(edge, (perms or {}).get(kind)) for kind, edge in edges.items()}
    edge_ids = {kind: ids for kind, ids in found.items() if ids is not None}
    if not edge_ids:
        batch = stock(data, nodes, rows, cols, edges, perms)
    else:
        batch = stock(data, nodes, rows, cols, edges | edge_ids, perms | dict.fromkeys(edge_ids))
        _set_ids(
            [(batch[kind], node) for kind, node in nodes.items()],
            [(batch[kind], ids) for kind, ids in edge_ids.items()],
        )
    batch_features.note_stores(batch.node_stores)
    return batch


def _edge_ids(positions: Tensor | None, perm: Tensor | None) -> Tensor | None:
    """`perm[positions]` in the 64 bits that the loader expects in `e_id`, or None if `perm` is not our 32-bit one."""
    if positions is None or perm is None or (perm.dtype, perm.dim(), perm.is_cpu) != (torch.int32, 1, True):
        return None
    try:
        return row_gather.widening_gather(perm, as_array(positions.long()))
    except CompileError:
        return perm[positions].long()


def _set_ids(nodes: list[tuple[Any, Tensor]], edges: list[tuple[Any, Tensor]]) -> None:
    """The loader sets only those that are absent, and `n_id` first."""
    for name, stores in (("n_id", nodes), ("e_id", edges)):
        for store, ids in stores:
            if name not in store:
                store[name] = ids
