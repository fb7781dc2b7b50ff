"""Measures every link and worker, one pair at a time for each worker and one worker at a time on each machine."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from edgefuse.distributed.comm.group import Group
from edgefuse.distributed.comm.network import Network
from edgefuse.distributed.health import known_answer

# {"time", "workers": {name: figures}, "links": [{"from", "to", figures}]}, all of it plain data.
Measurement = dict[str, Any]

_SAMPLE_SECONDS = 0.008
_SIZES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)


def _turns(count: int) -> Iterator[dict[int, int]]:
    """Rounds in which everyone tests everyone else, and nobody is in two tests at once."""
    seats = count + count % 2
    for turn in range(seats - 1):
        pairs = [
            (turn, seats - 1),
            *(((turn + at) % (seats - 1), (turn - at) % (seats - 1)) for at in range(1, seats // 2)),
        ]
        pairs = [pair for pair in pairs if max(pair) < count]
        yield dict(pairs)
        yield {other: one for one, other in pairs}


def _link(network: Network, peer: int, samples: int) -> dict[str, Any]:
    noise, answers = torch.randint(256, _SIZES[-1:], dtype=torch.uint8, generator=torch.Generator()), []

    def seconds(size: int) -> float:
        answer = network.test(peer, noise[:size], network.timeout) if network.links[peer].is_up else None
        if answer is None:
            raise TimeoutError
        answers.append(answer[1])
        return answer[0]

    figures: dict[str, Any] = {
        "from": network.name,
        "to": network.workers[peer].name,
        "latency": [],
        "bandwidth": [],
    }
    try:
        figures["latency"] = [seconds(8) / 2 for _ in range(samples)]
        trip = 2 * statistics.median(figures["latency"])
        size = next((size for size in _SIZES if seconds(size) > trip + _SAMPLE_SECONDS), _SIZES[-1])
        figures["bandwidth"] = [
            size / max((taken := seconds(size)) - trip, taken / 2) for _ in range(samples)
        ]
    except TimeoutError:
        figures["latency"] = figures["bandwidth"] = []
    return figures | {"messages": len(answers), "errors": answers.count(False)}


def measure(group: Group, samples: int = 5) -> Measurement:
    """Every member gets the same."""
    network, links, worker = group.network, [], {}
    known_answer.run(0)
    for turn in _turns(group.size):
        group.share(None, "health")
        links += [_link(network, group.members[turn[group.rank]], samples)] if group.rank in turn else []
    addresses = [network.workers[number].address for number in group.members]
    for seat in range(max(map(addresses.count, addresses))):
        group.share(None, "health")
        if addresses[: group.rank].count(addresses[group.rank]) == seat:
            runs = [known_answer.run(_SAMPLE_SECONDS * 2) for _ in range(samples)]
            worker = {
                "seconds": [taken for taken, _ in runs],
                "is_right": all(is_right for _, is_right in runs),
            }
    found = group.share([time.time(), network.name, worker | known_answer.conditions(), links], "health")
    return {
        "time": found[0][0],
        "workers": {name: figures for _, name, figures, _ in found},
        "links": [link for *_, own in found for link in own],
    }
