"""Gains on the whole run, and advice on loaders. The runs are made up, so that no figure depends on this machine."""

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

import edgefuse
from edgefuse.core import limits
from edgefuse.machine import probe
from edgefuse.machine.roofs import Roofs
from edgefuse.profiler import summary
from edgefuse.profiler.advice import loaders
from edgefuse.profiler.advice.evidence import Evidence
from edgefuse.profiler.advice.whole_run import Outcomes, Run, Saving, rounded_outwards
from edgefuse.profiler.phases import PHASES, Phase
from edgefuse.profiler.recording.scopes import Scope
from edgefuse.profiler.recording.steps import Site, Step, Totals
from edgefuse.profiler.recording.work import Work
from edgefuse.profiler.timeline.loaders import LoaderRecord

STEPS = 1000


@pytest.fixture
def evidence_of(machine, monkeypatch):
    monkeypatch.setattr(limits, "logical_cores", lambda: 4)

    def evidence_of(model, loader=None, calls=1, threads=1, **other_phases):
        """A run whose model takes so many seconds a step, in so many calls."""
        waited = (
            loader.first_batch_seconds + loader.later_batch_seconds + loader.starting_seconds if loader else 0
        )
        site = Site(Scope("Model"), "forward", "mm", "float32", "cpu", 0)
        step = Step({site: Totals(Work(), calls, model)}, model + waited / STEPS, threads=threads)
        step.add_loading("DataLoader", "loading", waited / STEPS)
        seconds = {"forward": model * STEPS, "loading": waited} | other_phases
        phases = tuple(Phase(name, seconds.get(name, 0), 0, {}) for name in PHASES)
        run = Run.of(phases, step, STEPS, (loader,) if loader else ())
        return Evidence(step, run, Roofs(machine), probe.bench_for(torch.device("cpu")), None)

    return evidence_of


def record(model, batch, cpu=0, workers=0, epochs=2, is_forked=True):
    """Of a loader whose batches take so many seconds, and so many of a CPU, before a model of one thread."""
    loader = LoaderRecord("DataLoader", workers, DataLoader(range(8), batch_size=8))
    loader.epochs = epochs
    loader.batches = STEPS
    loader.first_batch_seconds = epochs * batch
    loader.later_batch_seconds = (STEPS - epochs) * (max(batch / workers - model, 0) if workers else batch)
    loader.body_seconds = loader.body_cpu_seconds = loader.body_thread_seconds = STEPS * model
    loader.cpu_seconds = 0 if workers else STEPS * cpu
    if workers and is_forked:
        loader._by_worker[0] = (STEPS, STEPS * batch, STEPS * cpu)
    return loader


def gain(evidence, saved, once=0):
    return evidence.advice_for("patch", "", "", Outcomes(*[Saving(saved, once=once)] * 3))


def test_a_gain_is_diluted_by_all_that_the_change_leaves_alone(evidence_of):
    assert gain(evidence_of(0.1), 0.09)[0].speed_up == pytest.approx(10)
    assert gain(evidence_of(0.1, record(0.1, 0.1)), 0.09)[0].speed_up == pytest.approx(200 / 110)
    assert gain(evidence_of(0.1, unexplained=20, saving=20), 0.09)[0].speed_up == pytest.approx(140 / 50)
    (item,) = gain(evidence_of(0.1, **{"start-up": 20}), 0.09, once=-10)
    assert (item.speed_up, item.speed_up_range, item.long_run_range) == (pytest.approx(3), (3, 3), (10, 10))
    assert summary.gain(item) == "3x on this run, and 10x on a much longer one"


def test_a_step_that_was_recorded_at_a_slow_moment_promises_no_more(evidence_of):
    evidence = evidence_of(0.1)
    evidence.step.wall = 0.12
    phases = tuple(Phase(name, 100 if name == "forward" else 0, 0, {}) for name in PHASES)
    assert Run.of(phases, evidence.step, STEPS, ()).speed_up(Saving(0.108)) == pytest.approx(10)


@pytest.mark.parametrize("is_forked", [True, False])
def test_nothing_is_promised_while_workers_set_the_pace(is_forked, evidence_of):
    assert gain(evidence_of(0.1, record(0.1, 0.8, workers=2, is_forked=is_forked)), 0.09) == []


