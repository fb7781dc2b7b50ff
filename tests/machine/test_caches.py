"""Cache levels come from the system, whatever the probe's curve looks like."""

import json
import os

import numpy as np
import pytest

from edgefuse.machine import caches, stored
from edgefuse.machine.figures import Figure, Key
from tests import machines

MACHINE = {"device": "cpu", "cores": 2}
SIZES = np.geomspace(16 << 10, 1 << 30, 33).round()
RATES = np.select([SIZES <= 64 << 10, SIZES <= 1 << 20, SIZES <= 32 << 20], [400, 200, 120], 30)


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    """Two cores of two threads each, with caches of their own and one that they share."""
    for cpu in range(4):
        siblings = f"{cpu % 2},{cpu % 2 + 2}"
        listed = [
            ("Data", 1, "32K", siblings),
            ("Instruction", 1, "64K", siblings),
            ("Unified", 2, "512K", siblings),
            ("Unified", 3, "32768K", "0-3"),
        ]
        for at, texts in enumerate(listed):
            folder = tmp_path / f"cpu{cpu}/cache/index{at}"
            folder.mkdir(parents=True)
            for name, text in zip(("type", "level", "size", "shared_cpu_list"), texts, strict=True):
                (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(caches, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)


def curve(rates, sizes=SIZES):
    keys = (Key("memory", "read", bytes=int(size)) for size in sizes)
    return [Figure.of(key, "GB/s", 1e9, [1 / rate]) for key, rate in zip(keys, rates, strict=True)]


def test_each_level_has_the_systems_size_and_the_curves_rate():
    found = caches.levels(curve(RATES), MACHINE)
    assert [level["bytes"] for level in found] == [64 << 10, 1 << 20, 32 << 20, None]
    assert [level["bandwidth"] for level in found] == pytest.approx([400, 200, 120, 30])


def test_noise_adds_no_level():
    stairs = 500 * 0.6 ** (np.arange(len(SIZES)) // 4)
    assert [level["name"] for level in caches.levels(curve(stairs), MACHINE)] == ["L1", "L2", "L3", "memory"]


def test_only_the_caches_of_the_cores_in_use_count(monkeypatch):
    one_core = {1: 32 << 10, 2: 512 << 10, 3: 32 << 20}
    assert caches.capacities(1) == one_core
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2})
    assert caches.capacities(2) == one_core


def test_a_level_that_is_not_listed_or_not_measured_is_left_out(tmp_path, monkeypatch):
    def names(*arguments):
        return [level["name"] for level in caches.levels(*arguments)]

    assert names(curve(RATES[:12], SIZES[:12]), MACHINE) == ["L1", "L2"]
    assert names(curve(RATES), {"device": "cuda", "cores": 0}) == ["memory"]
    for path in tmp_path.glob("*/cache/index3/size"):
        path.unlink()
    assert names(curve(RATES), MACHINE) == ["L1", "L2", "memory"]
    monkeypatch.delattr(os, "sched_getaffinity")
    assert caches.levels(curve(RATES), MACHINE) == [
        {"name": "memory", "bytes": None, "bandwidth": pytest.approx(30)}
    ]


def test_a_version_1_profile_keeps_every_figure_and_loses_its_false_levels():
    record = json.loads(machines.SAMPLE.read_text())
    record["memory"]["levels"][3:3] = [{"name": "L4", "bytes": 1 << 27, "bandwidth": 50.0}]
    path = stored.MachineProfile(record["machine"]).path
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(record))
    opened = stored.load(record["machine"]).to_dict()
    for family in ("compute", "memory", "gather"):
        assert opened[family]["figures"] == record[family]["figures"]
    assert [level["name"] for level in opened["memory"]["levels"]] == ["L1", "L2", "L3", "memory"]
