"""Lets the first layer of each part read the graph's features where they are, also in memory that workers share.

A plain loop needs a copy-on-write snapshot for that. A job knows when its batches are used, and checks that nothing
wrote to the features meanwhile.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from edgefuse.distributed.tensor.sharded import CannotShard
from edgefuse.frontend.lazy import batch_features
from edgefuse.graph.content import location


class InPlaceFeatures:
    def __init__(self) -> None:
        # An alias remembers facts about the values, such as that they are finite, so it lasts until they change.
        self._aliases: dict[Hashable, Tensor] = {}

    @contextlib.contextmanager
    def reading(self, graph: Any) -> Iterator[None]:
        """`graph` is a loader's, or None."""
        stores = () if graph is None else graph.node_stores
        tables = [(name, each) for store in stores for name, each in store.items() if _is_table(each)]
        places = [location(table) for _, table in tables]
        self._aliases = {
            place: self._aliases[place] if place in self._aliases else table.detach()
            for place, (_, table) in zip(places, tables, strict=True)
        }
        aliases = {id(table): self._aliases[place] for place, (_, table) in zip(places, tables, strict=True)}
        with batch_features.reading_in_place(aliases):
            yield
        for place, (name, table) in zip(places, tables, strict=True):
            if location(table) != place:
                raise CannotShard(
                    f"this model cannot be sharded: it changes data.{name} in place, so the parts of a batch "
                    "would depend on each other"
                )


def _is_table(value: object) -> bool:
    if type(value) is not Tensor or value.is_inference():
        return False
    return value.is_cpu and value.is_floating_point() and value.dim() == 2 and not value.is_sparse