def test_workers_that_keep_up_today_limit_a_faster_model(evidence_of):
    assert gain(evidence_of(0.1, record(0.1, 0.1, workers=2)), 0.09)[0].speed_up == pytest.approx(2, rel=0.01)
    (unmeasured,) = gain(evidence_of(0.1, record(0.1, 0.1, workers=2, is_forked=False)), 0.09)
    assert unmeasured.speed_up_range == (2, 10)


@pytest.mark.parametrize(
    ("exact", "rounded"),
    [((1.04, 1.36), (1, 1.4)), ((2.94, 5.2), (2.9, 5.5)), ((8.7, 17.7), (8, 18)), ((47, 88), (45, 90))],
)
def test_a_range_is_rounded_outwards(exact, rounded):
    assert rounded_outwards(*exact) == rounded


def changes(evidence):
    return {item.kind: item for item in loaders.advise(evidence)}


def test_workers_are_advised_by_what_a_batch_waits_for(evidence_of):
    disk = changes(evidence_of(0.01, record(0.01, 0.08)))["workers"]
    assert disk.change == "Pass `num_workers=8, persistent_workers=True`"
    assert 6 < disk.speed_up < 9 and disk.speed_up_range[1] <= 9
    decoding = changes(evidence_of(0.01, record(0.01, 0.08, cpu=0.08)))["workers"]
    assert "num_workers=4" in decoding.change and decoding.speed_up < 4
    assert "num_workers=8" in changes(evidence_of(0.01, record(0.01, 0.08, workers=2)))["workers"].change


def test_workers_are_not_advised_where_they_cannot_help(evidence_of):
    assert not changes(evidence_of(0.1, record(0.1, 0.001)))
    on_all_cores = record(0.01, 0.02, cpu=0.08)
    on_all_cores.body_cpu_seconds *= 4
    assert not changes(evidence_of(0.01, on_all_cores))


def test_workers_that_cost_more_than_they_save_are_dropped_or_kept_between_epochs(evidence_of):
    trivial = record(0.002, 0.0001, workers=2)
    trivial.later_batch_seconds = 0.002 * STEPS
    assert "num_workers=0" in changes(evidence_of(0.002, trivial))["workers"].change
    restarted = record(0.02, 0.03, workers=2, epochs=100)
    restarted.starting_seconds = 20
    assert "persistent_workers=True" in changes(evidence_of(0.02, restarted))["workers"].change


def test_threads_make_room_for_busy_workers(evidence_of):
    crowded = record(0.1, 0.18, cpu=0.18, workers=2)
    crowded.body_thread_seconds *= 0.6
    crowded.body_cpu_seconds *= 1.6
    assert "set_num_threads(2)" in changes(evidence_of(0.1, crowded, threads=4))["threads"].change
    assert "threads" not in changes(evidence_of(0.1, crowded, threads=2))


def test_larger_batches_are_advised_for_a_step_of_many_small_ops(evidence_of):
    item = changes(evidence_of(0.001, record(0.001, 1e-5), calls=1000))["batch size"]
    assert "batch_size=32" in item.change and "changes the results" in item.change
    assert "batch size" not in changes(evidence_of(0.001, record(0.001, 1e-5), calls=1))


@pytest.mark.parametrize(("degree", "advised"), [(60, "num_neighbors=[10, 5]"), (3, None)])
def test_a_smaller_fan_out_is_advised_only_if_it_would_draw_less(degree, advised, machine):
    data = Data(x=torch.randn(4000, 512), edge_index=torch.randint(4000, (2, 4000 * degree)))
    model = torch.nn.Linear(512, 512)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with edgefuse.patch(), edgefuse.profile() as profile:
        for batch in NeighborLoader(data, [20, 5], torch.arange(256), batch_size=64):
            model(batch.x).sum().backward()
            optimiser.step()
    found = [item.change for item in profile.advice if item.kind == "fan-out"]
    assert [advised in change for change in found] == ([True] if advised else [])


def test_forked_workers_report_their_time(machine):
    with edgefuse.profile() as profile:
        assert len(list(DataLoader(range(6), num_workers=2, multiprocessing_context="fork"))) == 6
    (loader,) = profile._session.timeline.loaders.values()
    assert loader._by_worker[:2, 0].tolist() == [3, 3] and min(loader.worker_seconds()) > 0
