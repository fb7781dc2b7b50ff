"""A self-test whose exact result is known. It times a worker, and a quarantined worker must pass it."""

import contextlib
import functools
import time
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from edgefuse.core import decisions
from edgefuse.graph.topology import Topology
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.tuning.controls import configure

_NODES = 2048
_DEGREE = 48
_WIDTH = 64


class Outcome(NamedTuple):
    seconds: float  # of one pass
    is_right: bool  # in all passes


@functools.cache
def _problem() -> tuple[Topology, Tensor, Tensor, Tensor]:
    """Each node sums the next few round a ring, in whole numbers that floats hold exactly."""
    random = np.random.default_rng(0)
    targets = np.repeat(np.arange(_NODES), _DEGREE)
    x = random.integers(-50, 50, (_NODES, _WIDTH))
    weight = random.integers(-8, 8, (_WIDTH, _WIDTH))
    running = np.concatenate([np.zeros((1, _WIDTH), np.int64), x, x]).cumsum(0)
    expected = (running[_DEGREE : _DEGREE + _NODES] - running[:_NODES]) @ weight
    topology = Topology((targets + np.tile(np.arange(_DEGREE), _NODES)) % _NODES, targets, _NODES, _NODES)
    return topology, *(torch.from_numpy(each.astype(np.float32)) for each in (x, weight, expected))  # type: ignore[return-value]


def run(seconds: float) -> Outcome:
    """Repeats the test for so long, and at least once."""
    topology, x, weight, expected = _problem()
    passes = 0
    is_right = True
    started = time.perf_counter()
    with decisions.unlogged(), configure(tune=False), torch.autocast("cpu", enabled=False):
        while not passes or time.perf_counter() - started < seconds:
            is_right &= torch.equal(aggregate(Adjacency(topology), x, "sum") @ weight, expected)
            passes += 1
    return Outcome((time.perf_counter() - started) / passes, is_right)


def conditions() -> dict[str, Any]:
    """The clock, the hottest sensor and the load, where the system gives them."""
    found: dict[str, Any] = {"mhz": None, "celsius": None, "load": None}
    with contextlib.suppress(OSError, AttributeError, NotImplementedError):
        found["load"] = round(psutil.getloadavg()[0], 2)
        found["mhz"] = round(psutil.cpu_freq().current) or None
    with contextlib.suppress(OSError, AttributeError, ValueError):
        found["celsius"] = max(
            each.current for group in psutil.sensors_temperatures().values() for each in group
        )
    return found
