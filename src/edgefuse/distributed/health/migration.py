"""Moves baselines and logs from the cache, where the first release kept them, to the user's data folder.

Nothing is deleted until all is copied, and a move that was interrupted can be made again.
"""

import contextlib
import json
from pathlib import Path

import xxhash
from filelock import FileLock

from edgefuse.core import files

_FOLDERS = "[0-9a-f]" * 16  # each is named by a hash of its workers' names
_FILES = ("baseline.json", "events.jsonl", "run-*.json", "replaced-*.json")
_LOCK_SECONDS = 60


def move(old_root: Path, new_root: Path) -> None:
    """Raises OSError, and then leaves `old_root` whole."""
    if not _has_files(old_root) or old_root.resolve() == new_root.resolve():
        return
    new_root.mkdir(parents=True, exist_ok=True)
    with FileLock(new_root / ".lock", timeout=_LOCK_SECONDS):  # all of a job's workers come here at once
        found = _files_in(old_root)
        for path in found:
            _merge(path.read_bytes(), new_root / path.relative_to(old_root))
        with contextlib.suppress(OSError):  # a cache may be read-only, and its folders may hold other files
            for path in found:
                path.unlink()
            for folder in [*{path.parent for path in found}, old_root]:
                folder.rmdir()


def _has_files(root: Path) -> bool:
    try:
        return bool(_files_in(root))
    except FileNotFoundError:  # another worker has copied them all, and is removing the folders
        return False


def _files_in(root: Path) -> list[Path]:
    return [path for name in _FILES for path in root.glob(f"{_FOLDERS}/{name}")]


def _merge(content: bytes, target: Path) -> None:
    """Where both folders have a file of this name, both contents are kept."""
    target.parent.mkdir(exist_ok=True)
    present = target.read_bytes() if target.exists() else None
    if present == content:
        return
    if present is None:
        files.replace(target, content, durable=True)
    elif target.suffix == ".jsonl":
        known = set(present.splitlines())
        if missing := [line for line in content.splitlines() if line not in known]:
            files.replace(target, b"\n".join(missing) + b"\n" + present, durable=True)
    elif _is_provisional(present) and not _is_provisional(content):
        _set_aside(present, target.parent)
        files.replace(target, content, durable=True)
    else:
        _set_aside(content, target.parent)


def _set_aside(content: bytes, folder: Path) -> None:
    files.replace(folder / f"replaced-{xxhash.xxh3_64_hexdigest(content)}.json", content, durable=True)


def _is_provisional(content: bytes) -> bool:
    try:
        return bool(json.loads(content)["is_provisional"])
    except (ValueError, KeyError, TypeError):
        return False
