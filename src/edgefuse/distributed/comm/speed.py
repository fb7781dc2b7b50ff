"""Measures the network while all workers send to all, as they do in a step. `shard` does so once, for predictions."""

import statistics
import time
from typing import NamedTuple

import torch

from edgefuse.distributed.comm.communicator import Communicator

_MIN_SAMPLE_SECONDS = 0.1  # so that a throttle's burst is spent
_MAX_BYTES = 16 << 20  # out of one worker
_SAMPLES = 3


class LinkSpeed(NamedTuple):
    bandwidth: float  # bytes a second out of one worker
    latency: float  # the seconds of one small exchange


def _seconds(comm: Communicator, size: int) -> float:
    part = torch.zeros(size, dtype=torch.uint8)
    comm.all_gather_object(None)
    started = time.perf_counter()
    comm.post("probe", [part] * comm.size, part).wait()
    return max(comm.all_gather_object(time.perf_counter() - started))


def measure(comm: Communicator) -> LinkSpeed:
    peers = comm.size - 1
    size = 1 << 16
    latency = statistics.median(_seconds(comm, 8) for _ in range(2 * _SAMPLES + 1))
    while size * peers < _MAX_BYTES and _seconds(comm, size) < _MIN_SAMPLE_SECONDS:
        size *= 4
    samples = [_seconds(comm, size) for _ in range(_SAMPLES)]
    comm.best_rate = size * peers / min(samples)
    seconds = statistics.median(samples)
    return LinkSpeed(size * peers / max(seconds - latency, seconds / 2), latency)
