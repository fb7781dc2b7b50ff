"""Verdicts on drawn records, whose truth is known."""

import dataclasses
import json
from pathlib import Path

import pytest

from edgefuse.regress.comparison import compare
from tests.regress.records import drawn

STORED = Path(__file__).with_name("version_1")


def emit(factor, where=lambda workload, size: True):
    return lambda workload, size, phase: factor if phase == "LLVM emit" and where(workload, size) else 1


@pytest.mark.parametrize("seed", range(5))
def test_one_phase_at_large_sizes_of_one_workload(seed):
    found = compare(
        drawn(seed), drawn(seed + 100, emit(1.3, lambda *case: case == ("second", 256)))
    ).to_dict()
    assert (found["verdict"], found["phase"], found["shape"]) == (
        "regression",
        "LLVM emit",
        "grows with size",
    )
    assert (found["workloads"], found["worst"]["size"]) == (["second"], 256)
    assert found["phase_change"]["ratio"] == pytest.approx(1.3, abs=0.12)
    assert found["change"]["low"] < found["change"]["ratio"] < found["change"]["high"]


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1.5, "regression"), (0.6, "improvement"), (1.04, "no change")]
)
def test_a_uniform_change(factor, verdict):
    found = compare(drawn(1), drawn(2, emit(factor)))
    assert found.verdict == verdict
    assert (found.shape, found.workloads) == (
        (None, []) if factor == 1.04 else ("uniform", ["first", "second"])
    )


def test_a_version_seldom_differs_from_itself():
    verdicts = [compare(drawn(seed), drawn(seed + 100)).verdict for seed in range(40)]
    assert verdicts.count("no change") >= 39


def test_work_that_moves_between_phases_is_no_change():
    moved = {"lowering": 0.5, "tuning": 1.5}
    assert compare(drawn(1), drawn(2, lambda _, __, phase: moved.get(phase, 1))).verdict == "no change"


def test_a_slightly_slower_machine_is_not_slower_code():
    assert compare(drawn(1), drawn(2, speed=1.18)).verdict == "no change"


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ({"method": {"process": "a new interpreter"}}, "method"),
        ({"cache": "warm, as --warm asked", "slower": emit(0.1)}, "cache state"),
        ({"hardware": {"cpu": "another", "cores": 2}}, "machine"),
        ({"speed": 1.6}, "machine"),
        ({"busy": 0.5, "slower": emit(2)}, "machine"),
        ({"rounds": 2}, "too noisy"),
        ({"noise": 0.9, "rounds": 3}, "too noisy"),
    ],
)
def test_what_cannot_be_compared(after, reason):
    found = compare(drawn(1), drawn(2, **after))
    assert (found.verdict, found.reason) == ("not comparable", reason)


def test_a_case_that_one_record_lacks_is_named():
    whole = drawn(1)
    part = dataclasses.replace(whole, samples=[each for each in whole.samples if each.size != 256])
    assert compare(whole, part).left_out == ["first at size 256", "second at size 256"]


def test_the_suspect_that_fits_the_phase_comes_first():
    packages = {"python": "3.11.7", "llvmlite": "0.51.0", "tqdm": "5.0"}
    found = compare(drawn(1), drawn(2, emit(1.5), packages=packages, settings={"MALLOC_ARENA_MAX": "2"}))
    assert [each.fix for each in found.suspects] == [
        "pin llvmlite==0.50.0",
        "unset MALLOC_ARENA_MAX",
        "pin tqdm==4.0",
    ]


@pytest.mark.parametrize(
    ("after", "code", "first"),
    [
        ({}, 0, "no change"),
        ({"slower": emit(0.5)}, 0, "improvement"),
        ({"slower": emit(2)}, 1, "regression"),
        ({"speed": 2}, 3, "not comparable (machine)"),
    ],
)
def test_the_command_its_status_and_its_plot(regress, after, code, first):
    drawn(1).save(Path("a.json"))
    drawn(2, **after).save(Path("b.json"))
    done = regress("compare", "a.json", "b.json", "--plot", "phases.svg")
    assert (done.exit_code, done.stdout[: len(first)]) == (code, first)
    assert "LLVM emit" in Path("phases.svg").read_text()
    assert first.startswith(regress("compare", "a.json", "b.json", "--json").found["verdict"])


def test_names_in_a_record_stay_text(regress):
    name = "$\\bad{<script>\x1b[2J$"
    for path, record in (("a.json", drawn(1)), ("b.json", drawn(2, emit(2), settings={name: name}))):
        samples = [dataclasses.replace(each, workload=name + each.workload) for each in record.samples]
        dataclasses.replace(record, samples=samples).save(Path(path))
    done = regress("compare", "a.json", "b.json", "--plot", "phases.svg")
    assert done.exit_code == 1
    assert "\x1b" not in done.stdout
    assert "<script>" not in Path("phases.svg").read_text()


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda stored: stored.update(version=2), "upgrade edgefuse"),
        (lambda stored: stored.pop("format"), "did not write it"),
        (lambda stored: stored.update(samples=[]), "no samples"),
        (lambda stored: stored["samples"].append(stored["samples"][0]), "twice"),
        (
            lambda stored: stored["samples"][3]["wall"].update(other=float("nan")),
            "samples[3].wall.other is nan",
        ),
        (lambda stored: stored["samples"][3].pop("size"), "samples[3].size is missing"),
    ],
)
def test_a_damaged_record_is_named_and_is_no_regression(regress, spoil, said):
    drawn(1).save(Path("a.json"))
    spoil(stored := json.loads(Path("a.json").read_text()))
    Path("b.json").write_text(json.dumps(stored))
    done = regress("compare", "a.json", "b.json")
    assert done.exit_code == 2
    assert "b.json" in done.stderr
    assert said in done.stderr


def test_records_of_version_1(regress):
    found = regress("compare", STORED / "before.json", STORED / "after.json", "--json").found
    assert (found["verdict"], found["phase"]) == ("regression", "lowering")
    assert found["suspects"][0]["fix"] == "unset EDGEFUSE_DEBUG"


def timing_fusion(record, share):
    """As a release that has a hook for it would have recorded it: that share of "other" is a phase of its own."""
    samples = []
    for each in record.samples:
        wall = each.wall | {"fusion": each.wall["other"] * share, "other": each.wall["other"] * 0.2}
        samples.append(dataclasses.replace(each, wall=wall, cpu=wall))
    return dataclasses.replace(record, method=record.method | {"timed passes": "fusion"}, samples=samples)


def test_a_pass_is_a_phase_only_where_both_records_timed_it():
    found = compare(drawn(0), timing_fusion(drawn(1), 0.8))
    assert (found.verdict, [each for each in found.effects if each.is_real]) == ("no change", [])
    assert compare(drawn(0), timing_fusion(drawn(1), 4)).worst.phase == "other"
    assert compare(timing_fusion(drawn(0), 0.8), timing_fusion(drawn(1), 4)).worst.phase == "fusion"
