"""Undoes what a script writes during the check, so that each run starts alike and no checkpoint of the user's is lost.

The script's process lists each change before it makes it, with a copy of what was there. The check's own process
undoes them, so that happens after a crash too. Caches and the files of data sets stay.
"""

import builtins
import contextlib
import filecmp
import functools
import io
import json
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from edgefuse.core import call_sites, settings

_JOURNAL = "changes.jsonl"
_CREATED = "created"
_SAVED = "saved"
_MOVED = "moved"  # a folder
_REMOVED = "removed"  # an empty folder
_KEPT = "kept"
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# What is written under these is downloaded or processed once, and would be slow to make again for each run.
_DATA_SET_MODULES = (
    *("torch_geometric.data.dataset.", "torch_geometric.data.download.", "torch_geometric.data.extract."),
    *("torch_geometric.datasets.", "ogb.", "torchvision.datasets.", "urllib.", "huggingface_hub."),
)
# These keep caches, or lock files, that other processes may be using.
_CACHING_MODULES = ("torch._inductor.", "torch._dynamo.", "torch_geometric.template.", "filelock.")


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[str] = set()
        self._this_thread = threading.local()
        caches = (folder.parent, settings.cache_dir(), platformdirs.user_cache_dir(), "/proc", "/sys")
        self._ignored = tuple(os.path.join(os.path.realpath(each), "") for each in caches)

    def install(self) -> None:
        builtins.open = io.open = self._preceded(io.open, self._open)
        os.open = self._preceded(os.open, self._open_descriptor)
        os.mkdir = self._preceded(os.mkdir, self._make_folder)
        os.rmdir = self._preceded(os.rmdir, self._remove_folder)
        for name in ("remove", "unlink"):
            setattr(os, name, self._preceded(getattr(os, name), self._remove))
        for name in ("rename", "replace", "link", "symlink"):
            note = self._rename if name.startswith("re") else self._link
            setattr(os, name, self._preceded(getattr(os, name), note))

    def watch_torch(self) -> None:
        """It writes from C++."""
        torch = sys.modules["torch"]
        torch.save = self._preceded(torch.save, self._save)  # type: ignore[attr-defined]
        torch.jit.save = self._preceded(torch.jit.save, self._save)

    def _preceded(self, function: Callable[..., Any], note: Callable[..., None]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not getattr(self._this_thread, "is_noting", False):
                self._this_thread.is_noting = True
                try:
                    with contextlib.suppress(TypeError, ValueError):  # the function raises its own error
                        note(*args, **kwargs)
                finally:
                    self._this_thread.is_noting = False
            return function(*args, **kwargs)

        # A partial, like a built-in function, does not become a method in a class.
        return functools.update_wrapper(functools.partial(call), function)

    def _open(self, file: Any, mode: str = "r", *_: Any, **__: Any) -> None:
        if not set(mode).isdisjoint("wax+"):
            self._change(os.path.realpath(file))

    def _open_descriptor(self, path: Any, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> None:
        if flags & _WRITING_FLAGS:
            self._change(os.path.realpath(_located(path, dir_fd)))

    def _save(self, saved: Any = None, f: Any = None, *_: Any, **__: Any) -> None:
        self._change(os.path.realpath(f))

    def _make_folder(self, path: Any, mode: int = 0, *, dir_fd: int | None = None) -> None:
        self._change(_located(path, dir_fd))

    def _remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._change(_located(path, dir_fd))

    def _remove_folder(self, path: Any, *, dir_fd: int | None = None) -> None:
        if os.path.isdir(path := _located(path, dir_fd)) and self._is_undone(path):
            self._append(_REMOVED, path)

    def _link(self, src: Any, dst: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
        self._change(_located(dst, dir_fd))

    def _rename(
        self, src: Any, dst: Any, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source = _located(src, src_dir_fd)
        target = _located(dst, dst_dir_fd)
        if not os.path.isdir(source) or os.path.islink(source):
            self._change(source)
            self._change(target)
        elif self._is_undone(source):
            self._append(_MOVED, source, target)
            self._seen.clear()

    def _change(self, path: str | bytes) -> None:
        path = os.fsdecode(path)
        exists = os.path.lexists(path)
        if path in self._seen or (exists and not (os.path.isfile(path) or os.path.islink(path))):
            return
        if not self._is_undone(path):
            return
        if exists:
            copy = self._folder / uuid.uuid4().hex
            shutil.copy2(path, copy, follow_symlinks=False)
            self._append(_SAVED, path, str(copy))
        else:
            self._append(_CREATED, path)
        self._seen.add(path)

    def _is_undone(self, path: str) -> bool:
        if os.path.join(path, "").startswith(self._ignored) or "__pycache__" in path:
            return False
        modules = [f"{site.module}." for site in call_sites.call_stack()]
        if any(module.startswith(_DATA_SET_MODULES) for module in modules):
            if not os.path.lexists(path):
                self._append(_KEPT, path)
            return False
        return not any(module.startswith(_CACHING_MODULES) for module in modules)

    def _append(self, action: str, path: str, other: str = "") -> None:
        with (self._folder / _JOURNAL).open("a", encoding="utf-8") as file:
            file.write(json.dumps([action, path, other]) + "\n")


def _located(path: Any, folder_descriptor: int | None) -> str:
    """An absolute path, in which only the last part may be a link."""
    path = os.fsdecode(path)
    if folder_descriptor is not None:
        path = os.path.join(f"/proc/self/fd/{folder_descriptor}", path)
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    return os.path.join(os.path.realpath(folder), name)


def undo(folder: Path) -> int:
    """Returns how many new files and folders of data sets it has kept. Raises OSError if a file is not put back."""
    journal = folder / _JOURNAL
    lines = journal.read_text("utf-8").splitlines(keepends=True) if journal.exists() else []
    changes = [
        json.loads(line) for line in lines if line.endswith("\n")
    ]  # a kill may have cut the last short
    failures = []
    for action, path, other in reversed(changes):
        try:
            _undo(action, path, other)
        except OSError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return sum(action == _KEPT for action, _, _ in changes)


def _undo(action: str, path: str, other: str) -> None:
    if action == _CREATED:
        with contextlib.suppress(OSError):  # it is gone already, or is a folder with a data set in it
            (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)
    elif action == _REMOVED:
        os.makedirs(path, exist_ok=True)
    elif action == _MOVED and os.path.isdir(other) and not os.path.lexists(path):
        os.rename(other, path)
    elif action == _SAVED and not _is_unchanged(path, other):
        if os.path.lexists(path) and (os.path.islink(path) or os.path.islink(other)):
            os.remove(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copy2(other, path, follow_symlinks=False)


def _is_unchanged(path: str, copy: str) -> bool:
    """As when the script was refused the file, which could then not be written back either."""
    are_files = all(os.path.isfile(each) and not os.path.islink(each) for each in (path, copy))
    is_as_old = are_files and os.stat(path).st_mtime_ns == os.stat(copy).st_mtime_ns
    return is_as_old and filecmp.cmp(path, copy, shallow=False)
