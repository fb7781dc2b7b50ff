"""However a job ends, its folder holds the finished steps, and a restart reaches the same weights."""

import contextlib
import errno
import os
import signal
import sys
import threading

import pytest
import torch

from edgefuse.core import files
from tests.distributed.models import rank
from tests.distributed.scripts import Script, names_in, uninterrupted
from tests.distributed.workers import exit_code_of, on_workers


def assert_resumes(folder, step, **options):
    script = Script(folder, **options)
    assert script.run(8) == list(range(step, 8))
    assert script.weights() == pytest.approx(uninterrupted(8, **options), abs=1e-5)


def raising(error):
    def leave():
        raise error

    return leave


@pytest.mark.parametrize(
    ("leave", "place", "gamma", "saved"),
    [
        (lambda: True, "end", 0.5, 4),
        (lambda: True, "after step", None, 4),
        (lambda: True, "after step", 0.5, 3),  # the scheduler has not stepped
        (raising(KeyboardInterrupt), "in step", 0.5, 3),
        (raising(KeyboardInterrupt), "in evaluate", 0.5, 3),
        (raising(KeyboardInterrupt), "end", 0.5, 4),
        (raising(ZeroDivisionError), "in evaluate", None, 3),
        (sys.exit, "end", 0.5, 4),
    ],
)
def test_leaving_the_loop(leave, place, gamma, saved, tmp_path):
    with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError, SystemExit):
        Script(tmp_path, gamma=gamma).run(8, lambda *where: where == (place, 3) and leave())
    assert_resumes(tmp_path, saved, gamma=gamma)


def test_a_break_before_the_script_lowers_its_own_rate(tmp_path):
    def run(folder, breaks):
        script = Script(folder, gamma=None)

        def at(place, step):
            script.optimiser.param_groups[0]["lr"] *= 0.5 if place == "end" else 1
            return breaks and (place, step) == ("after step", 3)

        script.run(6, at)
        return script.weights()

    run(tmp_path, breaks=True)
    assert names_in(tmp_path) == ["step-00000003"]
    assert run(tmp_path, breaks=False) == run(None, breaks=False)


def test_ctrl_c_in_the_middle_of_the_optimisers_step(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    script = Script(tmp_path)
    script.optimiser.register_step_post_hook(
        lambda *_: script.also[0].last_epoch == 3 and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        script.run(8)
    assert_resumes(tmp_path, 3)


def test_weights_that_the_script_loads_afterwards_are_not_saved(tmp_path):
    script = Script(tmp_path, gamma=None)
    with script.start() as job:
        for step in job.steps(8):
            job.step(script.loss)
            if step == 3:
                break
        assert names_in(tmp_path) == ["step-00000004"]
        script.model.reset_parameters()
    assert_resumes(tmp_path, 4, gamma=None)


def test_a_loop_of_the_scripts_own_is_saved_at_close(tmp_path):
    script = Script(tmp_path)
    with script.start() as job:
        for _ in range(4):
            job.step(script.loss)
            script.also[0].step()
    assert_resumes(tmp_path, 4)


def test_a_save_before_the_scheduler_steps(tmp_path):
    script = Script(tmp_path)
    with script.start() as job:
        for _ in job.steps(4):
            job.step(script.loss)
            assert job.save().exists()
            script.also[0].step()
    assert_resumes(tmp_path, 4)


def signalled(folder, number, place, then_hangs=False):
    def at(*where):
        if where == (place, 3):
            os.kill(os.getpid(), number)
            threading.Event().wait(None if then_hangs else 0)

    Script(folder).run(8, at)


@pytest.mark.parametrize(
    ("number", "place", "then_hangs", "saved"),
    [
        (signal.SIGTERM, "in step", False, 3),
        (signal.SIGTERM, "in evaluate", False, 4),
        pytest.param(signal.SIGTERM, "after step", True, 3, marks=pytest.mark.long),
        (signal.SIGHUP, "end", False, 4),
    ],
)
def test_a_signal_saves_and_still_ends_the_process(number, place, then_hangs, saved, tmp_path):
    assert exit_code_of(signalled, tmp_path, number, place, then_hangs) == -number
    assert_resumes(tmp_path, saved)


def test_the_scripts_own_handler_runs_and_is_put_back(tmp_path):
    seen = []

    def handler(*_):
        seen.append(names_in(tmp_path))

    before = signal.signal(signal.SIGTERM, handler)
    try:
        signalled(tmp_path, signal.SIGTERM, "end")
        assert seen == [["step-00000004"]] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)


def loses_a_worker_in_evaluate(folder):
    with pytest.raises(ConnectionError) as stop:
        Script(folder, min_workers=2).run(
            8, lambda *where: rank() and where == ("in evaluate", 3) and os._exit(9)
        )
    return str(stop.value)


def test_a_stop_inside_evaluate(tmp_path):
    assert "To go on from step 3" in on_workers(2, loses_a_worker_in_evaluate, tmp_path, lost=[1])[0]
    assert_resumes(tmp_path, 3)


def corrupts_one_copy(folder):
    script = Script(folder, checkpoint_every=2)

    def at(*where):
        script.model.convs[0].bias.data += rank() == 0 and where == ("end", 2)

    with pytest.raises(RuntimeError, match="no majority"):
        script.run(8, at)


def test_weights_on_which_the_workers_disagree_are_not_saved(tmp_path):
    on_workers(2, corrupts_one_copy, tmp_path)
    assert_resumes(tmp_path, 2)


def test_a_second_live_job_is_refused(tmp_path):
    first = Script(tmp_path).start()
    with pytest.raises(RuntimeError, match="in use by another job, in this process; close that job"):
        Script(tmp_path).start()
    assert all(f"in process {os.getpid()} on" in each for each in on_workers(2, refusal, tmp_path))
    first.close()
    assert Script(tmp_path).run(1) == [0]


def refusal(folder):
    with pytest.raises((RuntimeError, OSError)) as error:
        Script(folder).start()
    return str(error.value)


def never_closes(folder):
    def train(steps):
        script = Script(folder)
        job = script.start()
        return len([job.step(script.loss) for _ in job.steps(steps)])

    return train(2), train(3)


def test_a_job_that_was_dropped_or_killed_frees_its_folder(tmp_path):
    assert on_workers(1, never_closes, tmp_path / "dropped") == [(2, 1)]
    assert exit_code_of(signalled, tmp_path / "killed", signal.SIGKILL, "end") == -signal.SIGKILL
    assert Script(tmp_path / "killed").run(1) == [0]


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "cannot write checkpoints to" in refusal(tmp_path / "file/saved")
    monkeypatch.setattr(files.os, "fsync", lambda _: raising(OSError(errno.ENOSPC, "No space left"))())
    assert "No space left" in refusal(tmp_path / "saved")


def fills_the_disk(folder):
    script, fsync = Script(folder, checkpoint_every=2), os.fsync

    def at(place, step):
        os.fsync = (lambda _: raising(OSError(errno.ENOSPC, "No space left"))()) if 2 <= step < 6 else fsync

    with pytest.warns(RuntimeWarning, match="No space left.*Training goes on") as warned:
        script.run(8, at)
    return len(warned), script.weights()


def test_a_disk_that_fills_costs_only_checkpoints(tmp_path):
    for warnings, weights in on_workers(2, fills_the_disk, tmp_path):
        assert warnings == 2
        torch.testing.assert_close(weights, uninterrupted(8), atol=1e-5, rtol=0)
    assert names_in(tmp_path) == ["step-00000002", "step-00000008"]
    assert not list(tmp_path.glob(".*.tmp"))
