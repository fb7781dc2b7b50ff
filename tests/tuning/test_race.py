"""The race runs on a made-up clock here, so no test depends on real time."""

import dataclasses
import json
import os
import shutil
import types
from pathlib import Path

import pytest
import torch
from torch_geometric.nn import SAGEConv

import edgefuse
from edgefuse import Graph, configure, spmm
from edgefuse.backends.cpu.runner import Runner
from edgefuse.backends.cpu.schedule import Schedule
from edgefuse.graph import row_order
from edgefuse.graph.graph import topology_of
from edgefuse.tuning import space, store
from tests.support import only_entry, random_edges

NODES = 3000


@pytest.fixture
def ran(monkeypatch):
    """The schedules that have run. Tiles of 256 halve the time, and no prefetch saves a fifth."""
    schedules, clock, run = [], [0.0], Runner.run

    def timed(self, *arguments):
        schedules.append(self.schedule)
        clock[0] += (0.5 if self.schedule.tile == 256 else 1) * (1 if self.schedule.prefetch else 0.8)
        return run(self, *arguments)

    monkeypatch.setattr(Runner, "run", timed)
    monkeypatch.setattr(space, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    return schedules


def graph(seed=0, edges=200_000):
    return Graph(random_edges(NODES, NODES, edges, seed), NODES)


def call(on, times=1, width=32):
    """What the report says after that many calls."""
    edgefuse.report(reset=True)
    x = torch.randn(NODES, width)
    outs = [spmm(on, x) for _ in range(times)]
    assert all(torch.equal(out, outs[0]) for out in outs)
    return only_entry().kernels[0]


def test_the_fastest_wins_with_one_run_a_call(ran):
    kernel = call(graph(), 70)
    assert kernel.origin == "tuned"
    assert "tile=256" in kernel.schedule
    assert "prefetch=0" in kernel.schedule
    assert kernel.beat[str(ran[0])] == pytest.approx(2.5 if ran[0].prefetch else 2)
    assert len(ran) == 70
    assert set(map(str, ran[-10:])) == {kernel.schedule}


@pytest.fixture
def priced(monkeypatch):
    """Sets the made-up seconds that a schedule takes to run and to build. Returns the schedules that have run."""

    def install(run_seconds, build_seconds=0):
        schedules, clock, run, build = [], [0.0], Runner.run, Runner.__init__

        def timed_run(self, *arguments):
            schedules.append(self.schedule)
            clock[0] += run_seconds(self.schedule)
            return run(self, *arguments)

        def timed_build(self, *arguments):
            clock[0] += build_seconds
            build(self, *arguments)

        monkeypatch.setattr(Runner, "run", timed_run)
        monkeypatch.setattr(Runner, "__init__", timed_build)
        monkeypatch.setattr(space, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
        return schedules

    return install


def test_a_race_of_close_heats_settles_by_the_30th_call_and_goes_on_in_the_next_run(priced):
    seconds = {}
    ran = priced(lambda schedule: seconds.setdefault(schedule, 0.97 if seconds else 1))
    shared = graph()
    first = call(shared, 30, width=128)
    assert first.origin == "tuned"
    call(shared, 10, width=128)
    assert set(map(str, ran[30:])) == {first.schedule}
    assert set(call(graph(), 30, width=128).beat) > set(first.beat)


def test_costly_challengers_end_a_race_early(priced):
    ran = priced(lambda _: 1, build_seconds=10)
    kernel = call(graph(), 20, width=48)
    assert kernel.origin == "tuned"
    assert len({schedule for schedule in ran if not schedule.order}) == 1 + 2


def kernels_after_steps(widths):
    """Of a program whose every step makes a product at each width, on one graph."""
    shared = graph()
    for _ in range(30):
        for width in widths:
            spmm(shared, torch.ones(NODES, width))
    return only_entry().kernels


@pytest.mark.parametrize(("widths", "challengers"), [([48], 4), ([48, 64], 2), ([48, 64, 80, 96], 1)])
def test_the_races_of_one_step_share_the_least_budget(widths, challengers, priced):
    priced(lambda _: 1e-5, build_seconds=0.03)
    within_budget = [sum("order=0" in each for each in kernel.beat) for kernel in kernels_after_steps(widths)]
    assert within_budget == [challengers] * len(widths)  # the first ordered schedule is outside it


def test_a_hopeless_challenger_runs_once(priced):
    ran = priced(lambda schedule: 3 if schedule.tile else 1)
    call(graph(), 30)
    tiled = [schedule for schedule in ran if schedule.tile]
    assert len(tiled) == len(set(tiled)) > 0


@pytest.mark.parametrize(("edges", "rows"), [(70_000, 2), (200_000, 4)])
def test_long_narrow_rows_are_first_tried_side_by_side(edges, rows, priced):
    ran = priced(lambda _: 1e-5, build_seconds=1)  # which leaves a budget for one challenger
    call(graph(edges=edges), 30, width=2)
    assert set(ran) == {ran[0], Schedule(panel=2, tile=0, pack=1, prefetch=0, order=1, rows=rows)}


def test_a_brief_challenger_is_not_judged_by_its_first_run(priced):
    seen = set()

    def seconds(schedule):
        is_first = schedule not in seen
        seen.add(schedule)
        return 1e-3 if is_first else 1e-4 if schedule.tile == 2048 else 2e-4

    priced(seconds)
    assert "tile=2048" in call(graph(), 30, width=48).schedule


def test_short_rows_are_not_packed_tiled_or_cut_into_more_passes(ran):
    assert call(graph(edges=9000), 30, width=64).beat
    assert {(schedule.pack, schedule.tile, schedule.panel) for schedule in ran} == {(0, 0, 64)}


def test_communities_are_found_in_a_step_at_each_call(priced, monkeypatch):
    priced(lambda schedule: 0.5 if schedule.order else 1)
    steps, step = [], row_order.Communities.step
    monkeypatch.setattr(row_order.Communities, "step", lambda self: steps.append(calls) or step(self))
    x = torch.ones(20_000, 32)
    for origin in ("tuned", "stored"):
        shared = Graph(random_edges(20_000, 20_000, 100_000), 20_000)
        edgefuse.report(reset=True)
        steps.clear()
        for calls in range(30):  # noqa: B007
            spmm(shared, x)
        (kernel,) = only_entry().kernels
        assert (kernel.origin, "order=1" in kernel.schedule) == (origin, True)
        assert steps == list(range(2, 15))


def test_a_graph_seen_once_is_not_raced_however_deep_the_model(ran):
    layers, x, edge_index = [SAGEConv(32, 32) for _ in range(8)], torch.randn(NODES, 32), graph().edge_index
    with edgefuse.patch():
        for layer in layers:
            x = layer(x, edge_index)
        x.sum().backward()
    assert len(set(ran)) == 1
    assert not store.folder().exists()


def test_all_races_on_a_graph_hold_one_trial_layout(ran):
    shared, trials = graph(), []
    for _ in range(30):
        edgefuse.report(reset=True)
        for width in (16, 32):
            spmm(shared, torch.ones(NODES, width, requires_grad=True)).sum().backward()
            races = topology_of(shared).memo.once("races", set)
            winners = {
                (r._space.task.program.domain.value == "source", r._best.schedule.tile, False) for r in races
            }
            trials.append(len(set(topology_of(shared)._derived) - winners))
    assert (max(trials), trials[-1]) == (1, 0)
    assert [kernel.origin for kernel in only_entry().kernels] == ["tuned"] * 4


def test_races_get_the_trial_layout_in_turn(priced):
    ran = priced(lambda _: 1)
    shared, x = graph(), torch.ones(NODES, 48, requires_grad=True)
    while not any(schedule.tile for schedule in ran):
        spmm(shared, x).sum().backward()
    for _ in range(10):  # forward's heat ends, while backward still waits
        spmm(shared, x)
    assert len({schedule.tile for schedule in ran if schedule.tile}) == 1
    for _ in range(20):
        spmm(shared, x).sum().backward()
    assert len({schedule.tile for schedule in ran if schedule.tile}) > 1


def test_a_race_that_stops_halfway_does_not_block_the_others(ran):
    shared = graph()
    while not topology_of(shared)._derived:
        call(shared, width=16)
    x = torch.ones(NODES, 32, requires_grad=True)
    for _ in range(30):
        spmm(shared, x).sum().backward()
    assert [kernel.origin for kernel in only_entry().kernels if kernel.width == 32] == ["tuned"] * 2


def test_the_choice_serves_similar_graphs_only(ran):
    tuned = call(graph(), 70)
    similar = call(graph(1, 210_000), 10)
    assert (similar.schedule, similar.origin) == (tuned.schedule, "stored")
    assert similar.beat == pytest.approx(tuned.beat, rel=1e-2)
    assert len(set(ran[70:])) == 1
    assert call(graph(edges=20_000)).origin == "rule"
    assert call(graph(), width=16).origin == "rule"
    torch.set_num_threads(torch.get_num_threads() + 1)
    assert call(graph()).origin == "rule"


def test_another_cpu_does_not_use_the_choice(ran, monkeypatch):
    call(graph(), 70)
    other = dataclasses.replace(space.host(), cpu="other")
    monkeypatch.setattr(space, "host", lambda: other)
    assert call(graph()).origin == "rule"


def test_short_programs_finish_the_race_between_them(ran):
    origins = [call(graph(), 12).origin for _ in range(12)]
    assert (origins[0], origins[-1]) == ("racing", "stored")
    assert "tile=256" in call(graph()).schedule


def test_pinning_and_switching_off(ran, monkeypatch):
    shared = graph()
    with configure(schedule="panel=16 tile=1024"):
        pinned = call(shared, 10)
    assert pinned.origin == "pinned"
    assert pinned.schedule.startswith("panel=16 tile=1024")
    with configure(tune=False):
        assert call(shared, 10).origin == "rule"
    monkeypatch.setenv("EDGEFUSE_TUNE", "0")
    assert call(shared, 10).origin == "rule"
    monkeypatch.setenv("EDGEFUSE_SCHEDULE", pinned.schedule)
    assert call(shared).schedule == pinned.schedule
    assert len(set(ran)) == 2
    assert not store.folder().exists()
    with configure(schedule="auto", tune=True):
        assert call(shared, 10).origin == "racing"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "pannel=32"}, "has 'pannel=32'"),
        ({"schedule": "tile=70000"}, "from 0 to 65536"),
        ({"schedule": "prefetch=-1"}, "from 0 to 64"),
        ({"schedule": ""}, "empty"),
        ({"schedule": 32}, "must be text"),
        ({"tune": "no"}, "True or False"),
        ({"cache_bytes": -1}, "0 or more"),
    ],
)
def test_bad_settings_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        configure(**options)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", "gpu")
    with pytest.raises(ValueError, match="EDGEFUSE_BACKEND is 'gpu'"):
        call(graph())


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[: len(text) // 2].encode(),
    "binary": lambda text: bytes(range(256)),
    "deep": lambda text: b"[" * 100_000,
    "a list": lambda text: b"[]",
    **{
        str(change): lambda text, change=change: json.dumps(json.loads(text) | change).encode()
        for change in (
            {"version": 99},
            {"key": {}},
            {"schedule": "panel=32 tile=0 pack=0 prefetch=100000"},
            {"schedule": "panel=32"},
            {"schedule": None},
            {"beat": [1]},
            {"skipped": 1},
            {"earlier_losers": "some"},
            {"beat": {"panel=1 tile=0 pack=0 prefetch=0": "NaN"}},
        )
    },
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_choice_is_a_miss_and_is_replaced(ran, damage):
    call(graph(), 10)
    (path,) = store.folder().iterdir()
    path.write_bytes(damage(path.read_text()))
    assert call(graph()).origin == "rule"
    call(graph(), 10)
    assert call(graph()).origin == "stored"


def test_a_cache_that_cannot_be_written_does_no_harm(ran, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(tmp_path / "file"))
    assert call(graph(), 70).origin == "tuned"
    assert (tmp_path / "file").read_text() == "kept"
    assert store.state()["writable"] is False


def test_a_failed_write_leaves_no_draft(ran, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "replace", refuse)
    assert call(graph(), 10).origin == "racing"
    assert list(store.folder().iterdir()) == []


def test_a_version_1_choice_opens(ran, monkeypatch):
    """Every later release must find and use this file as it is."""
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(Path(__file__).parent / "version_1"))
    zen4 = dataclasses.replace(space.host(), cpu="znver4")
    vars(zen4)["vector_name"] = "AVX-512"
    monkeypatch.setattr(space, "host", lambda: zen4)
    torch.set_num_threads(2)
    kernel = call(graph())
    assert (kernel.origin, ran) == ("stored", [Schedule(panel=32, tile=256, pack=1, prefetch=0)])
    assert kernel.beat[str(Schedule(panel=32, tile=0, pack=0, prefetch=16))] == 2.5


