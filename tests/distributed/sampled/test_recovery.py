"""A sampled job resumes inside an epoch, and meets faults with the losses of a run that met none."""

import functools
import math
import time

import pytest
import torch

from edgefuse.distributed.health.monitor import _evened
from edgefuse.distributed.health.votes import Vote
from tests.distributed.sampled import problems
from tests.distributed.workers import on_one_worker, on_workers


def epochs(folder, stop_at=None):
    """The losses by step, the epochs that it entered, and the model's state."""
    torch.set_num_threads(1)
    problem = problems.nodes()
    scheduler = torch.optim.lr_scheduler.StepLR(problem.optimiser, 1, 0.5)
    losses, entered = {}, []
    with problem.start(checkpoints=folder, also=[scheduler]) as job:
        for epoch in job.epochs(3):
            entered.append(epoch)
            for step in job.steps():
                if step == stop_at:
                    raise KeyboardInterrupt
                losses[step] = job.step(problem.loss)
            if stop_at == "between epochs":
                raise KeyboardInterrupt
            scheduler.step()
    return losses, entered, problem.state()


@pytest.mark.parametrize(
    ("stop_at", "resumes_at", "workers"), [(4, 4, 2), (3, 3, 1), ("between epochs", 2, 1)]
)
def test_a_restart_goes_on_inside_the_epoch(stop_at, resumes_at, workers, tmp_path):
    losses, _, state = epochs(None)
    with pytest.raises(KeyboardInterrupt):
        epochs(tmp_path, stop_at)
    resumed = epochs(tmp_path) if workers == 1 else on_workers(workers, epochs, tmp_path)[1]
    rest = {step: losses[step] for step in range(resumes_at, 9)}
    assert resumed == (rest, list(range(resumes_at // 3, 3)), state)


@pytest.mark.parametrize(
    ("of_loader", "of_job", "difference"),
    [
        ({"batch_size": 128}, {}, "batch_size was 64, and is now 128"),
        ({"fan_outs": (4, 4)}, {}, r"num_neighbors was '\[4, 3\]'"),
        ({"shuffle": False}, {}, "sampler was 'RandomSampler'"),
        ({"input_nodes": torch.arange(150)}, {}, r"loader\.seeds differs"),
        ({}, {"parts": 2}, "parts was 4, and is now 2"),
    ],
)
def test_a_checkpoint_of_other_batches_is_refused(of_loader, of_job, difference, tmp_path):
    problems.nodes().run(1, checkpoints=tmp_path)
    with pytest.raises(ValueError, match=difference):
        problems.nodes(**of_loader).start(checkpoints=tmp_path, **of_job)


def test_a_checkpoint_of_another_split_of_a_dataset_is_refused(tmp_path):
    dataset = problems.molecules()
    problems.graphs(dataset[:100]).run(1, checkpoints=tmp_path)
    with pytest.raises(ValueError, match=r"loader\.dataset differs"):
        problems.graphs(dataset[50:]).start(checkpoints=tmp_path)


def train(steps, options, until=None):
    """With `until`, it takes its time while no event has that verdict."""
    torch.set_num_threads(1)
    problem = problems.nodes()
    events, results = [], []
    with problem.start(on_event=events.append, **options) as job:
        for _ in job.steps(steps):
            results.append(job.step(problem.loss))
            results.append(job.keep_best(results[-1], "min"))
            time.sleep(0.4 if until and not any(each.get("verdict") == until for each in events) else 0)
        job.load_best()
    faults = [(e["fault"], e["ranks"], e["verdict"], e["action"]) for e in events if e["kind"] == "fault"]
    return (results, problem.state()), [each for each in faults if each[3] != "none"]


@functools.cache
def fault_free(steps):
    return on_one_worker(train, steps, {})[0]


@pytest.mark.slow
def test_one_fault_after_another():
    drills = [
        "flip worker=1 step=1 times=1 seed=1",
        "corrupt link=2-1 step=4 times=1",
        "weights worker=0 step=7",
    ]
    drills += ["nan worker=2 step=9 times=1", "kill worker=0 step=13"]
    _, one, other = on_workers(3, train, 17, {"drills": drills, "timeout": 20}, lost=[0])
    assert one[0] == other[0] == fault_free(17)
    assert one[1] == other[1] == [
        ("wrong results", [1], "transient", "retried"),
        ("corrupt link", [1, 2], "transient", "retried"),
        ("wrong weights", [0], "transient", "retried"),
        ("wrong results", [2], "transient", "retried"),
        ("dead worker", [0], "permanent", "quarantined"),
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flip", "nan"])
def test_a_worker_that_computes_wrongly_is_quarantined_and_comes_back(kind, tmp_path):
    """It replays the calls that it missed, those for checkpoints by time and for the best model among them."""
    options = {"drills": [f"{kind} worker=1 step=3 seconds=1.5"], "timeout": 1.5}
    options |= {"checkpoints": tmp_path, "checkpoint_seconds": 1}
    found = on_workers(3, train, 40, options, "recovered")
    assert [each[0] for each in found] == [fault_free(40)] * 3
    assert ("wrong results", [1], "permanent", "quarantined") in found[0][1]
    assert found[0][1][-1] == ("wrong results", [1], "recovered", "readmitted")


def test_a_loss_that_leaps_or_is_nan_by_itself_blames_no_worker():
    problem = problems.nodes()
    events = []
    noise = torch.Generator().manual_seed(0)  # which a repeated part does not rewind
    with problem.start(on_event=events.append) as job:
        for factor in (1, 1, 1e6, math.nan):
            job.step(
                lambda batch, factor=factor: problem.loss(batch) * (factor + torch.rand((), generator=noise))
            )
    assert [(each["fault"], each["verdict"]) for each in events if "fault" in each] == [("NaN", "model")]


def test_more_parts_or_none_make_no_worker_look_slow():
    votes = [Vote(compute_seconds=seconds) for seconds in (0.2, 0.001, 0.1, 0.4)]
    assert [each.compute_seconds for each in _evened(votes, [2, 0, 1, 1])] == [0.1, 0.1, 0.1, 0.4]


@pytest.mark.long
@pytest.mark.parametrize(
    ("drill", "fault"),
    [
        ("stop worker=1 seconds=4", ("unresponsive worker", [1], "permanent", "quarantined")),
        ("cut link=0-2", ("cut link", [0, 2], "permanent", "relayed")),
        ("slow worker=1", ("slow worker", [1], "permanent", "rows moved")),
    ],
)
def test_silent_and_slow_workers(drill, fault):
    steps = 45 if "slow" in drill else 12
    results, faults = on_workers(3, train, steps, {"drills": [drill], "timeout": 2}, lost=[1])[0]
    assert results == fault_free(steps) and fault in faults
