"""Measures every link and worker, for `shard`, `Monitor` and `edgefuse health`.

So that tests do not disturb each other, a worker is in one at a time, and a machine runs one self-test at a time.
"""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from edgefuse.distributed.comm.communicator import Communicator
from edgefuse.distributed.comm.messages import as_payload
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.health import known_answer, machines

# {"time", "workers": {name: figures}, "links": [{"from", "to", figures}]}, all of it plain data.
Measurement = dict[str, Any]

_SAMPLE_SECONDS = 0.008
_SIZES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)


def _turns(count: int) -> Iterator[dict[int, int]]:
    """A round robin in which everyone tests everyone else, and nobody is in two tests at once."""
    seats = count + count % 2
    for turn in range(seats - 1):
        pairs = [((turn + at) % (seats - 1), (turn - at) % (seats - 1)) for at in range(1, seats // 2)]
        pairs = [pair for pair in [(turn, seats - 1), *pairs] if max(pair) < count]
        yield dict(pairs)
        yield {other: one for one, other in pairs}


def _link(network: Network, peer: int, samples: int, noise: torch.Tensor) -> dict[str, Any]:
    answers = []

    def seconds(size: int) -> float:
        answer = network.test(peer, noise[:size], network.timeout) if network.links[peer].is_up else None
        if answer is None:
            raise TimeoutError
        answers.append(answer[1])
        return answer[0]

    figures: dict[str, Any] = {"from": network.name, "to": network.workers[peer].name}
    try:
        figures["latency"] = [seconds(8) / 2 for _ in range(samples)]
        trip = 2 * statistics.median(figures["latency"])
        size = next((size for size in _SIZES if seconds(size) > trip + _SAMPLE_SECONDS), _SIZES[-1])
        times = [seconds(size) for _ in range(samples)]
        figures["bandwidth"] = [size / max(taken - trip, taken / 2) for taken in times]
    except TimeoutError:
        figures["latency"] = figures["bandwidth"] = []
    return figures | {"messages": len(answers), "errors": answers.count(False)}


def measure(comm: Communicator, samples: int = 5) -> Measurement:
    """A collective. Every member gets the same result."""
    network = comm.network
    links = []
    worker = {}
    noise = as_payload(np.random.default_rng(0).bytes(_SIZES[-1] if comm.size > 1 else 0))
    known_answer.run(0)
    for turn in _turns(comm.size):
        comm.all_gather_object(None, "health")
        if comm.rank in turn:
            links.append(_link(network, comm.members[turn[comm.rank]], samples, noise))
    addresses = [network.workers[number].address for number in comm.members]
    for seat in range(max(map(addresses.count, addresses))):
        comm.all_gather_object(None, "health")
        if addresses[: comm.rank].count(addresses[comm.rank]) == seat:
            runs = [known_answer.run(_SAMPLE_SECONDS * 2) for _ in range(samples)]
            worker = {"seconds": [run.seconds for run in runs], "is_right": all(run.is_right for run in runs)}
    worker["machine"] = machines.identifiers()
    own = {"time": time.time(), "workers": {network.name: worker | known_answer.conditions()}, "links": links}
    merged, *others = comm.all_gather_object(own, "health")
    for other in others:
        merged["workers"] |= other["workers"]
        merged["links"] += other["links"]
    return merged
