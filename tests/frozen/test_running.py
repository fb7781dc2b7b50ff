import hashlib
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch_geometric import nn as geometric
from torch_geometric.nn import GCN
from torch_geometric.utils import k_hop_subgraph

import edgefuse
from edgefuse.core.trees import tensors_in
from edgefuse.frozen import calibration, calls, driver, kernels, loads, stages
from edgefuse.frozen.runner import Runner
from edgefuse.jit import launch
from edgefuse.jit.compiler import assembly
from edgefuse.jit.target import Target
from edgefuse.machine import probe
from edgefuse.machine.figures import Case, Figure
from edgefuse.machine.roofs import Roofs
from tests import machines
from tests.frozen.models import WIDTH, mixed, ready
from tests.support import python, random_edges

NODES = 1500
EDGES = random_edges(NODES, NODES, 4000)


@pytest.fixture(scope="module")
def frozen():
    torch.manual_seed(0)
    x = torch.randn(NODES, WIDTH)
    plan = edgefuse.freeze(ready(mixed()), x, EDGES)
    return plan, x, plan(x)


@pytest.mark.slow
def test_1000_runs_over_threads_and_processes_give_one_digest(frozen, tmp_path):
    plan, x, out = frozen
    plan.save(tmp_path / "plan")
    np.save(tmp_path / "x.npy", x)
    script = (
        "import edgefuse, hashlib, numpy, sys, torch\n"
        "plan, x = edgefuse.load_plan('plan'), torch.from_numpy(numpy.load('x.npy'))\n"
        "for threads in (1, 2, 4):\n"
        "    torch.set_num_threads(threads)\n"
        "    print(*(hashlib.sha256(plan(x).numpy()).hexdigest() for _ in range(112)))\n"
        "assert 'torch_geometric' not in sys.modules\n"
    )
    runs = [python("-c", script, cwd=tmp_path) for _ in range(2)]
    assert [run.returncode for run in runs] == [0, 0], runs[0].stderr
    digests = " ".join(run.stdout for run in runs).split()
    for threads in (1, 2, 4):
        torch.set_num_threads(threads)
        digests += [hashlib.sha256(plan(x).numpy()).hexdigest() for _ in range(112)]
        assert f"on {threads} thread" in str(plan)
    assert len(digests) > 1000 and set(digests) == {hashlib.sha256(out.numpy()).hexdigest()}


def test_calls_from_several_threads_are_safe(frozen):
    plan, x, _ = frozen
    inputs = [x * scale for scale in range(1, 5)]
    expected = [plan(each) for each in inputs]

    def agrees(at):
        whole, some = plan(inputs[at % 4]), plan(inputs[at % 4], nodes=[at])
        return torch.equal(whole, expected[at % 4]) and torch.equal(some[0], whole[at])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(100)))


def test_a_run_is_one_launch_that_finishes_on_fewer_threads_than_planned(frozen, monkeypatch):
    plan, x, out = frozen
    torch.set_num_threads(3)
    plan(x), plan(x, nodes=range(900))
    launches, stock = [], launch.Kernel.launch
    monkeypatch.setattr(
        launch.Kernel, "launch", lambda k, threads, given: launches.append(threads) or stock(k, 1, given)
    )
    with torch.profiler.profile(profile_memory=True) as seen:
        tracemalloc.start()
        again = plan(x)
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (
        torch.equal(again, out) and torch.equal(plan(x, nodes=range(900)), out[:900]) and launches == [3, 3]
    )
    assert [event.cpu_memory_usage for event in seen.events()] == [out.nbytes] and in_python < 4000


def test_flushing_subnormals_changes_no_bit():
    x = torch.full((4, 4), 1e-30)
    plan = edgefuse.freeze(lambda x: x * 1e-10, x)
    expected = x * 1e-10
    try:
        torch.set_flush_denormal(True)
        out, stock = plan(x), x * 1e-10
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(out, expected) and not stock.any()


def test_some_nodes_read_only_what_they_depend_on(frozen):
    plan, x, out = frozen
    nodes = torch.tensor([900, 1200])
    near = k_hop_subgraph(nodes, 2, EDGES, num_nodes=NODES)[0]
    torch.set_num_threads(1)
    arena = plan._subsets.runner(1, 1)._idle[-1][2].fill_(255)
    assert torch.equal(
        plan(torch.full_like(x, torch.nan).index_copy(0, near, x[near]), nodes=nodes), out[nodes]
    )
    assert 0 < (arena != 255).float().mean() < 2 * len(near) / NODES < 0.1


@pytest.mark.parametrize(
    "nodes", [[], 7, torch.eye(2).long(), np.arange(3000) % 50, torch.arange(NODES) % 3 == 0]
)
def test_nodes_index_as_a_tensor_does(frozen, nodes):
    plan, x, out = frozen
    assert torch.equal(plan(x, nodes=nodes), out[nodes])


