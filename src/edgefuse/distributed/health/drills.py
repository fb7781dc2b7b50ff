"""Injects the faults that `shard(drills=...)` asks for. Nothing that detects or handles faults imports this."""

import math
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import watch
from edgefuse.core.subprocesses import Child
from edgefuse.distributed.comm.network import Network

_OF_WORKERS = ("kill", "stop", "hang", "slow", "flip", "nan", "weights")
_OF_LINKS = ("cut", "throttle", "corrupt")
_MIN_KERNEL_EDGES = 500  # a kernel with fewer leaves the chip idle
_THROTTLED_BYTES_PER_SECOND = 2e6

# Stops a process for most of the time, as a cgroup's quota does, until its input closes.
_STOPPER = """
import os, select, signal, sys
pid, stopped, running = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
while True:
    os.kill(pid, signal.SIGSTOP)
    ended = select.select([0], [], [], stopped)[0]
    os.kill(pid, signal.SIGCONT)
    if ended or running < 0 or select.select([0], [], [], running)[0]:
        break
"""


@dataclass(frozen=True)
class Drill:
    kind: str
    workers: tuple[int, ...]
    step: int = 5
    seconds: float = math.inf  # for which the fault lasts
    times: float = math.inf  # that it strikes
    seed: int = 0


def parse_drill(text: str, workers: int) -> Drill:
    """Reads text such as "kill worker=1 step=10" or "corrupt link=0-2 times=1"."""
    kind, *parts = str(text).replace(",", " ").split() or [""]
    if kind not in (*_OF_WORKERS, *_OF_LINKS):
        raise ValueError(f"the drill {text!r} must start with one of {', '.join(_OF_WORKERS + _OF_LINKS)}")
    place = "link" if kind in _OF_LINKS else "worker"
    given = dict(part.partition("=")[::2] for part in parts)
    try:
        numbers = tuple(map(int, given.pop(place).split("-")))
        options: dict[str, Any] = {
            key: (float if key == "seconds" else int)(value) for key, value in given.items()
        }
        drill = Drill(kind, numbers, **options)
    except (KeyError, ValueError, TypeError):
        example = "link=0-1" if place == "link" else "worker=1"
        raise ValueError(
            f"the drill {text!r} needs {example} or the like, and may have step, seconds, times and seed"
        ) from None
    if len(set(numbers)) != 1 + (place == "link") or len(numbers) > 2 or max(numbers) >= workers:
        raise ValueError(
            f"the drill {text!r} names no {place} of the {workers} workers, which are numbered from 0"
        )
    if not (drill.step >= 0 and drill.seconds > 0 and drill.times > 0):
        raise ValueError(f"the drill {text!r} needs a step of 0 or more, and seconds and times above 0")
    return drill


def injector(
    drills: Sequence[Drill],
    network: Network,
    weights: Callable[[], list[Tensor]],
    undo: ExitStack,
    is_sampled: bool,
) -> Callable[[int], None]:
    """A function to call before each step, which starts this worker's drills. Closing `undo` ends them."""
    waiting = [drill for drill in drills if drill.workers[0] == network.number]

    def before(step: int) -> None:
        for drill in [each for each in waiting if each.step <= step]:
            waiting.remove(drill)
            _Fault(drill).start(network, weights(), undo, is_sampled)

    return before


class _Fault:
    def __init__(self, drill: Drill) -> None:
        self._drill = drill
        self._random = random.Random(drill.seed)
        self._left = drill.times
        self._ends = time.monotonic() + drill.seconds
        self._spared = self._random.randrange(3)  # so that the seed picks where in the step it strikes

    def start(self, network: Network, weights: Sequence[Tensor], undo: ExitStack, is_sampled: bool) -> None:
        drill = self._drill
        if drill.kind in _OF_LINKS:
            network.links[drill.workers[1]].tamper = getattr(self, f"_{drill.kind}")
            undo.callback(setattr, self, "_ends", 0)
        elif drill.kind in ("stop", "slow"):
            cycle = (min(drill.seconds, 1e6), -1) if drill.kind == "stop" else (0.012, 0.002)
            with open(os.devnull, "wb") as discarded:
                stopper = Child(["-I", "-c", _STOPPER, *map(str, (os.getpid(), *cycle))], stderr=discarded)
            undo.callback(stopper.close)  # killing it could leave this process stopped
            if drill.kind == "stop":
                stopper.wait()
            elif drill.seconds < math.inf:
                timer = threading.Timer(drill.seconds, stopper.close)
                timer.daemon = True
                timer.start()
        elif drill.kind == "weights":
            self._flip_bit(weights[0].detach())
        else:
            watch.after_kernel.insert(0, self._in_kernel)
            undo.callback(watch.after_kernel.remove, self._in_kernel)
            if is_sampled:  # a small part runs none of our kernels
                first = next(each for each in weights if each.requires_grad)
                undo.callback(first.register_post_accumulate_grad_hook(self._in_gradient).remove)

    def _strikes(self) -> bool:
        self._spared -= 1
        strikes = self._spared < 0 and self._left > 0 and time.monotonic() < self._ends
        self._left -= strikes
        return strikes

    def _flip_bit(self, tensor: Tensor) -> None:
        """Flips the highest bit of one element's exponent."""
        bits = tensor.view(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
        bits[self._random.randrange(len(bits))] ^= 1 << 8 * tensor.element_size() - 2

    def _in_kernel(self, _: Any, topology: Any, __: Any, out: Tensor) -> None:
        if topology.num_edges >= _MIN_KERNEL_EDGES:
            self._strike(out)

    def _in_gradient(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        parameter.grad = parameter.grad.to_dense().contiguous()
        self._strike(parameter.grad)

    def _strike(self, out: Tensor) -> None:
        if not out.numel() or not self._strikes():
            return
        if self._drill.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._drill.kind == "hang":
            self._left = 0
            time.sleep(min(self._drill.seconds, 1e6))
        elif self._drill.kind == "nan":
            out.detach().view(-1)[self._random.randrange(out.numel())] = math.nan
        else:
            self._flip_bit(out.detach())

    def _cut(self, part: Tensor, _: bool) -> Tensor:
        while time.monotonic() < self._ends:
            time.sleep(0.1)
        return part

    def _throttle(self, part: Tensor, _: bool) -> Tensor:
        time.sleep(len(part) / _THROTTLED_BYTES_PER_SECOND * (time.monotonic() < self._ends))
        return part

    def _corrupt(self, part: Tensor, is_data: bool) -> Tensor:
        if not (is_data and self._strikes()):
            return part
        part = part.clone()
        part[self._random.randrange(len(part))] ^= 1 << self._random.randrange(8)
        return part
