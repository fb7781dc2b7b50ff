"""Tunes a graph ahead of time, and measures what each width costs on it, for `edgefuse tune`."""

import math
import operator
import random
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
from edgefuse.machine.contention import Contention
from edgefuse.ops.aggregate import Adjacency, aggregate
from edgefuse.tuning.controls import configure
from edgefuse.tuning.race import AHEAD_OF_TIME

WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 384, 512, 768, 1024)
_MIN_ROUNDS = 3
_MAX_ROUNDS_OF_TORCH = 9
_MAX_ROUNDS = 15
_MIN_NEAR_ROUNDS = 15
_MAX_NEAR_ROUNDS = 101
_MAX_CHANCE = 0.001  # that a width of the same cost wins so many rounds
_MAX_BUSY_SHARE = 0.2
_MAX_TUNING_CALLS = 100
_MAX_WIDTH_RATIO = 1.34  # between a recommended width and the wanted one
_MIN_GAIN_RATIO = 1.05  # less is not worth changing a model for


@dataclass(frozen=True)
class Times:
    """The seconds of each round. Half of them lie between `low` and `high`."""

    rounds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def low(self) -> float:
        return statistics.quantiles(self.rounds, method="inclusive")[0]

    @property
    def high(self) -> float:
        return statistics.quantiles(self.rounds, method="inclusive")[-1]


@dataclass(frozen=True)
class Width:
    width: int
    times: Times
    torch_times: Times  # of the faster of its two CSR products
    schedule: str
    tuned: bool  # False if time ran out; tuning goes on in the next run

    @property
    def speed_up(self) -> float:
        return self.torch_times.median / self.times.median

    @property
    def speed_up_range(self) -> tuple[float, float]:
        return self.torch_times.low / self.times.high, self.torch_times.high / self.times.low

    @property
    def seconds_a_feature(self) -> float:
        return self.times.median / self.width


@dataclass(frozen=True)
class Sweep:
    widths: list[Width]
    busy: float  # the share of the cores that other work held meanwhile

    @property
    def was_busy(self) -> bool:
        """Each call then waits about as long for a core, which makes any wider one look cheaper for each feature."""
        return self.busy > _MAX_BUSY_SHARE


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
) -> Sweep:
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
    torch.matmul(matrix, features[min(widths)])  # torch's first product sets up its library
    # The widths take turns, so that a busy spell of the machine falls on all alike.
    contention = Contention()
    started = time.perf_counter()
    order = list(widths)
    shuffler = random.Random(0)
    for turn in range(_MAX_NEAR_ROUNDS):
        elapsed = time.perf_counter() - started
        has_all_widths = turn < _MIN_ROUNDS or (turn < _MAX_ROUNDS and elapsed < seconds * 0.4)
        if not has_all_widths:
            # A recommendation needs more rounds, but only of the widths that it chooses among.
            order = [width for width in order if wanted is not None and _is_near(width, wanted)]
            if turn >= _MIN_NEAR_ROUNDS and elapsed >= seconds * 0.55:
                break
        shuffler.shuffle(order)  # so that no width always follows the same one
        for width in order:
            x = features[width]
            with configure(schedule=choices[width].schedule):
                aggregate(weighted, x, "sum")  # or it would inherit the cache and memory of another width
                times[width]["ours"].append(_seconds(aggregate, weighted, x, "sum"))
            if has_all_widths and turn < _MAX_ROUNDS_OF_TORCH:
                times[width]["matmul"].append(_seconds(torch.matmul, matrix, x))
                times[width]["sparse.mm"].append(_seconds(torch.sparse.mm, matrix, x, "sum"))
            if turn == _MIN_ROUNDS - 1:
                on_step()
    results = []
    for width, choice in choices.items():
        ours = times[width].pop("ours")
        torchs = min(times[width].values(), key=statistics.median)
        is_tuned = choice.origin in ("tuned", "stored")
        results.append(Width(width, Times(tuple(ours)), Times(tuple(torchs)), choice.schedule, is_tuned))
    return Sweep(results, contention.share())


def _is_near(width: int, wanted: int) -> bool:
    return wanted / _MAX_WIDTH_RATIO <= width <= wanted * _MAX_WIDTH_RATIO


def candidates(results: list[Width], wanted: int) -> list[Width]:
    """The widths near `wanted` whose median is cheaper for each feature, best first."""
    own = next(result for result in results if result.width == wanted)
    near = [other for other in results if _is_near(other.width, wanted)]
    cheaper = [other for other in near if other.seconds_a_feature * _MIN_GAIN_RATIO < own.seconds_a_feature]
    return sorted(cheaper, key=lambda result: result.seconds_a_feature)


def _is_surely_cheaper(other: Width, own: Width) -> bool:
    """By a sign test on the rounds. Other work only ever adds time, so the gain must also show in the fastest ones."""
    pairs = list(zip(other.times.rounds, own.times.rounds, strict=True))
    wins = sum(theirs / other.width < ours / own.width for theirs, ours in pairs)
    chance = sum(math.comb(len(pairs), count) for count in range(wins, len(pairs) + 1)) / 2 ** len(pairs)
    is_cheaper_at_best = other.times.low / other.width * _MIN_GAIN_RATIO < own.times.low / own.width
    return chance < _MAX_CHANCE and is_cheaper_at_best


def recommend(found: Sweep, wanted: int) -> list[tuple[Width, str]]:
    """Those candidates whose gain is outside the noise, each with the reason."""
    if found.was_busy:
        return []
    own = next(result for result in found.widths if result.width == wanted)
    recommended = []
    for other in candidates(found.widths, wanted):
        if _is_surely_cheaper(other, own):
            growth = other.width / wanted - 1
            features = f"{abs(growth):.0%} {'more' if growth > 0 else 'fewer'} features"
            ratios = Times(tuple(map(operator.truediv, other.times.rounds, own.times.rounds)))
            recommended.append((other, f"{features} in {ratios.low:.2f}x to {ratios.high:.2f}x the time"))
    return recommended
