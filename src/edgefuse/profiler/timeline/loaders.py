"""What the timeline learns of each DataLoader: its settings, and the time that it and its workers take."""

import mmap
import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

_MAX_WORKERS = 256
_MAX_LOADERS = 16


class LoaderRecord:
    """Loaders of one class, length and settings share a record, since some programs make a new one each epoch."""

    def __init__(self, name: str, workers: int, loader: Any = None) -> None:
        self.name = name
        self.workers = workers
        self.batch_size: int | None = getattr(loader, "batch_size", None)
        self.keeps_workers: bool = getattr(loader, "persistent_workers", False)
        self.is_stream = _is_stream(loader)
        self.fan_outs = _fan_outs(loader)
        self.neighbours_a_seed: float | None = None  # that the first hop really drew
        self.share_of_targets: float | None = None  # of a batch's nodes: all but those of the last hop
        self.makes_graphs = type(loader).__module__.startswith("torch_geometric.loader.")
        self.is_accelerable = _is_accelerable(loader)
        self.epochs = 0
        self.batches = 0
        self.starting_seconds = 0.0  # making the iterator and ending it, which starts and stops the workers
        self.first_batch_seconds = 0.0  # the wait for the first batch of each epoch
        self.later_batch_seconds = 0.0
        self.cpu_seconds = 0.0  # of this process, while it loaded
        self.body_seconds = 0.0  # what the program did between the batches
        self.body_cpu_seconds = 0.0  # of all the process's threads
        self.body_thread_seconds = 0.0  # for which the program's own thread had a core
        # For each worker: its batches, their seconds and their CPU seconds. A forked worker shares this memory.
        self._by_worker = np.frombuffer(mmap.mmap(-1, 24 * _MAX_WORKERS)).reshape(-1, 3) if workers else None

    def timed_in_worker(self, fetch: Callable[..., Any], worker: int) -> Callable[..., Any]:
        if self._by_worker is None or worker >= _MAX_WORKERS:
            return fetch
        totals = self._by_worker[worker]

        def timed(*args: Any) -> Any:
            started = time.perf_counter()
            cpu_started = time.process_time()
            batch = fetch(*args)
            totals[:] += (1, time.perf_counter() - started, time.process_time() - cpu_started)
            return batch

        return timed

    def worker_seconds(self) -> tuple[float, float] | None:
        """The time and the CPU time in which a worker makes a batch. Only forked workers report them."""
        if self._by_worker is None or not self._by_worker[:, 0].any():
            return None
        batches, seconds, cpu_seconds = self._by_worker.sum(0).tolist()
        return seconds / batches, cpu_seconds / batches

    def note_first_batch(self, batch: Any) -> None:
        edges = getattr(batch, "num_sampled_edges", None) if self.fan_outs else None
        nodes = getattr(batch, "num_sampled_nodes", None) if self.fan_outs else None
        if type(edges) is list and type(nodes) is list and edges and nodes[0]:
            self.neighbours_a_seed = edges[0] / nodes[0]
            self.share_of_targets = sum(nodes[:-1]) / sum(nodes)


def _is_stream(loader: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(getattr(loader, "dataset", None)).__mro__)


def _is_accelerable(loader: Any) -> bool:
    """Whether the patch would make its batches. Of PyG's DataLoader, it must not be the data set that is slow."""
    names = {kind.__name__ for kind in type(loader).__mro__ if kind.__module__.startswith("torch_geometric.")}
    if "DataLoader" in names:
        dataset = loader.dataset
        is_stored = any(kind.__name__ == "InMemoryDataset" for kind in type(dataset).__mro__)
        return type(dataset) is list or (is_stored and vars(dataset).get("transform") is None)
    return bool(names & {"NeighborLoader", "LinkNeighborLoader"}) and vars(loader).get("transform") is None


def _fan_outs(loader: Any) -> tuple[int, ...]:
    """Those of PyG's neighbour loaders, unless they differ by edge type."""
    sampler = getattr(loader, "node_sampler", None) or getattr(loader, "link_sampler", None)
    values = getattr(getattr(sampler, "num_neighbors", None), "values", None)
    return tuple(values) if type(values) is list else ()


def identity_of(loader: Any, known: Collection[object]) -> tuple[object, ...]:
    """Its length tells training from validation, unless the program keeps making loaders of new lengths."""
    settings = (type(loader), type(loader.dataset), loader.num_workers, loader.batch_size, _fan_outs(loader))
    identity = (*settings, None if _is_stream(loader) else _length_of(loader.dataset))
    return identity if identity in known or len(known) < _MAX_LOADERS else settings


def _length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:  # a loader with a sampler of its own never asks, and the program must not fail for us
        return None
