"""No command replaces a file that it did not write."""

import os
from pathlib import Path

import pytest
import typer
from matplotlib.figure import Figure
from typer.testing import CliRunner

from edgefuse.cli import options
from edgefuse.cli.app import app
from edgefuse.core import pictures

RECORD = Path(__file__).parents[1] / "regress/version_1/before.json"
COMMANDS = [
    ("regress record FILE", "before.json"),
    ("regress investigate --save .", "after.json"),
    ("regress investigate --plot FILE", "paper.pdf"),
    (f"regress compare {RECORD} {RECORD} --plot FILE", "paper.pdf"),
    ("run --json FILE train.py", "config.json"),
    ("run --check --json FILE train.py", "config.json"),
    ("profile --json FILE train.py", "config.json"),
    ("profile --html FILE train.py", "index.html"),
    ("probe --csv FILE", "results.csv"),
    ("tune graph.txt --plot FILE", "figure.svg"),
    ("health report --plot FILE", "figure.png"),
]


@pytest.mark.parametrize(("command", "name"), COMMANDS)
def test_an_unrelated_file_is_refused_before_the_work(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    Path(name).write_text(content := '{"version": 1, "epochs": 200}')
    run = CliRunner().invoke(app, command.replace("FILE", name).split())
    assert (run.exit_code, "overwrite" in run.stderr, Path(name).read_text()) == (2, True, content)


@pytest.mark.parametrize(("version", "said"), [(1, "absent.py"), (2, "overwrite")])
def test_a_record_replaces_only_one_that_this_release_could_have_written(version, said, tmp_path):
    (path := tmp_path / "out.json").write_text(
        RECORD.read_text().replace('"version": 1', f'"version": {version}')
    )
    assert (
        said in CliRunner().invoke(app, ["regress", "record", str(path), "--workload", "absent.py:f"]).stderr
    )


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_record_does_not_take_the_place_of_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    assert (CliRunner().invoke(app, ["regress", "record", str(path)]).exit_code, path.is_fifo()) == (2, True)


@pytest.mark.parametrize("suffix", pictures.SUFFIXES)
def test_our_own_picture_or_an_empty_file_is_replaced_but_not_the_users_picture(suffix, tmp_path):
    (path := tmp_path / f"plot{suffix}").touch()
    options.check_plot(path)
    pictures.save(Figure((1, 1)), path)
    options.check_plot(path)
    Figure((1, 1)).savefig(path)
    with pytest.raises(typer.BadParameter, match="would overwrite"):
        options.check_plot(path)
