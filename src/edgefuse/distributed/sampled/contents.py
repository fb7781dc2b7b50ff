"""What a loader holds: its digests and settings, by which workers and checkpoints know it, and its large tensors."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Subset
from torch_geometric.data import Data, HeteroData, InMemoryDataset

from edgefuse.core import internals
from edgefuse.core.trees import tensors_in
from edgefuse.distributed import state
from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.data import digests
from edgefuse.distributed.data.stored_rows import StoredColumn, StoredRows
from edgefuse.distributed.data.tables import tables_of
from edgefuse.distributed.sampled.batches import Batches, reseed, sampler_of
from edgefuse.distributed.sampled.features import owners_of_pieces
from edgefuse.pyg.loaders import installation

_SAMPLER_SETTINGS = ("replace", "disjoint", "subgraph_type", "temporal_strategy", "is_temporal")
_PROBED_ITEMS = 16  # of a dataset that is not in memory


def graph_of(loader: Any) -> Data | HeteroData | None:
    """That from which it samples. None for a loader of whole graphs, or on a feature store."""
    has_graph = sampler_of(loader) is not None and isinstance(loader.data, Data | HeteroData)
    return loader.data if has_graph else None


def _tensors_of(item: Any) -> list[Tensor]:
    is_graph = isinstance(item, Data | HeteroData)
    if isinstance(item, list | tuple):
        return [tensor for each in item for tensor in _tensors_of(each)]
    return tensors_in([dict(store) for store in item.stores] if is_graph else item)


def stored_columns(loader: Any) -> list[StoredColumn]:
    return [each.column for each in _tensors_of(graph_of(loader)) if isinstance(each, StoredRows)]


def _storage_of(dataset: Any) -> Any:
    """The one graph in which an InMemoryDataset joins all of its own, or None."""
    return dataset._data if isinstance(dataset, InMemoryDataset) and not internals.BATCHING.obstacle else None


def large_tensors(loader: Any) -> Iterator[Tensor]:
    """With all the views of them that the loader has, since a view would keep their old memory."""
    if (sampler := sampler_of(loader)) is not None:
        yield from installation.index_tensors(sampler)
        yield from _tensors_of(graph_of(loader))
        yield from tensors_in([vars(each) for each in (loader, loader.input_data, sampler)])
        for column in stored_columns(loader):
            yield from tensors_in(vars(column))
        return
    dataset = loader.dataset
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if (storage := _storage_of(dataset)) is not None:
        yield from _tensors_of([storage, dataset._data_list])
    elif isinstance(dataset, list | tuple):
        yield from _tensors_of(dataset)


def settings_of(batches: Batches) -> dict[str, Any]:
    """Those that decide the batches, as plain data."""
    loader = batches.loader
    order = getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    found = {
        "batch_size": batches.batch_size,
        "number of batches": batches.count,
        "sampler": type(order).__name__,
    }
    if (sampler := sampler_of(loader)) is not None:
        found |= {name: str(getattr(sampler, name)) for name in _SAMPLER_SETTINGS if hasattr(sampler, name)}
        fan_outs = getattr(sampler, "num_neighbors", None)
        found["num_neighbors"] = str(getattr(fan_outs, "values", None))
        found["use of weights"] = getattr(sampler, "edge_weight", None) is not None
        if negatives := getattr(loader, "neg_sampling", None):
            found["neg_sampling"] = f"{negatives.mode.value}, {negatives.amount}"
    return {f"the loader's {name}": value for name, value in found.items()}


def check_same(comm: Communicator, given: dict[str, Any]) -> None:
    """A collective. Raises ValueError."""
    found = comm.all_gather_object(given)
    for name in sorted({name for each in found for name in each}):
        if any(each.get(name) != found[0].get(name) for each in found):
            raise ValueError(
                f"the workers were given different loaders, which differ in {name}; pass the same on all, and "
                "seed any random split"
            )


def _digest_of_tensors(tensors: list[Tensor]) -> str:
    running = xxhash.xxh3_128()
    for tensor in tensors:
        running.update(repr((tensor.dtype, tensor.shape)).encode())
        if tensor.layout is torch.strided:
            running.update(state.bytes_of(tensor).numpy().data)
    return running.hexdigest()


def _digest_of_dataset(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        return state.digest_of([_digest_of_dataset(dataset.dataset), torch.as_tensor(dataset.indices)])
    if (storage := _storage_of(dataset)) is not None:
        return _digest_of_tensors([*_tensors_of(storage), torch.as_tensor(dataset.indices())])
    if isinstance(dataset, list | tuple):
        return _digest_of_tensors(_tensors_of(dataset))
    reseed("dataset")  # its transform may be random
    count = len(dataset)
    items = [dataset[at] for at in range(0, count, -(-count // _PROBED_ITEMS))]
    return _digest_of_tensors([torch.tensor(count), *_tensors_of(items)])


def digest_of_items(loader: Any) -> str:
    """Of its seeds, or its graphs. It reseeds the random number generators."""
    if sampler_of(loader) is None:
        return _digest_of_dataset(loader.dataset)
    seeds = vars(loader.input_data)
    return state.digest_of([str(seeds["input_type"]), _digest_of_tensors(tensors_in(seeds))])


def _with_tensors_for_arrays(graph: Any) -> Any:
    """An array may be a mapped file that exceeds memory, so its digest is taken block by block, as a tensor's is."""
    graph = copy.copy(graph)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for store in graph.stores:
            for name, value in list(store.items()):
                if isinstance(value, np.ndarray):
                    with contextlib.suppress(TypeError, ValueError):
                        store[name] = torch.from_numpy(value)
    return graph


def _sum_of_stored_rows(comm: Communicator, column: StoredColumn) -> int:
    """A collective, in which each worker reads its own pieces."""
    own = (owners_of_pieces(column, comm.size) == comm.rank).nonzero().view(-1).tolist()
    total = sum(digests.sum_of_rows(rows, nodes) for nodes, rows in map(column.read_piece, own))
    return sum(comm.all_gather_object(total))


def digests_of(comm: Communicator, loader: Any) -> dict[str, str]:
    """A collective. Those of the graph are the ones that a full-batch job takes, also if it is a partition."""
    items = "seeds" if sampler_of(loader) is not None else "dataset"
    found = {f"loader.{items}": digest_of_items(loader)}
    check_same(comm, found)
    if (graph := graph_of(loader)) is None:
        return found
    schema, contents = tables_of(_with_tensors_for_arrays(graph))
    sums = [
        {
            name: _sum_of_stored_rows(comm, rows.column)
            if isinstance(rows, StoredRows)
            else digests.sum_of_rows(rows, torch.arange(len(rows), device="cpu"))
            for name, rows in columns.items()
        }
        for columns in contents
    ]
    for own in sums:
        check_same(comm, {f"data.{name}": total for name, total in own.items()})
    # A plain attribute, such as a path, may differ between machines.
    return comm.all_gather_object(found | digests.from_sums(schema, sums))[0]
