"""The header of a stored file, and what a reader is told when it cannot open one."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from edgefuse.core.formats import DamagedFileError, Format, NewerVersionError, WrongFormatError

FORMAT = Format("edgefuse test", versions=(1, 2))
BAD_HEADERS = [
    ({"format": "edgefuse other", "version": 1}, WrongFormatError),
    ({"version": 1}, WrongFormatError),
    ({"format": FORMAT.name, "version": 3}, NewerVersionError),
    ({"format": FORMAT.name, "version": 0}, DamagedFileError),
    ({"format": FORMAT.name, "version": "9" * 5000}, DamagedFileError),
    ({"format": FORMAT.name}, DamagedFileError),
]


def parse_safetensors(metadata, is_intact=True, end=None):
    data = safetensors.numpy.save({"x": np.ones(2)}, metadata)
    return FORMAT.parse_safetensors(data[:end], safetensors.numpy.load, lambda *_: is_intact)


def test_the_last_version_is_written_and_each_one_opens(tmp_path):
    FORMAT.write_json(tmp_path / "new/r.json", {"a": 1})
    expected = '{\n  "format": "edgefuse test",\n  "version": 2,\n  "a": 1\n}\n'
    assert (tmp_path / "new/r.json").read_text() == expected
    assert FORMAT.read_json(tmp_path / "new/r.json") == json.loads(expected)
    assert FORMAT.parse_json(b'{"format": "edgefuse test", "version": 1}')["version"] == 1
    metadata, tensors = parse_safetensors(FORMAT.metadata(a="b"))
    assert metadata == {"format": "edgefuse test", "version": "2", "a": "b"}
    assert tensors["x"].tolist() == [1, 1]


@pytest.mark.parametrize(("header", "error"), BAD_HEADERS)
def test_a_bad_header_has_its_own_error_and_is_a_cache_miss(header, error, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(header))
    with pytest.raises(error):
        FORMAT.read_json(tmp_path / "r.json")
    with pytest.raises(error):
        parse_safetensors({name: str(value) for name, value in header.items()})
    assert FORMAT.read_cached(tmp_path / "r.json") is None


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[" * 100_000, bytes(range(256))], ids=lambda data: str(len(data))
)
def test_what_does_not_parse_is_damaged(data):
    with pytest.raises(DamagedFileError):
        FORMAT.parse_json(data)
    with pytest.raises(DamagedFileError):
        FORMAT.parse_safetensors(data, safetensors.numpy.load, lambda *_: True)


def test_a_wrong_digest_is_damage_whatever_the_version_says():
    with pytest.raises(DamagedFileError, match="digest"):
        parse_safetensors({"format": FORMAT.name, "version": "3"}, is_intact=False)
    with pytest.raises(DamagedFileError, match="cut short"):
        parse_safetensors(FORMAT.metadata(), end=-1)


def test_readers_never_see_half_a_write(tmp_path):
    def write_and_read(number):
        FORMAT.write_json(tmp_path / "r.json", {"body": [number] * 2000})
        return len(set(FORMAT.read_cached(tmp_path / "r.json")["body"]))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(200))) == {1}
