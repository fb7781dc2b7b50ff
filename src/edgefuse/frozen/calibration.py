"""The price of each unit of work on this machine, fitted to fixed, made-up plans: single steps, and stacks of layers.

Their times are figures of the machine's profile. No plan of the user's is ever run for an estimate.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import torch

from edgefuse.frontend.views import View
from edgefuse.frozen import loads
from edgefuse.frozen.capture.builder import FixedBuilder
from edgefuse.frozen.runner import FullRun
from edgefuse.frozen.stages import Stages
from edgefuse.graph.topology import Topology
from edgefuse.ir.elementwise import clamp, tanh
from edgefuse.ir.expressions import Domain, Expr, FeatureSum, Input, Total, if_less
from edgefuse.ir.primitives import Repeat
from edgefuse.ir.program import Program
from edgefuse.machine import probe, roofs
from edgefuse.machine.bench import Bench
from edgefuse.machine.figures import Case, Run, repeated
from edgefuse.machine.roofs import Roofs
from edgefuse.machine.stored import NOISY

_NAME = "plan step, edition 3"  # a change to the kernels or the samples needs a new one
_BUDGET_SECONDS = 15
_WARM_UPS = 8  # a last-level cache keeps an input only after several passes, as those of a plan in use
_X = Input("x", Domain.SOURCE)
_OWN = Input("own", Domain.TARGET)
_ADDED = Input("of source", Domain.SOURCE, False) + Input("of target", Domain.TARGET, False)
_PROGRAMS = {
    "sum": Program("sum", _X, epilogue=Total() * Input("of target", Domain.TARGET, False)),
    "max": Program("max", _X, reduce="max"),
    "attention": Program("attention", _X, score=_ADDED * if_less(0, _ADDED, 1, 0.2)),
    "dot attention": Program("attention", _X, score=FeatureSum(_X * _OWN)),
    "distance attention": Program("attention", _X, score=FeatureSum(clamp(_X - _OWN, -1, 1) * (_OWN - _X))),
}
_MAPS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: clamp(x, 0),
    "tanh": tanh,
    "norm": lambda x: x / Repeat(FeatureSum(x * x), x.width),
}


@dataclass(frozen=True)
class Prices:
    roofs: Roofs
    seconds: dict[str, float]
    range: tuple[float, float]  # of a time over its prediction, for eight in ten of the samples
    noisy: bool


@dataclass(frozen=True)
class _Sample:
    kind: str
    rows: int
    width: int
    size: int = 1  # a product's depth, or a graph's degree
    heads: int = 1
    density: float = 1.0
    layers: int = 0  # of a stack, each of which is a product, a kernel of this kind and a ReLU


def _samples() -> Iterator[_Sample]:
    for rows, (depth, width) in itertools.product(
        (256, 16384), ((16, 64), (64, 8), (64, 64), (128, 32), (256, 128))
    ):
        yield _Sample("product", rows, width, depth)
    yield from (_Sample("product", 12288, width, 1024) for width in (16, 80))
    for rows, depth, density, width in (
        (3000, 1500, 0.01, 16),
        (3000, 1500, 0.01, 128),
        (16384, 512, 0.1, 32),
        (8192, 512, 0.1, 128),
        (8192, 1024, 0.04, 160),
        (4096, 4096, 0.005, 64),
        (256, 256, 0.05, 64),
    ):
        yield _Sample("product", rows, width, depth, density=density)
    for kind, (rows, width) in itertools.product(_MAPS, ((8, 8), (4096, 7), (2048, 64), (32768, 64))):
        yield _Sample(kind, rows, width)
    for (rows, degree), width in itertools.product(
        ((256, 8), (4096, 4), (16384, 8), (8192, 64), (49152, 8)), (4, 32, 64)
    ):
        yield _Sample("sum", rows, width, degree)
        yield _Sample("attention", rows, min(width, 16), degree, heads=max(width // 16, 1))
    for kind, degree in itertools.product(("max", "dot attention", "distance attention"), (4, 32)):
        yield _Sample(kind, 4096, 16, degree, heads=1 if kind == "max" else 4)
    for (rows, degree), width in itertools.product(((256, 8), (3072, 5), (16384, 6), (8192, 48)), (24, 96)):
        yield _Sample("sum", rows, width, degree, layers=3)
        yield _Sample("attention", rows, 12, degree, heads=width // 12, layers=3)


@functools.lru_cache(maxsize=1)
def _graph(nodes: int, degree: int) -> Topology:
    """Degrees have a heavy tail, at both ends."""
    random = np.random.default_rng(0)
    urn = np.repeat(np.arange(nodes), np.ceil(np.minimum(random.pareto(2.0, nodes), 30) * 4 + 1).astype(int))
    sources, targets = urn[random.integers(0, len(urn), (2, nodes * degree))]
    return Topology(sources, targets, nodes, nodes)


def _on_edges(build: FixedBuilder, sample: _Sample, x: View) -> View:
    scalars = build.constant(np.random.default_rng(0).random((sample.rows, sample.heads)), 0)
    operands = {"x": x, "own": x, "of source": scalars, "of target": scalars}
    graph = _graph(sample.rows, sample.size)
    return build.kernel(_PROGRAMS[sample.kind], graph, operands, sample.heads, sample.width)


def _run_of(sample: _Sample) -> FullRun:
    features = sample.size if sample.kind == "product" else sample.heads * sample.width
    build = FixedBuilder((sample.rows, features), sample.density)
    if sample.kind == "product":
        out = build.product(build.input, np.ones((features, sample.width), np.float32))
    elif sample.kind in _MAPS:
        out = build.map(_MAPS[sample.kind], build.input)
    elif sample.layers:
        out = build.input
        weight = np.random.default_rng(0).standard_normal((features, features), np.float32) / features**0.5
        for _ in range(sample.layers):
            out = build.map(_MAPS["relu"], _on_edges(build, sample, build.product(out, weight)))
        out = build.product(out, np.ones((features, 8), np.float32))
    else:  # as in a real plan, the other threads have just written the rows
        out = _on_edges(build, sample, build.map(_MAPS["relu"], build.input))
    return FullRun(Stages(build.graph([build.value(out)], [(sample.rows, out.columns.size)])))


def _case(bench: Bench, sample: _Sample, run: FullRun) -> Case:
    def prepare() -> list[Run]:
        x = bench.random(sample.rows, run.stages.graph.arguments[0].width).clone()  # aligned, as torch's are
        x *= x < sample.density
        return [repeated(functools.partial(run.run, x))]

    shape = " ".join(map(str, vars(sample).values()))
    return Case(bench.key("compute", _NAME, dtype="float32", shape=shape), "calls/ms", 1, prepare, _WARM_UPS)


def prices() -> Prices:
    """Takes some seconds on a machine that has no such figures yet."""
    bench = probe.bench_for(torch.device("cpu"))
    profile = probe.profile_with(bench.device, roofs.FAMILIES)
    stamp = (profile.path, *profile.measured.values())
    if stamp not in _known:
        runs = {sample: _run_of(sample) for sample in _samples()}
        limits = Roofs(profile)
        figures = probe.figures_for(
            profile,
            bench,
            *(_case(bench, *each) for each in runs.items()),
            seconds=_BUDGET_SECONDS,
            max_spread=NOISY,
        )
        times = np.array([figure.seconds for figure in figures if figure])
        matrix = np.array([_total_load(run, bench.threads, limits) for run in runs.values()]) / times[:, None]
        scale = np.maximum(matrix.max(0), 1e-30)
        found = scipy.optimize.nnls(matrix / scale, np.ones(len(times)))[0] / scale
        found *= np.mean(1 / (matrix @ found))  # least squares on ratios leans low
        low, high = np.quantile(1 / (matrix @ found), (0.1, 0.9)).tolist()
        _known.clear()
        _known[stamp] = Prices(
            limits,
            dict(zip(loads.UNITS, found.tolist(), strict=True)),
            (min(low, 1), max(high, 1)),
            bool(np.median([figure.spread for figure in figures if figure]) > NOISY),
        )
        _graph.cache_clear()
    return _known[stamp]


_known: dict[object, Prices] = {}


def _total_load(run: FullRun, offered: int, limits: Roofs) -> list[float]:
    """Of the first thread, whose share is as large as any."""
    threads = run.threads_of(offered)
    parts = [loads.of_call(run.stages, threads)]
    for group in (group for stage in run.stages.groups for group in stage.values()):
        rows = range(*run.bounds(group, threads)[:2])
        parts += [loads.of_step(run, group, step, rows, limits) for step in group.tiled + group.steps]
    return [sum(part.get(unit, 0) for part in parts) for unit in loads.UNITS]
