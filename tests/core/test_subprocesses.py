"""Children end and are reaped, however the parent leaves the block."""

import os
import signal

import psutil
import pytest

from edgefuse.core.subprocesses import Child, local_workers

WORKER = """
import os, time
from edgefuse.core import launch, subprocesses

def work(job, send):
    rank = launch.current().rank
    print("this goes to stderr")
    send(epoch=0)
    if rank == 1:
        raise ValueError(job["text"])
    if rank == 2:
        os._exit(7)
    time.sleep(job["sleep"])
    return {"workers": launch.current().workers}

subprocesses.serve(work)
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "a_worker.py").write_text(WORKER)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}


def test_only_json_objects_are_messages_and_an_error_ends_the_child():
    program = "print('banner'); print([1]); print(input(), flush=True); input()"
    with pytest.raises(KeyError), Child(["-c", program]) as child:
        child.write(b'{"a": 1}\n')
        assert next(child.messages()) == {"a": 1}
        assert not child.exits_within(0.01)
        raise KeyError
    assert not psutil.pid_exists(child.pid) and child.wait() == -signal.SIGKILL


def test_closing_lets_a_child_end_by_itself():
    child = Child(["-c", "import sys; sys.stdin.read(); sys.exit(3)"])
    child.close()
    assert child.wait() == 3


def test_workers_report_apart_and_outlive_one_that_dies(env):
    with local_workers("a_worker", {"text": "bad", "sleep": 0.2}, 3, env) as stream:
        events = list(stream)
    assert [event.result for event in events if event.result] == [{"workers": 3}]
    assert {event.failure for event in events} == {None, "ValueError: bad", "worker 2 ended with code 7"}
    assert sorted(event.rank for event in events if event.epoch == 0) == [0, 1, 2]


def test_leaving_the_block_ends_the_workers(env):
    with local_workers("a_worker", {"sleep": 600}, 1, env) as events:
        pid = next(events).pid
        assert next(events).epoch == 0
    assert not psutil.pid_exists(pid)
