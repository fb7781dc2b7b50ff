import builtins
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, InMemoryDataset

from edgefuse.check import rollback

WATCHED = [(builtins, "open"), (io, "open"), (torch, "save"), (torch.jit, "save")]
IN_OS = ("open", "mkdir", "rmdir", "remove", "unlink", "rename", "replace", "link", "symlink")
WATCHED += [(os, name) for name in IN_OS]


def contents():
    return {
        path: (path.is_symlink(), path.read_bytes() if path.is_file() else None) for path in Path().rglob("*")
    }


@pytest.fixture
def run_and_undo(tmp_path, monkeypatch):
    (folder := tmp_path / "check/stock").mkdir(parents=True)
    (tmp_path / "user/old/empty").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "user")
    for name in ("best.pt", "log.txt", "old/a.npy"):
        Path(name).write_text(name)
    os.symlink("best.pt", "latest.pt")

    def run(action):
        with monkeypatch.context() as patch:
            for owner, name in WATCHED:
                patch.setattr(owner, name, getattr(owner, name))  # so that it is put back
            journal = rollback.Journal(folder)
            journal.install()
            journal.watch_torch()
            action()
        return contents(), rollback.undo(folder)

    return run


def append():
    with open("log.txt", "a") as file:
        file.write("more")


ACTIONS = {
    "torch.save": lambda: torch.save(1, "best.pt"),
    "through a link": lambda: torch.save(1, f=Path("latest.pt")),
    "append": append,
    "NumPy": lambda: np.save("old/a", np.ones(3)),
    "new folders": lambda: (os.makedirs("a/b"), Path("a/b/c").write_text("c"), Path("a/d").touch()),
    "atomic write": lambda: (Path("draft").write_text("new"), os.replace("draft", "best.pt")),
    "rotation": lambda: (os.rename("log.txt", "log.1"), append()),
    "new link": lambda: (os.remove("latest.pt"), os.symlink("log.txt", "latest.pt")),
    "rmtree": lambda: (shutil.rmtree("old"), os.mkdir("old"), Path("old/a.npy").write_text("new")),
    "moved folder": lambda: (
        os.rename("old", "older"),
        os.mkdir("old"),
        Path("older/a.npy").write_text("new"),
    ),
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
def test_what_a_script_writes_is_undone(run_and_undo, action):
    before = contents()
    changed, kept = run_and_undo(action)
    assert changed != before
    assert (contents(), kept) == (before, 0)


class Processed(InMemoryDataset):
    processed_file_names = "data.pt"

    def process(self):
        self.save([Data(x=torch.ones(2, 2))], self.processed_paths[0])


def test_a_processed_data_set_stays(run_and_undo):
    changed, kept = run_and_undo(lambda: (os.mkdir("data"), Processed("data", log=False)))
    assert kept and contents() == changed and Path("data/processed/data.pt").exists()