def test_bad_calls_name_the_cause_and_any_strides_work(frozen):
    plan, x, out = frozen
    for arguments, message in (
        ((x[1:],), r"shape \[1500, 12\], but x has \[1499, 12\]"),
        ((x.double(),), "float32 on the CPU, but x is torch.float64"),
        ((x.to("meta"),), "on meta"),
        ((x.to_sparse(),), "dense tensor"),
        ((x.numpy(),), "ndarray"),
        ((x, [NODES]), "nodes holds 1500"),
        ((x, [-1]), "nodes holds -1"),
        ((x, [0.5]), "must hold integers"),
        ((x, [True]), "mask of nodes must have shape"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            plan(arguments[0], nodes=(*arguments, None)[1])
    assert torch.equal(plan(x.t().contiguous().t()), out) and torch.equal(plan(torch.nn.Parameter(x)), out)


def test_tiles_change_no_bit(monkeypatch):
    monkeypatch.setattr(calls, "_MIN_ROW_EDGES_A_TILE", 1)  # so that they are used at any vector width
    edges, x = torch.randint(5000, (2, 400_000)), torch.randn(5000, 70)
    weight, model = torch.rand(400_000), ready(GCN(70, 70, 2))
    plan = edgefuse.freeze(model, x, edges, weight)
    assert any(group.tiled for stage in plan._full_run.stages.groups for group in stage.values())
    assert torch.equal(plan(x), plan(x, nodes=torch.arange(5000)))


@given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, most) for most in (999, 5, 3)]), min_size=1)
)
def test_buffers_that_live_together_never_overlap(drawn):
    placed, total = stages.lay_out(
        {at: (size + 1, first, first + more) for at, (size, first, more) in enumerate(drawn)}
    )
    for stage in range(9):
        alive = sorted((b.offset, b.offset + b.nbytes) for b in placed.values() if b.first <= stage <= b.last)
        ends = [0, *(end for pair in alive for end in pair), total]
        assert ends == sorted(ends)


def test_the_driver_and_the_lists_compile_for_arm():
    arm = Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}))
    assert "FPCR" in assembly(arm, driver.drive).upper()
    assert "ret" in assembly(arm, kernels.extend, "int32", True, True)


def test_the_estimate_follows_the_profile_and_never_runs_the_plan(frozen, monkeypatch, tmp_path):
    plan, roofs = frozen[0], Roofs(machines.install())
    samples = [sample for sample in calibration._samples() if sample.rows <= 4096]
    monkeypatch.setattr(calibration, "_samples", lambda: samples)
    monkeypatch.setattr(Runner, "run", lambda *_: pytest.fail("it ran"))

    def estimate_where_a_unit_takes(seconds, swings=(1,)):
        times = [
            seconds * sum(calibration._total_load(calibration._run_of(each), threads, roofs))
            for each in samples
        ]
        figures = [Figure.of(None, "calls/ms", 1, [time * swing for swing in swings]) for time in times]
        monkeypatch.setattr(probe, "figures_for", lambda *_, **__: figures)
        calibration._known.clear()
        return plan.estimate()

    torch.set_num_threads(threads := roofs.profile.identity["cores"])
    fast, slow = map(estimate_where_a_unit_takes, (1e-9, 3e-9))
    assert fast.seconds == pytest.approx(
        1e-9 * sum(calibration._total_load(plan._full_run, threads, roofs)), rel=0.1
    )
    assert slow.seconds == pytest.approx(3 * fast.seconds, rel=0.01) and fast.low <= fast.seconds <= fast.high
    assert fast.seconds == pytest.approx(fast.call_seconds + sum(step.seconds for step in fast.steps))
    assert len(fast.steps) == len(plan._graph.steps) and "Composed.gat: attention" in str(fast)
    assert set(calibration.prices().seconds) == set(loads.UNITS)
    rough = estimate_where_a_unit_takes(1e-9, swings=(1, 2, 3))
    assert rough.noisy and "edgefuse probe" in str(rough) and not fast.noisy and "probe" not in str(fast)
    plan.timeline(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
    calibration._known.clear()


@pytest.mark.parametrize("taken_by_others", [0.0, 0.5])
def test_steady_times_from_a_busy_machine_are_noisy_and_not_stored(taken_by_others, monkeypatch):
    profile = machines.install()
    bench = probe.bench_for(torch.device("cpu"))
    case = Case(bench.key("compute", "a plan's step"), "calls/ms", 1, list)
    stored = []
    monkeypatch.setattr(probe, "_run_cases", lambda *_: [Figure.of(case.key, "calls/ms", 1, [1e-3] * 3)])
    monkeypatch.setattr(probe.Contention, "share", lambda _: taken_by_others)
    monkeypatch.setattr(probe, "store", stored.append)
    (figure,) = probe.figures_for(profile, bench, case, max_spread=0.15)
    assert figure.spread == taken_by_others and bool(stored) == (case.key in profile.figures) == (
        not taken_by_others
    )


def test_several_results_in_their_containers_and_some_of_their_rows():
    conv = ready(geometric.SAGEConv(6, 5))

    def model(x):
        h = conv(x, EDGES)
        return h.softmax(1), {"embedding": h, "again": [h, None], ("a", "b"): h.sum(1)}

    x = torch.randn(NODES, 6)
    plan = pickle.loads(pickle.dumps(edgefuse.freeze(model, x)))
    out = plan(x)
    torch.testing.assert_close(out, model(x))
    assert all(
        map(torch.equal, tensors_in(plan(x, nodes=[7, 2])), (each[[7, 2]] for each in tensors_in(out)))
    )


def test_the_benchmark_drops_no_outlier(frozen, monkeypatch):
    from edgefuse.frozen import latency

    ticks = iter(np.cumsum([[0, 500 if at == 7 else 50 if at < 3 else 1] for at in range(200)]))
    monkeypatch.setattr(latency.time, "perf_counter", lambda: float(next(ticks)))
    found = frozen[0].benchmark(runs=200, nodes=[1])
    assert (found.p50, found.p99, found.max, found.runs) == (1, 50, 500, 200)
