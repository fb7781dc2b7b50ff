"""The map shows each fault in its own cells, and one that goes one way in that direction alone."""

# ruff: noqa: E501
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from edgefuse.distributed.health import events as event_log
from edgefuse.distributed.health import link_map, thresholds
from tests.distributed.health.test_health import VERSION_1, measurement
from tests.distributed.scripts import Script
from tests.distributed.workers import on_workers


def states(events):
    measured = [each["evidence"] for each in events if each["kind"] in ("start", "review")]
    cells = link_map.cells_of(events, measured)
    return {"".join(name[-1] for name in ends): cell.state for ends, cell in cells.items() if cell.state}


def fault(name, workers, action="relayed", verdict="permanent", **evidence):
    fields = {"fault": name, "workers": list(workers), "action": action, "verdict": verdict}
    return {"kind": "fault", "evidence": evidence} | fields


START = {"kind": "start", "evidence": measurement()}
SLOW = {"kind": "review", "evidence": measurement({"ba": 9})}
ROUND_C = ["ac", "bc", "ca", "cb", "cc"]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([fault("cut link", "ab", directions=[["b", "a"]])], {"ba": "cut link"}),
        ([fault("cut link", "ab")], {"ab": "cut link", "ba": "cut link"}),
        ([fault("cut link", "")], {}),
        ([SLOW, fault("slow link", "ab")], {"ba": "slow"}),
        ([fault("corrupt link", "ab", directions=[["a", "b"]]), SLOW, fault("slow link", "ab")], {"ab": "corrupt link", "ba": "slow"}),
        ([fault("dead worker", "c", "quarantined")], dict.fromkeys(ROUND_C, "dead worker")),
        ([fault("wrong results", "c", "quarantined"), fault("wrong results", "c", "readmitted", "recovered")], dict.fromkeys(ROUND_C, "faulty worker")),
        ([fault("slow worker", "c", "rows moved")], {"cc": "slow"}),
    ],
)  # fmt: skip
def test_which_cells_show_a_fault(events, expected):
    assert states([START, *events]) == expected


def test_a_log_of_version_1_shows_its_directions():
    found = states(list(event_log.read(VERSION_1 / "events.jsonl")))
    assert {ends for ends, state in found.items() if state == "dead worker"} == {"00", "01", "02", "10", "20"}
    assert [ends for ends, state in found.items() if state == "corrupt link"] == ["12"]


def test_no_fault_has_a_colour_like_a_healthy_links():
    faults = [fault("cut link", "ab", directions=[["b", "a"]]), fault("dead worker", "c", "quarantined")]
    faults += [fault("corrupt link", "ac", directions=[["a", "c"]])]
    figure = Figure(layout="constrained")
    link_map.draw(figure, axes := figure.subplots(), [START, faults[0], faults[2], faults[1]])
    patches = {
        tuple(round(at + 0.5) for at in each.get_xy()[::-1]): each for each in axes.patches if each.get_fill()
    }
    healthy = patches[0, 1]
    assert min(to_rgb(healthy.get_facecolor())) > 0.8 and not healthy.get_hatch()
    faulty = [patches[1, 0], patches[0, 2], patches[2, 1]]
    assert all(sum(to_rgb(each.get_facecolor())) < 1.5 for each in faulty)
    assert len({each.get_hatch() for each in faulty}) == 3


def test_a_measurement_names_the_directions():
    def directions(now):
        return [sorted(each.evidence["directions"]) for each in thresholds.findings(now, measurement())]

    assert directions(measurement({"ba": 5})) == [[["b", "a"]]]
    assert directions(measurement({"ba": 5, "ab": 5})) == [[["a", "b"], ["b", "a"]]]


def drilled(drills):
    events = []
    Script(None, drills=drills, timeout=1.5, on_event=events.append).run(6)
    return events


@pytest.mark.slow
def test_a_real_jobs_one_way_cut():
    events = on_workers(3, drilled, ["cut link=2-0 step=2"])[1]
    assert states(events) == {"20": "cut link"}
    (cut,) = (each for each in events if each.get("fault") == "cut link")
    assert f"{cut['workers'][1]} to {cut['workers'][0]}, one way" in event_log.describe(cut)
