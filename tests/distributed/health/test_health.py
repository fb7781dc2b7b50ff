"""The detectors, on made-up figures and real kernels."""

# ruff: noqa: E501
import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from edgefuse import Graph, attention, spmm
from edgefuse.cli import health as commands
from edgefuse.cli.app import app
from edgefuse.core import watch
from edgefuse.distributed import errors
from edgefuse.distributed.health import checksums, standalone, store, thresholds
from edgefuse.distributed.health.auditor import Auditor, WrongResult
from edgefuse.distributed.health.slowdowns import SlowdownDetector
from edgefuse.distributed.health.votes import LinkTraffic, Vote, objections
from tests.distributed.workers import on_workers
from tests.support import random_edges

VERSION_1, NAMES, DAY = Path(__file__).parents[1] / "version_1", "abc", 86400


def measurement(links=(), workers=(), noise=0.02, time=1.0):
    """`links` and `workers` map the slow ones to their slowdown."""
    wobble = [1 + noise * step for step in (-2, -1, 0, 1, 2)]
    facts = {"is_right": True, "mhz": None, "celsius": 95.0, "load": None}
    return {
        "time": time,
        "workers": {n: facts | {"seconds": [1e-3 * w * dict(workers).get(n, 1) for w in wobble]} for n in NAMES},
        "links": [
            {"from": a, "to": b, "latency": [1e-4] * 5, "bandwidth": [1e9 * w / dict(links).get(a + b, 1) for w in wobble], "errors": 0, "messages": 9}
            for a, b in itertools.permutations(NAMES, 2)
        ],
    }  # fmt: skip


EVERY_LINK = {a + b: 5 for a, b in itertools.permutations(NAMES, 2)}


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (measurement({"ab": 1.5}, {"c": 1.5}), []),
        (measurement({"ba": 5}), [("slow link", ("a", "b"))]),
        (measurement({"ab": 5, "ba": 5, "ac": 5, "ca": 5}, {"a": 5}), [("slow worker", ("a",))]),
        (measurement(EVERY_LINK, dict.fromkeys(NAMES, 5)), [("all slow", ())]),
        (measurement(EVERY_LINK), [("all slow", ())]),
    ],
)
def test_a_link_is_told_from_a_worker_and_both_from_everything(now, expected):
    assert [(each.fault, each.workers) for each in thresholds.findings(now, measurement())] == expected


def test_thresholds_follow_the_baselines_noise():
    assert thresholds.findings(measurement({"ab": 3}), measurement())
    assert not thresholds.findings(measurement({"ab": 3}), measurement(noise=0.2))


def test_a_slow_worker_with_a_noisy_baseline_is_not_taken_for_a_slow_link():
    baseline = measurement() | {"workers": measurement(noise=0.3)["workers"]}
    assert not thresholds.findings(measurement({"ab": 9}, {"a": 7}), baseline)
    assert thresholds.findings(measurement({"ab": 90}, {"a": 7}), baseline)


def test_slow_drift_is_forecast():
    later = [measurement({"ab": 2 ** (day / 20)}, time=1 + day * DAY) for day in range(1, 6)]
    drifts = {each.sender + each.receiver: each for each in thresholds.drifts(measurement(), later)}
    assert drifts["ab"].crosses_at == pytest.approx(20 * DAY, rel=1e-3)
    assert (drifts["ab"].share, drifts["ba"].crosses_at) == (pytest.approx(2**-0.25), None)


def watched(windows):
    """Each window is the workers' seconds, and those of a megabyte from a to b. What was found, and when."""
    seen, found = SlowdownDetector(NAMES, range(3), measurement()), []
    for at, (seconds, transfer) in enumerate(windows):
        votes = [Vote(compute_seconds=own, wall_seconds=0.3) for own in seconds]
        votes[1].links[0] = LinkTraffic(1, 10**6, transfer, transfer)
        found += [(at, each.fault, each.workers) for each in seen.add(votes, True)]
    return found


def test_a_slow_workers_link_is_not_blamed_when_one_of_its_steps_is_quick():
    slow_worker = [((0.5, 0.1, 0.1), 0.2)] * 4
    quick_step = [((0.1, 0.1, 0.1), 0.2)]
    assert watched(slow_worker + quick_step + slow_worker[:2]) == []
    assert watched(slow_worker + quick_step * 3) == [(6, "slow link", ("a", "b"))]


def test_slowdowns_in_real_steps():
    calm = [((0.1, 0.1, 0.1), 1e-3)] * 10
    assert watched([*calm, ((0.9, 0.1, 0.1), 0.1), *calm]) == []
    assert watched([*calm, ((0.1, 0.1, 0.1), 2.0), *calm]) == [(10, "slow link", ("a", "b"))]
    assert watched(calm + [((0.1, 0.1, 0.1), 0.1)] * 3) == [(12, "slow link", ("a", "b"))]
    assert watched(calm + [((0.1, 0.1, 0.3), 1e-3)] * 7) == [(16, "slow worker", ("c",))]
    assert watched(calm + [((0.1, 0.3, 0.1), 0.1)] * 7)[-1] == (16, "slow worker", ("b",))
    assert watched(calm + [((0.3, 0.3, 0.3), 1e-3)] * 12) == [(17, "all slow", ())]


