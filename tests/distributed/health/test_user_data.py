"""Baselines and logs live in the user's data folder, and those that version 1 left in the cache are moved there."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from edgefuse.cli.app import app
from edgefuse.core import settings
from edgefuse.distributed.health import store
from tests.distributed.scripts import Script
from tests.distributed.workers import on_workers

CACHE = Path(__file__).parents[1] / "version_1/cache"
WORKERS = ["node:0", "node:1"]


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("health/*/*")}


def fill_the_cache():
    shutil.copytree(CACHE, settings.cache_dir(), dirs_exist_ok=True)


def trains():
    Script(None).run(1)


def test_a_job_moves_the_old_files_and_leaves_nothing_in_the_cache():
    fill_the_cache()
    on_workers(2, trains)
    assert not (settings.cache_dir() / "health").exists()
    moved = contents(settings.data_dir())
    assert contents(CACHE).items() < moved.items()
    assert {path.name for path in moved.keys() - contents(CACHE).keys()} == {"baseline.json", "events.jsonl"}
    assert len(store.baseline(store.folder_for(WORKERS))["links"]) == 2


def test_the_report_finds_a_log_that_was_in_the_cache(tmp_path):
    fill_the_cache()
    output = CliRunner().invoke(app, ["health", "report", "--plot", str(tmp_path / "plot.png")]).output
    assert f"in {settings.data_dir()}" in output


@pytest.mark.parametrize("is_provisional", [False, True])
def test_files_in_both_places_are_all_kept(is_provisional):
    folder = store.folder_for(WORKERS)
    old = {path.name: content for path, content in contents(CACHE).items()}
    store.save_baseline(
        folder, json.loads(old["baseline.json"]) | {"time": 5.0, "is_provisional": is_provisional}
    )
    new = (folder / "baseline.json").read_bytes()
    (folder / "events.jsonl").write_bytes(b"newer\n")
    for _ in range(2):  # as after a move that was interrupted
        fill_the_cache()
        store.default_root()
    kept = [path.read_bytes() for path in (folder / "baseline.json", *folder.glob("replaced-*"))]
    assert kept == ([old["baseline.json"], new] if is_provisional else [new, old["baseline.json"]])
    assert (folder / "events.jsonl").read_bytes() == old["events.jsonl"] + b"newer\n"


def test_files_that_cannot_be_moved_stay_in_use():
    fill_the_cache()
    settings.data_dir().touch()
    with pytest.warns(RuntimeWarning, match="Set EDGEFUSE_DATA_DIR"):
        assert store.baseline(store.folder_for(WORKERS))
    assert contents(settings.cache_dir()) == contents(CACHE)


@pytest.mark.filterwarnings("error")
def test_another_worker_moves_the_files_while_this_one_lists_them(monkeypatch):
    def after_the_other_has_moved(folder):
        monkeypatch.setattr(os, "scandir", scandir)
        store.default_root()
        return scandir(folder)

    fill_the_cache()
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", after_the_other_has_moved)
    assert store.default_root() == settings.data_dir() / "health"
    assert contents(settings.data_dir()) == contents(CACHE)


def test_one_folder_may_be_both(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_DATA_DIR", str(settings.cache_dir()))
    fill_the_cache()
    store.default_root()
    assert contents(settings.cache_dir()) == contents(CACHE)
