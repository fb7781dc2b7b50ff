"""The workers that train together. It alone owns the links, and runs each call so that all finish it or none does."""

import builtins
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from edgefuse.core import memory
from edgefuse.distributed.data.holding import Holding
from edgefuse.distributed.data.pieces import Pieces
from edgefuse.distributed.net.group import Group
from edgefuse.distributed.net.network import Network
from edgefuse.distributed.tensors.spaces import World
from edgefuse.distributed.training import Training

T = TypeVar("T")

_KEPT_ERRORS = 8


class _FailedElsewhere(BaseException):
    """Not an Exception, so that the user's closure does not catch it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Team:
    def __init__(self, network: Network, source: Pieces, training: Training) -> None:
        self.network, self._source, self._training = network, source, training
        self.calls, self.votes = 0, list[dict[str, Any]]()
        self.group = Group(network, range(len(network.workers)), 0, self._check)
        self.world = World(self.group)
        self._holding: Holding | None = None

    @property
    def holding(self) -> Holding:
        if self._holding is None:
            device = next((each.device for each in self._training.parameters()), torch.device("cpu"))
            self._holding = Holding(self._source, self.world, [1.0] * self.group.size, device)
        return self._holding

    def call(self, work: Callable[[], T], purpose: object = None) -> T:
        """An error on one worker is raised on all."""
        self.calls += 1
        self.group.begin(self.calls)
        self.world.uses, started = [], time.perf_counter()
        try:
            with self._training.attempt(purpose):
                result = work()
                seconds = time.perf_counter() - started - self.group.waited
                self.votes = self.group.share(
                    {"seconds": seconds, "peak": memory.peak(), "sent": self.group.sent}, "vote"
                )
        except _FailedElsewhere as failure:
            self.world.roll_back()
            raise failure.error from None
        except BaseException as error:
            self.world.roll_back()
            earlier = self.network.notes[self.network.number].get("errors", [])[-_KEPT_ERRORS:]
            kind = next(each.__name__ for each in type(error).__mro__ if each.__module__ == "builtins")
            self.network.announce(errors=[*earlier, [self.calls, kind, str(error)[:500]]])
            raise
        self.world.commit()
        return result

    def _check(self, awaited: int) -> None:
        network = self.network
        for number, note in network.notes.items():
            for call, kind, text in note.get("errors", ()):
                if call == self.calls:
                    raise _FailedElsewhere(
                        _error(kind, f"{network.workers[number].name} failed with {kind}: {text}")
                    )
        link = network.links[awaited]
        if link.failures or not link.is_up:
            how = "has ended" if link.has_left else "is lost"
            raise _FailedElsewhere(
                ConnectionError(f"{link.peer.name} {how}, and {network.name} still needs it")
            )


def _error(kind: str, text: str) -> Exception:
    """Of the same kind, so that all workers take the same `except` branch."""
    known = getattr(builtins, kind, None)
    try:
        return known(text) if isinstance(known, type) and issubclass(known, Exception) else RuntimeError(text)
    except TypeError:
        return RuntimeError(text)
