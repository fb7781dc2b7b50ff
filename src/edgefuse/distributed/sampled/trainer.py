"""The steps and evaluations of a job on a loader. `Job` runs them as calls of the process group.

A part's random numbers follow from the job's seed, the step and the part's number, and never from who computes it.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from edgefuse.backends.cpu import recycling
from edgefuse.core.formats import Format
from edgefuse.core.trees import map_tensors
from edgefuse.distributed import state
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.membership.process_group import ProcessGroup
from edgefuse.distributed.sampled import contents, features, parts, shared_memory
from edgefuse.distributed.sampled.batches import Batches, Part
from edgefuse.distributed.sampled.buffers import Buffers
from edgefuse.distributed.sampled.checks import PartChecks
from edgefuse.distributed.sampled.in_place import InPlaceFeatures
from edgefuse.distributed.sampled.options import Options
from edgefuse.distributed.sampled.step import Step
from edgefuse.distributed.tensor.sharded import CannotShard
from edgefuse.frontend.lazy import demand
from edgefuse.frontend.lazy.entry import to_plain

Closure = Callable[[Any], Any]

_RESULTS = Format("edgefuse results of batches")
_BATCHES_A_ROUND = 4  # that each worker evaluates between two exchanges


class SampledTrainer:
    """Each public method is a collective, for a call of the process group."""

    def __init__(self, group: ProcessGroup, options: Options) -> None:
        self._group = group
        self._options = options
        self._batches = options.batches
        self._checks = PartChecks()
        self._features = features.Features(contents.stored_columns(self._batches.loader), options.cache_bytes)
        self._in_place = InPlaceFeatures()
        self._pool = recycling.pool()  # which keeps the memory of one part for the next
        self._known_loaders = weakref.WeakSet[Any]()
        self.steps_per_epoch = self._batches.count
        self.settings: dict[str, Any] = contents.settings_of(self._batches) | {
            "parts": options.parts,
            "reduction": options.reduction,
        }

    def start(self) -> dict[str, str]:
        """Shares the loader's tensors with this machine's other workers. Returns digests of its data."""
        comm = self._group.comm
        loader = self._batches.loader
        contents.check_same(comm, self.settings)
        digests = contents.digests_of(comm, loader)
        shared_memory.share(comm, contents.large_tensors(loader))
        self._known_loaders.add(loader)
        return digests

    def compute_gradients(self, closure: Closure) -> float:
        """Returns the loss."""
        group = self._group
        replica = group.replica
        epoch, position = divmod(replica.step, self.steps_per_epoch)
        batches = self._batches.of_epoch(replica.seed, epoch)
        items = batches[position]
        group.context.plain_hash.update(items.contiguous().numpy().data)
        every = [
            Part(each, (replica.seed, replica.step, number))
            for number, each in enumerate(parts.cut(items, self._batches.batch_size, self._options.parts))
        ]
        self._materialise(closure, self._batches, every[0])
        shares = group.view.row_shares()
        ranges = parts.assigned(len(every), shares)
        group.monitor.loads = [
            sum(len(every[number].items) for number in own) / len(items) * sum(shares) / share
            for own, share in zip(ranges, shares, strict=True)
        ]
        group.monitor.is_typical_step = 2 * len(items) > len(batches[0])
        own = [every[number] for number in ranges[group.comm.rank]]
        closure = self._guarded(closure)
        with self._loading(self._batches, own) as load:
            step = Step(replica, lambda part: closure(load(part)), every, self._options.is_mean, self._checks)
            return step.run(group.comm, ranges)

    def evaluate(self, closure: Closure, loader: Any) -> Any:
        """The results for all of a loader's batches, or the result for the whole graph."""
        if loader is None:
            return self._evaluate_whole(closure)
        group = self._group
        key = torch.initial_seed()  # the call's
        batches = Batches(loader)
        self._admit(batches)
        every = [Part(items, (key, number)) for number, items in enumerate(batches.of_epoch(key, 0))]
        self._materialise(closure, batches, every[0])
        closure = self._guarded(closure)
        results: list[Any] = []
        while batch_round := every[len(results) : len(results) + _BATCHES_A_ROUND * group.comm.size]:
            ranges = parts.assigned(len(batch_round), group.view.row_shares())
            own = [batch_round[number] for number in ranges[group.comm.rank]]
            with self._loading(batches, own) as load:
                found = [self._without_effects(closure, load(part)) for part in own]
            for payload in group.comm.all_gather(as_payload(_encoded(found)), "results"):
                results += state.decoded(payload, _RESULTS)
        return results

    def _evaluate_whole(self, closure: Closure) -> Any:
        """Every worker computes it, so that none seems to hang. All take the first one's result."""
        loader = self._batches.loader
        graph = contents.graph_of(loader)
        if graph is None or contents.stored_columns(loader):
            raise TypeError("this job has no whole graph to evaluate on; call evaluate(closure, loader)")
        content = _encoded(self._without_effects(closure, copy.copy(graph)))
        return state.decoded(self._group.comm.broadcast(lambda: content, 0), _RESULTS)

    def _without_effects(self, closure: Closure, batch: Any) -> Any:
        """A model that was left in training mode must not get other statistics on each worker."""
        buffers = Buffers(self._group.replica.model)
        result = map_tensors(to_plain, closure(batch))
        buffers.take_changes()
        return result

    def _admit(self, batches: Batches) -> None:
        comm = self._group.comm
        loader = batches.loader
        if not all(comm.all_gather_object(loader in self._known_loaders)):
            items = {"items": contents.digest_of_items(loader)}
            contents.check_same(comm, contents.settings_of(batches) | items)
            shared_memory.share(comm, contents.large_tensors(loader))
            self._known_loaders.add(loader)

    @contextlib.contextmanager
    def _loading(self, batches: Batches, own: Sequence[Part]) -> Iterator[Callable[[Part], Any]]:
        """Where features must be fetched, all parts are sampled first, so that one exchange serves them."""
        tables = self._features.tables_for(self._group.comm, contents.stored_columns(batches.loader))
        samples = {part: batches.sample(part) for part in own if tables}

        def load(part: Part) -> Any:
            demand.forget_all()  # what the patch has learnt from this worker's earlier parts would change the rounding
            return batches.make(part, samples.pop(part, None))

        graph = contents.graph_of(batches.loader)
        with features.serving(tables, list(samples.values())), self._in_place.reading(graph):
            yield load

    def _count_lazy(self) -> int:
        model = self._group.replica.model
        return sum(map(is_lazy, (*model.parameters(), *model.buffers())))

    def _materialise(self, closure: Closure, batches: Batches, first: Part) -> None:
        """A lazy layer draws its weights at its first call, so all workers make that call on the same part."""
        if self._group.replica.step or not any(self._group.comm.all_gather_object(self._count_lazy())):
            return
        with self._loading(batches, [first]) as load:
            self._without_effects(closure, load(first))

    def _guarded(self, closure: Closure) -> Closure:
        """Refuses a lazy layer's first call on one part, which would give each worker other weights."""
        before = self._count_lazy()

        def guarded(batch: Any) -> Any:
            result = closure(batch)
            if self._count_lazy() != before:
                raise CannotShard(
                    "this model cannot be sharded: a lazy layer was not used on the first batch; call it once "
                    "before shard"
                )
            return result

        return guarded if before else closure


def _encoded(results: Any) -> bytes:
    try:
        return state.encoded(results, _RESULTS)
    except TypeError as error:
        raise TypeError(f"the closure's result must travel between workers, but: {error}") from None
