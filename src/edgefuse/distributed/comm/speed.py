"""What the network gives a worker while all send to all, as they do in a step."""

import statistics
import time

import torch

from edgefuse.distributed.comm.group import Group

_LONG_ENOUGH, _MOST_BYTES = 0.1, 16 << 20  # seconds, so that a throttle's burst is spent; out of one worker
_SAMPLES = 3


def _seconds(group: Group, size: int) -> float:
    part = torch.zeros(size, dtype=torch.uint8)
    group.share(None)
    started = time.perf_counter()
    group.post("probe", [part] * group.size, part).wait()
    return max(group.share(time.perf_counter() - started))


def measure(group: Group) -> tuple[float, float]:
    """Bytes a second out of one worker, and the seconds of one small exchange."""
    peers, size = group.size - 1, 1 << 16
    latency = statistics.median(_seconds(group, 8) for _ in range(2 * _SAMPLES + 1))
    while size * peers < _MOST_BYTES and _seconds(group, size) < _LONG_ENOUGH:
        size *= 4
    samples = [_seconds(group, size) for _ in range(_SAMPLES)]
    seconds, group.best_rate = statistics.median(samples), size * peers / min(samples)
    return size * peers / max(seconds - latency, seconds / 2), latency