def test_whose_weights_are_right():
    votes = [Vote(weights=[norm, 1.0]) for norm in (5.0, 6.0, 6.0)]
    assert [each.location for each in objections(votes, [0, 1, 2], [], False)] == [(0,)]
    assert [each.location for each in objections(votes[:2], [0, 1], [1], False)] == [(1,)]
    with pytest.raises(RuntimeError, match="no majority"):
        objections(votes[:2], [0, 1], [], False)


def test_an_error_keeps_its_class():
    class Skip(KeyError):
        def __init__(self, one, two):
            super().__init__(f"{one} {two}")

    assert type(errors.rebuilt(*errors.described(Skip(1, 2)))) is Skip
    assert type(errors.rebuilt(["elsewhere.Skip", "builtins.KeyError"], "")) is KeyError


GRAPH = Graph(random_edges(900, 700, 20_000), (900, 700))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_honest_sums_stay_within_their_bound(dtype):
    graph = Graph(random_edges(900, 700, 20_000), (900, 700))
    found, weight = [], torch.randn(20_000).to(dtype)
    inputs = [
        torch.randn(900, 21),
        torch.full((900, 21), 0.1),
        torch.randn(900, 21).mul(8).exp(),
        torch.randn(900, 21) * 1e-42,
    ]
    with watch.auditing(lambda *call: call[0].width > 1 and found.append(checksums.excess(*call))):
        for x in inputs:
            spmm(graph, x.to(dtype).requires_grad_(), weight, "mean").sum().backward()
    assert len(found) == 8 and max(found) < 0.5


@pytest.mark.parametrize(
    ("op", "error", "check"),
    [
        (lambda x: spmm(GRAPH, x[:, :2]), lambda out: out[600, 1].add_(1e-5), "all rows"),
        (lambda x: spmm(GRAPH, x), lambda out: out[600, 3].add_(2), "checksum"),
        (lambda x: spmm(GRAPH, x), lambda out: out[600, 3].fill_(math.nan), "checksum"),
        (lambda x: spmm(GRAPH, x, reduce="max"), lambda out: out[600, 3].fill_(1e30), "largest row"),
        (
            lambda x: attention(GRAPH, x[:700], x, x),
            lambda out: len(out) == 700 and out[:, 3].mul_(1 + 1e-6),
            "largest row",
        ),
    ],
)
def test_an_error_in_an_aggregation_is_caught(op, error, check):
    x, planted = torch.randn(900, 8), [error]
    with watch.auditing(Auditor()):
        op(x)
    with (
        watch.auditing(lambda *call: planted and planted.pop()(call[3])),
        watch.auditing(Auditor()),
        pytest.raises(WrongResult) as wrong,
    ):
        op(x)
    assert wrong.value.evidence["check"] == check


def test_small_errors_in_many_rows_are_found_by_the_sample():
    x, auditor, planted = torch.randn(900, 8), Auditor(), []
    with watch.auditing(lambda *call: planted and planted.pop()(call[3])), watch.auditing(auditor):
        spmm(GRAPH, x, reduce="max")
        planted.append(lambda out: out.mul_(1 + 1e-6))
        auditor._next_sample.clear()
        with pytest.raises(WrongResult, match="sampled rows"):
            spmm(GRAPH, x, reduce="max")


def commands_in_turn(root):
    return [
        standalone.run(command, str(root), replace)
        for command, replace in [
            ("check", False),
            ("baseline", False),
            ("baseline", False),
            ("check", False),
            ("baseline", True),
        ]
    ]


def test_a_baseline_is_never_silently_replaced(tmp_path, capsys):
    missing, first, refused, checked, second = on_workers(2, commands_in_turn, tmp_path)[0]
    assert [each["code"] for each in (missing, first, refused, second)] == [3, 0, 3, 0]
    assert checked["baseline"]["time"] == first["measurement"]["time"] and len(checked["drift"]) == 2
    folder = Path(first["folder"])
    assert store.baseline(folder)["time"] == second["measurement"]["time"]
    assert [json.loads(path.read_text())["time"] for path in folder.glob("replaced-*")] == [
        first["measurement"]["time"]
    ]
    commands._show(checked | {"healthy": True})
    assert "% of baseline" in capsys.readouterr().out
    (folder / "baseline.json").write_text(
        (folder / "baseline.json").read_text().replace('"latency"', '"lag"')
    )
    with pytest.raises(ValueError, match="is damaged"):
        store.baseline(folder)


def test_version_1_files_keep_working(tmp_path):
    assert len(store.baseline(VERSION_1)["links"]) == 6
    log = tmp_path / "log"
    log.write_text(
        (VERSION_1 / "events.jsonl").read_text().replace("node:1", "$\\\\frac{\\u001b[31m$")
        + '{"format": "edgefuse he'
    )
    output = (
        CliRunner().invoke(app, ["health", "report", str(log), "--plot", str(tmp_path / "plot.png")]).output
    )
    assert "step 8: dead worker at node:0: permanent; action: quarantined" in output
    assert "at $\\frac{?[31m$: transient" in output and "1 line could not be read" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
