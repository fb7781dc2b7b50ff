"""A baseline stays with its machines when their host names change."""

import os
import shutil
import socket

import pytest

from edgefuse.distributed.health import machines, standalone, store
from tests.distributed.health.test_health import VERSION_1, measurement
from tests.distributed.scripts import Script
from tests.distributed.workers import on_workers


def on(identifiers, names=("a:0", "b:0", "c:0"), **options):
    """`identifiers` has a word for each worker, whose letters are its machine's."""
    found = machines.renamed(measurement(**options), dict(zip("abc", names, strict=True)))
    for worker, letters in zip(found["workers"].values(), identifiers.split(), strict=True):
        worker["machine"] = list(letters)
    return found


PODS = ("x:0", "y:0", "z:0")


def test_workers_are_matched_by_machine_and_not_by_rank():
    store.history_of(first := on("p q r", links={"ab": 4})).save_baseline(first)
    history = store.history_of(now := on("r p q", PODS, time=2.0))
    slowest = min(history.baseline()["links"], key=lambda link: link["bandwidth"])
    assert (slowest["from"], slowest["to"]) == ("y:0", "z:0")
    history.add(now)
    assert list(history.later(1.0)[0]["workers"]) == list(PODS)
    assert list(store.history_of(first).later(1.0)[0]["workers"]) == ["c:0", "a:0", "b:0"]


@pytest.mark.parametrize("other", [on("p q s", PODS), on("p p q", PODS), on("p q r", ("x:0", "x:1", "z:0"))])
def test_other_machines_have_no_baseline(other):
    store.history_of(first := on("p q r")).save_baseline(first)
    assert store.history_of(other).baseline() is None


def test_a_baseline_of_version_1_learns_its_machines_from_a_run():
    names = list(store.baseline(VERSION_1)["workers"])
    (folder := store.folder_for(names)).mkdir(parents=True)
    shutil.copy(VERSION_1 / "baseline.json", folder)
    pods = on("p p p", ("x:0", "x:1", "x:2"))
    assert store.history_of(pods).baseline() is None
    store.history_of(run := on("p p p", names)).add(run)
    assert store.history_of(pods).baseline()["time"] == store.baseline(VERSION_1)["time"]


def as_host(name, machine, command):
    socket.gethostname = lambda: name
    os.environ["EDGEFUSE_MACHINE"] = machine
    return Script(None).run(1) if command == "train" else standalone.run(command, None, False)


@pytest.mark.slow
@pytest.mark.skipif(not machines.identifiers(), reason="this system does not say which machine it is")
def test_the_commands_and_a_job_under_new_host_names():
    first = on_workers(2, as_host, "pod-1", "", "baseline")[0]
    on_workers(2, as_host, "pod-2", "", "train")
    checked = on_workers(2, as_host, "pod-3", "", "check")[0]
    assert checked["baseline"]["time"] == first["measurement"]["time"]
    assert {each["sender"] for each in checked["drift"]} == {"pod-3:0", "pod-3:1"}
    (folder,) = store.default_root().iterdir()
    assert len(list(folder.glob("run-*"))) == 2 and (folder / "events.jsonl").exists()
    assert "have no baseline" in on_workers(2, as_host, "pod-4", "another node", "check")[0]["error"]
