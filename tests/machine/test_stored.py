"""The file of a machine's profile: damage is noticed, and the first release's files open."""

import json
import re
import shutil
import warnings
from pathlib import Path

import pytest

from edgefuse.core import errors
from edgefuse.core.errors import EdgefuseWarning
from edgefuse.machine import probe, stored
from edgefuse.machine.figures import Figure, Key

RELEASED = Path(__file__).parent / "version_1/probed"  # as `edgefuse probe` of the first release left it


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path / "old")
    monkeypatch.setenv("EDGEFUSE_CACHE_DIR", str(tmp_path / "old"))
    (path,) = (tmp_path / "old/machines").iterdir()
    return json.loads(path.read_text())


def test_every_flipped_digit_is_noticed():
    profile = stored.MachineProfile({"name": "made up", "cores": 2})
    profile.add(
        [Figure.of(Key("attention", "ours", width=16), "Medges/s", 48e6, [1, 2, 2, 2, 2, 3, 3])],
        ["attention"],
    )
    profile.save()
    assert stored.load(profile.identity) == profile
    text = profile.path.read_text()
    digits = [found.start() for found in re.finditer(r"\d", text)]
    assert len(digits) > 40
    for at in digits:
        profile.path.write_text(text[:at] + str(int(text[at]) ^ 1) + text[at + 1 :])
        errors._warned.clear()
        with pytest.warns(EdgefuseWarning, match="is damaged .* `edgefuse probe`"):
            assert stored.load(profile.identity).figures == {}


def test_a_missing_profile_is_no_damage():
    with warnings.catch_warnings(action="error"):
        assert stored.load({"name": "made up"}).figures == {}


def test_a_profile_without_a_checksum_opens_whole_and_gains_one(released):
    with warnings.catch_warnings(action="error"):
        profile = stored.load(released["machine"])
    assert profile.to_dict() == released
    probe.store(stored.MachineProfile(profile.identity))
    assert "checksum" in json.loads(profile.path.read_text())
    assert stored.load(profile.identity) == profile


@pytest.mark.parametrize(("rate", "factor"), [("best", 0.1), ("median", 10), ("p90", 10)])
def test_impossible_rates_are_noticed_without_a_checksum(rate, factor, released):
    figure = released["memory"]["figures"][0]
    figure[rate] = figure["best" if factor > 1 else "p90"] * factor
    stored.MachineProfile(released["machine"]).path.write_text(json.dumps(released))
    with pytest.warns(EdgefuseWarning, match="is damaged"):
        assert stored.load(released["machine"]).figures == {}
