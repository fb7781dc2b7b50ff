"""Tunes a graph ahead of time, and measures what each width costs on it, for `edgefuse tune`."""

import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.core import decisions, limits
from edgefuse.graph.content import Owned
from edgefuse.graph.graph import Graph, topology_of
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.tuning.controls import configure
from edgefuse.tuning.race import AHEAD_OF_TIME

WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024)
_MIN_ROUNDS = 3
_MAX_ROUNDS = 15
_MAX_TUNING_CALLS = 100
_MAX_WIDTH_RATIO = 1.34  # between a recommended width and the wanted one
_MIN_GAIN_RATIO = 1.05  # less could be noise


@dataclass(frozen=True)
class Width:
    width: int
    seconds: float
    torch_seconds: float  # the faster of its two CSR products
    schedule: str
    tuned: bool  # False if time ran out; tuning goes on in the next run

    @property
    def speed_up(self) -> float:
        return self.torch_seconds / self.seconds

    @property
    def seconds_a_feature(self) -> float:
        return self.seconds / self.width


def widths_around(wanted: int | None) -> list[int]:
    if wanted is None:
        return list(WIDTHS)
    multiples = (at * step for step in (8, 16) for at in (wanted // step, -(-wanted // step)))
    return sorted({*WIDTHS, wanted, *multiples} - {0})


def fits_memory(graph: Graph, width: int) -> bool:
    return (graph.num_sources + 3 * graph.num_targets) * width * 4 < limits.available_memory() * 0.8


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _tune(adjacency: Adjacency, x: Tensor, seconds: float) -> decisions.Choice:
    caller = AHEAD_OF_TIME
    deadline = time.perf_counter() + seconds
    caller.choices.clear()
    with decisions.calling(caller):
        for calls in range(_MAX_TUNING_CALLS):
            aggregate(adjacency, x, "sum")
            choice = next(iter(caller.choices.values()))
            if (calls > 2 and choice.origin != "racing") or time.perf_counter() > deadline:
                break
    return choice


def sweep(
    graph: Graph, widths: Iterable[int], seconds: float, wanted: int | None, on_step: Callable[[], None]
) -> list[Width]:
    """Times a weighted float32 sum, for about `seconds` in all. `on_step` is called twice for each width.

    At the `wanted` width it also tunes the sums that layers run: without weights, and with a scale for each node.
    """
    topology = topology_of(graph)
    widths = list(widths)
    rows = topology.rows()
    share = seconds / len(widths) / 2
    weight = torch.rand(graph.num_edges, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    in_rows = weight if rows.ids is None else weight[torch.from_numpy(rows.ids)]
    with warnings.catch_warnings(action="ignore"):
        pointers, columns = map(torch.from_numpy, (rows.pointers, rows.columns))
        matrix = torch.sparse_csr_tensor(pointers, columns, in_rows, (rows.num_rows, rows.num_columns))
    weighted = Adjacency(topology, Owned(weight.numpy()))
    values = torch.ones(graph.num_sources * max(widths))
    features = {width: values[: graph.num_sources * width].view(-1, width) for width in widths}

    choices = {}
    times: dict[int, defaultdict[str, list[float]]] = {width: defaultdict(list) for width in widths}
    for width, x in features.items():
        choices[width] = _tune(weighted, x, share * (4 if width == wanted else 1))
        if width == wanted:
            _tune(Adjacency(topology), x, 4 * share)
            if graph.num_sources == graph.num_targets:
                _tune(Adjacency(topology, scale=torch.float32), x, 4 * share)
        on_step()
    # The widths take turns, so that a busy spell of the machine falls on all alike.
    deadline = time.perf_counter() + seconds / 2
    for turn in range(_MAX_ROUNDS):
        if turn >= _MIN_ROUNDS and time.perf_counter() >= deadline:
            break
        for width, x in features.items():
            with configure(schedule=choices[width].schedule):
                aggregate(weighted, x, "sum")  # or it would inherit the cache and memory of another width
                times[width]["ours"].append(_seconds(aggregate, weighted, x, "sum"))
            if turn < _MIN_ROUNDS:
                times[width]["matmul"].append(_seconds(torch.matmul, matrix, x))
                times[width]["sparse.mm"].append(_seconds(torch.sparse.mm, matrix, x, "sum"))
            if turn == _MIN_ROUNDS - 1:
                on_step()
    results = []
    for width, choice in choices.items():
        medians = {name: statistics.median(taken) for name, taken in times[width].items()}
        our_seconds = medians.pop("ours")
        is_tuned = choice.origin in ("tuned", "stored")
        results.append(Width(width, our_seconds, min(medians.values()), choice.schedule, is_tuned))
    return results


def recommend(results: list[Width], wanted: int) -> list[tuple[Width, str]]:
    """Widths near `wanted` that cost less per feature, best first, each with the reason."""
    own = next(result for result in results if result.width == wanted)
    found = []
    for other in sorted(results, key=lambda result: result.seconds_a_feature):
        near = wanted / _MAX_WIDTH_RATIO <= other.width <= wanted * _MAX_WIDTH_RATIO
        if near and other.seconds_a_feature * _MIN_GAIN_RATIO < own.seconds_a_feature:
            growth = other.width / wanted - 1
            features = f"{abs(growth):.0%} {'more' if growth > 0 else 'fewer'} features"
            found.append((other, f"{features} in {other.seconds / own.seconds:.2f}x the time"))
    return found
