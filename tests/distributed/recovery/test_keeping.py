"""Which checkpoints a job writes and keeps, and its best model."""

import math
import os
import types

import pytest

from edgefuse.distributed import shard
from edgefuse.distributed.recovery import schedule
from tests.distributed.scripts import Script, names_in, uninterrupted
from tests.distributed.workers import on_workers


def steps_in(folder):
    return [int(name.removeprefix("step-")) for name in names_in(folder) if name != "best"]


@pytest.mark.parametrize(("keep", "expected"), [(1, [6]), (4, [3, 4, 5, 6]), (None, [1, 2, 3, 4, 5, 6])])
def test_how_many_are_kept(keep, expected, tmp_path):
    Script(tmp_path, checkpoint_every=1, keep_checkpoints=keep).run(6)
    assert steps_in(tmp_path) == expected


def by_time(folder, every):
    """A step takes a minute on the first worker's clock, and seven on the other's."""
    minutes = [0]
    rate = 1 + 6 * int(os.environ.get("RANK", 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "time", types.SimpleNamespace(monotonic=lambda: sum(minutes) * 60 * rate))
        script = Script(folder, checkpoint_every=every, checkpoint_seconds=400, keep_checkpoints=None)
        script.run(23, lambda place, step: minutes.append(place == "end"))


@pytest.mark.parametrize(
    ("workers", "every", "expected"), [(2, None, [7, 14, 21, 23]), (1, 10, [7, 10, 17, 20, 23])]
)
def test_checkpoints_by_time(workers, every, expected, tmp_path):
    on_workers(workers, by_time, tmp_path, every)
    assert steps_in(tmp_path) == expected


@pytest.mark.parametrize(
    "option", [{"keep_checkpoints": 0}, {"checkpoint_seconds": 0}, {"checkpoint_every": "1"}]
)
def test_bad_settings(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Script(tmp_path, **option).start()


SCORES = [0.2, math.nan, 0.7, 0.7, 0.5, 0.6]


def with_scores(folder, steps, mode="max"):
    """Whether each step was the best, the step of the best, and its weights."""
    script = Script(folder, checkpoint_every=1, keep_checkpoints=1)
    kept = []
    with script.start() as job:
        for step in job.steps(steps):
            job.step(script.loss)
            script.also[0].step()
            kept.append(job.keep_best(SCORES[step] + step * int(os.environ.get("RANK", 0)), mode))
        job.load_best()
        return kept, job.best.step, script.weights()


def test_the_best_model_outlasts_eviction_and_a_restart(tmp_path):
    best = uninterrupted(3)
    assert with_scores(tmp_path, 4) == ([True, False, True, False], 3, best)
    assert with_scores(tmp_path, 6) == ([False, False], 3, best)
    assert names_in(tmp_path) == ["best", "step-00000006"]
    later = Script(tmp_path)
    later.run(8)
    assert later.weights() == uninterrupted(8)  # so `load_best` did not reach a checkpoint
    served = Script(None)
    with shard(served.data, served.model, checkpoints=tmp_path) as job:
        job.load_best()
    started = Script(None, warm_start=tmp_path / "best.safetensors")
    started.run(0)
    assert served.weights() == started.weights() == best


def test_the_lowest_score_with_no_folder():
    assert with_scores(None, 4, "min") == ([True, False, False, False], 1, uninterrupted(1))


def test_the_first_workers_score_counts(tmp_path):
    one, other = on_workers(2, with_scores, tmp_path, 6)
    assert one == other and one[1] == 3


def test_a_best_model_is_not_taken_for_another_jobs(tmp_path):
    with_scores(tmp_path, 3)
    with pytest.raises(ValueError, match="was chosen by 'max'"):
        with_scores(tmp_path, 4, "min")
    for path in tmp_path.glob("step-*"):
        path.unlink()
    with pytest.raises(ValueError, match=r"best model of another job: lr was 0\.05"):
        Script(tmp_path, lr=0.1).start()
    assert with_scores(tmp_path, 4)[0] == [False, False, True, False]  # the same job passes its best again


def test_a_damaged_best_model_is_refused(tmp_path):
    with_scores(tmp_path, 3)
    path = tmp_path / "best.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(RuntimeWarning, match="refusing the best model"), Script(tmp_path).start() as job:
        assert job.best is None
        with pytest.raises(RuntimeError, match="no best model"):
            job.load_best()
