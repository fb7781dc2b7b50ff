"""A job that splits in two says so, and its halves keep out of each other's files."""

import json

import pytest
from typer.testing import CliRunner

from edgefuse.cli.app import app
from edgefuse.distributed.comm.heartbeat import Heartbeat, ViewRequest
from edgefuse.distributed.faults import Fault
from edgefuse.distributed.health import events
from edgefuse.distributed.health.splits import Split, splits_in
from edgefuse.distributed.membership.view import MembershipView
from edgefuse.distributed.membership.view_change import Absence, next_view
from tests.distributed.scripts import Script, names_in, uninterrupted
from tests.distributed.workers import on_workers


def is_cut(folder):
    drills = ["cut link=0-1 step=1", "cut link=1-0 step=1"]
    script = Script(folder, checkpoint_every=1, timeout=1.5, drills=drills)
    script.run(6)
    return script.weights()


def test_a_cut_between_two_workers(tmp_path):
    assert on_workers(2, is_cut, tmp_path) == [pytest.approx(uninterrupted(6), abs=1e-5)] * 2
    assert [name for name in names_in(tmp_path) if not name.startswith("step-00000001")] == [
        f"step-0000000{step}{half}" for step in (4, 5, 6) for half in ("", ".half-1")
    ]
    logged = list(events.read(tmp_path / "events.jsonl"))
    assert sorted(each["evidence"]["this half"] for each in logged if each.get("fault") == "split") == [
        [0],
        [1],
    ]
    command = ["health", "report", str(tmp_path / "events.jsonl"), "--plot", str(tmp_path / "plot.png")]
    assert (
        "split in two at step 1: ranks [0] and ranks [1] each went on"
        in CliRunner().invoke(app, command).output
    )
    (split,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)["splits"]
    assert split == {"step": 1, "halves": [[0], [1]], "is_confirmed": True}
    of_one_machine = [each for each in logged if each.get("members") != [0]]
    assert splits_in(of_one_machine) == [Split(1, [[1], [0]], is_confirmed=False)]

    (tmp_path / "step-00000006.safetensors").unlink()  # the other half got further
    assert Script(tmp_path, checkpoint_every=1).run(9) == [6, 7, 8]
    assert names_in(tmp_path) == [f"step-0000000{step}" for step in (7, 8, 9)]


@pytest.mark.parametrize(
    ("came", "fault", "cut_off", "half", "is_logged"),
    [
        ([0, 1], "unresponsive worker", [2, 3], "", True),
        ([2, 3], "unresponsive worker", [0, 1], "half-2", True),
        ([1, 2, 3], "unresponsive worker", [0], "", False),
        ([2, 3], "dead worker", [], "", False),
        ([0], "dead worker", [1, 2, 3], "half-0", False),  # a firewall that refuses looks the same
    ],
)
def test_which_group_marks_its_checkpoints(came, fault, cut_off, half, is_logged):
    present = dict.fromkeys(came, Heartbeat(links_up=came, view_request=ViewRequest(0, 5, False, [], {})))
    absent = {number: Absence(Fault(fault), "") for number in range(4) if number not in came}
    view = next_view(MembershipView(0, [0, 1, 2, 3]), present, absent, 1, 6.0, cut_off)
    assert (view.half, any(each.fault is Fault.SPLIT for each in view.events)) == (half, is_logged)