def test_a_stored_visiting_order_waits_until_the_graph_recurs(ran):
    call(first := graph())
    (race,) = topology_of(first).memo.once("races", set)
    best = Schedule(32, 0, 0, 0, order=1)
    losers = dict.fromkeys([race._space.rule(), *race._space.challengers(best)], 2.0)
    store.save(race._key, race._space, store.RaceState(best, losers, True))
    ran.clear()
    assert call(graph(1), 4).origin == "stored"
    assert [schedule.order for schedule in ran] == [0, 0, 1, 1]


def without_tiles(patch):
    """The search space of a release that had no tiles."""
    offered = space.Space.challengers
    patch.setattr(space.Space, "challengers", lambda *given: [s for s in offered(*given) if not s.tile])


@pytest.mark.parametrize("limit", [12, 3])  # 3 ends the first race before it has met every challenger
@pytest.mark.parametrize("calls_a_run", [70, 9])
def test_a_finished_race_reopens_for_new_challengers(limit, calls_a_run, ran, monkeypatch):
    monkeypatch.setattr(space.Space, "max_challengers", limit)
    with monkeypatch.context() as patch:
        without_tiles(patch)
        before = call(graph(), 70)
    assert (before.origin, "tile=0" in before.schedule) == ("tuned", True)
    losers = set(before.beat)
    ran.clear()
    for _ in range(120 // calls_a_run):
        after = call(graph(), calls_a_run)
    assert str(ran[0]) == before.schedule
    assert "tile=256" in after.schedule
    assert not losers & set(map(str, ran))
    ran.clear()
    assert call(graph(), 10).origin == "stored"
    assert set(map(str, ran)) == {after.schedule}


def test_a_race_that_met_its_limit_stays_closed(ran, monkeypatch):
    monkeypatch.setattr(space.Space, "max_challengers", 2)
    tuned = call(graph(), 30)
    assert (tuned.origin, len(tuned.beat)) == ("tuned", 2)
    ran.clear()
    assert call(graph(), 30).origin == "stored"
    assert set(map(str, ran)) == {tuned.schedule}


@pytest.mark.parametrize("rule", ["revision", "max_challengers"])
def test_under_new_rules_the_winner_meets_everyone_again(rule, ran, monkeypatch):
    tuned = call(graph(), 70)
    monkeypatch.setattr(space.Space, rule, getattr(space.Space, rule) + 1)
    first = call(graph())
    assert (first.schedule, first.beat) == (tuned.schedule, {})
    again = call(graph(), 70)
    assert (again.origin, again.schedule) == ("tuned", tuned.schedule)
    assert call(graph(), 10).origin == "stored"


def test_a_finished_race_of_version_1_keeps_its_verdicts_and_reopens(ran, tmp_path, monkeypatch):
    """The first release wrote this file, while `without_tiles` narrowed its search space."""
    shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "old")
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(tmp_path / "old"))
    skylake = dataclasses.replace(space.host(), cpu="skylake-avx512")
    vars(skylake)["vector_name"] = "AVX-512"
    monkeypatch.setattr(space, "host", lambda: skylake)
    torch.set_num_threads(2)
    before = call(graph())
    assert (before.origin, "tile=0" in before.schedule, len(before.beat) > 2) == ("stored", True, True)
    after = call(graph(), 70)
    assert (after.origin, "tile=256" in after.schedule) == ("tuned", True)
    assert not set(before.beat) & set(map(str, ran))
