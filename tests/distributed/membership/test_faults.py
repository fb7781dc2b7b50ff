"""Jobs that meet faults name them, and end on the fault-free losses."""

import functools
import json
import math
import time

import pytest
import torch

from edgefuse.distributed import shard
from tests.distributed.models import build, graph, loss_of
from tests.distributed.workers import on_workers


def train(steps, options, until=None, nan_at=None):
    """With `until`, it takes its time while no event has that verdict."""
    data, events, results = graph(), [], []
    model, optimiser = build("gcn", data, 0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimiser, 4, 0.8)
    options = {"mesh": "auto" if len(options) == 0 else "3x1"} | options
    with shard(data, model, optimiser, also=[scheduler], on_event=events.append, **options) as job:
        for step in job.steps(steps):
            results.append(
                job.step(lambda data, step=step: loss_of(model)(data) + (math.nan if step == nan_at else 0))
            )
            scheduler.step()
            if step % 5 == 0:
                results.append(
                    job.evaluate(lambda data: {"top": model(data.x, data.edge_index).amax(0)})["top"][
                        0
                    ].item()
                )
            time.sleep(0.4 if until and not any(each.get("verdict") == until for each in events) else 0)
    faults = [(e["fault"], e["ranks"], e["verdict"], e["action"]) for e in events if e["kind"] == "fault"]
    return results, [each for each in faults if each[3] != "none" or each[2] == "model"]


@functools.cache
def fault_free(steps, nan_at=None):
    return pytest.approx(train(steps, {}, None, nan_at)[0], abs=1e-4, nan_ok=True)


def test_one_fault_after_another(tmp_path):
    drills = ["flip worker=1 step=1 times=1", "corrupt link=2-1 step=3 times=1", "weights worker=0 step=5"]
    drills += ["nan worker=2 step=7 times=1", "corrupt link=0-1 step=9", "kill worker=0 step=13"]
    log = tmp_path / "log.jsonl"
    _, one, other = on_workers(
        3, train, 17, {"drills": drills, "log": log, "timeout": 20}, None, 11, lost=[0]
    )
    assert one[0] == fault_free(17, 11) and other[0] == fault_free(17, 11)
    assert one[1] == other[1] == [
        ("wrong results", [1], "transient", "retried"),
        ("corrupt link", [1, 2], "transient", "retried"),
        ("wrong weights", [0], "transient", "retried"),
        ("wrong results", [2], "transient", "retried"),
        ("corrupt link", [0, 1], "permanent", "relayed"),
        ("NaN", [], "model", "none"),
        ("dead worker", [0], "permanent", "quarantined"),
    ]  # fmt: skip
    logged = [json.loads(line) for line in log.read_text().splitlines()]
    assert [
        each["step"] for each in logged if each.get("action") in ("retried", "relayed", "quarantined")
    ] == [1, 3, 5, 7, 9, 13]
    assert logged[0]["kind"] == "start" and len(logged[0]["evidence"]["links"]) == 6


@pytest.mark.slow
def test_a_worker_that_passes_probation_catches_up():
    options = {"drills": ["flip worker=0 step=2 times=4"], "timeout": 2}
    for results, faults in on_workers(3, train, 40, options, "recovered"):
        assert results == fault_free(40)
        assert ("wrong results", [0], "permanent", "quarantined") in faults
        assert ("wrong results", [0], "recovered", "readmitted") in faults


def stops(folder):
    with pytest.raises(ConnectionError) as stop:
        train(9, {"drills": ["kill worker=1 step=3"], "min_workers": 2, "mesh": "2x1", "checkpoints": folder})
    return str(stop.value)


def test_too_few_workers_stop_with_a_checkpoint(tmp_path):
    message = on_workers(2, stops, tmp_path, lost=[1])[0]
    assert "after 3 steps: 1 healthy worker" in message and f"checkpoints={str(tmp_path)!r}" in message
    assert train(5, {"checkpoints": tmp_path, "mesh": "1x1"})[0] == pytest.approx(
        train(5, {})[0][-2:], abs=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("drill", "fault", "ranks", "action"),
    [
        ("stop worker=0 seconds=5", "unresponsive worker", [0], "quarantined"),
        ("hang worker=2 seconds=25", "unresponsive worker", [2], "quarantined"),
        ("slow worker=1 seconds=8", "slow worker", [1], "rows moved"),
        ("cut link=0-2 seconds=5", "cut link", [0, 2], "relayed"),
        ("corrupt link=1-2 seconds=2", "corrupt link", [1, 2], "relayed"),
    ],
)
def test_lasting_faults_end_in_readmission(drill, fault, ranks, action):
    for results, faults in on_workers(3, train, 120, {"drills": [drill], "timeout": 2}, "recovered"):
        assert results == fault_free(120)
        assert (fault, ranks, "permanent", action) in faults and (
            fault,
            ranks,
            "recovered",
            "readmitted",
        ) in faults


@pytest.mark.parametrize(
    "text", ["", "melt worker=0", "kill", "kill worker=1", "cut link=0-0", "flip worker=0 when=3"]
)
def test_a_drill_that_makes_no_sense(text):
    with pytest.raises(ValueError, match="the drill"):
        shard(graph(), *build("gcn", graph()), drills=[text])
