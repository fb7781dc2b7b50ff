import json

import pytest
from typer.testing import CliRunner

from edgefuse.cli.regress import app
from edgefuse.regress import control


@pytest.fixture
def regress(monkeypatch, tmp_path):
    """The command, with a control that always takes the same time. With --json it gives the result too."""
    monkeypatch.setattr(control, "measure", lambda: {"control": 0.05, "busy": 0.0})
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        done.found = json.loads(done.stdout) if "--json" in arguments and done.exit_code != 2 else None
        return done

    return run
