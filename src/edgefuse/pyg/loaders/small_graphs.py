"""Makes the batches of PyG's DataLoader without a loop over their graphs. `installation.py` installs it.

The wrapper sits on the step of torch's loader that turns a list of positions into a batch. So the sampler, its random
draws and the workers stay torch's own.
"""

import copy
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader.dataloader import Collater

from edgefuse.core import decisions, internals
from edgefuse.core.overrides import wrap
from edgefuse.pyg import bypass, replacements
from edgefuse.pyg.loaders import collation, stored_graphs
from edgefuse.pyg.preconditions import Unsupported

_FROM_STORAGE = "cuts whole batches from the dataset's storage"
_FROM_ITEMS = "joins each attribute of the graphs in one call"
_ON_THE_WAY = (
    (Collater, "__call__"),
    (Batch, "from_data_list"),
    (sys.modules[Batch.__module__], "collate"),
    (Data, "__inc__"),
    (Data, "__cat_dim__"),
)


def install(undo: ExitStack) -> None:
    if not internals.BATCHING.obstacle:
        wrap(undo, internals.MapFetcher, "fetch", _fetch)


def _fetch(stock: Callable[..., Any], fetcher: Any, /, possibly_batched_index: Any) -> Any:
    positions = possibly_batched_index
    collater = fetcher.collate_fn
    if type(collater) is not Collater or not fetcher.auto_collation or torch.compiler.is_compiling():
        return stock(fetcher, positions)
    caller = decisions.named("DataLoader")
    if reason := bypass.obstacle() or _replaced() or _mismatch():
        caller.fell_back(reason)
        return stock(fetcher, positions)
    method = _FROM_ITEMS
    if stored_graphs.is_stored(fetcher.dataset) and type(positions) is list and positions:
        try:
            batch = _batch(collater, stored_graphs.columns_at(fetcher.dataset, positions))
        except Unsupported as refusal:
            method = f"{_FROM_ITEMS}, but reads them one by one, as {refusal}"
        else:
            caller.ran(_FROM_STORAGE)
            return batch
    reader = copy.copy(fetcher)
    reader.collate_fn = functools.partial(_collate, collater, method)
    return stock(reader, positions)


def _collate(collater: Any, method: str, graphs: Any) -> Any:
    caller = decisions.named("DataLoader")
    try:
        if type(graphs) is not list or not graphs:
            raise Unsupported("the dataset gave no list of graphs")
        batch = _batch(collater, collation.columns_of(graphs))
    except Unsupported as refusal:
        caller.fell_back(str(refusal))
    else:
        caller.ran(method)
        return batch
    return collater(graphs)


def _batch(collater: Any, columns: dict[str, collation.Column]) -> Any:
    return collation.batch_of(columns, set(collater.follow_batch or ()), set(collater.exclude_keys or ()))


def _replaced() -> str:
    for owner, name in _ON_THE_WAY:
        if not replacements.is_stock_code(getattr(owner, name)):
            return f"{owner.__name__}.{name} was replaced"
    return ""


@functools.cache
def _mismatch() -> str:
    """A batch has private attributes, which a release of PyG may change."""
    graphs = [
        Data(torch.ones(nodes, 2), torch.tensor([[0], [nodes - 1]]), y=1, name="a", num_nodes=nodes)
        for nodes in (2, 3)
    ]
    collater = Collater(graphs, follow_batch=["x"])
    try:
        is_same = _contents(_batch(collater, collation.columns_of(graphs))) == _contents(collater(graphs))
    except (AttributeError, TypeError):
        is_same = False
    return "" if is_same else "this release of PyG makes its batches in another way"


def _contents(value: Any) -> Any:
    if isinstance(value, Data):
        private = sorted(item for item in vars(value.stores[0]).items() if item[0] != "_parent")
        return type(value), _contents(dict(private))
    if isinstance(value, dict):
        return [(key, _contents(each)) for key, each in value.items()]
    return (value.dtype, value.tolist()) if isinstance(value, Tensor) else value
