"""Files that are written whole or not at all, and small versioned JSON records."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

_LARGEST_RECORD = 1 << 20


def replace(path: Path, data: bytes, durable: bool = False) -> None:
    """By rename, so that a reader sees the old content or the new; if `durable`, even after a power cut."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(
                error.errno, error.strerror, str(path)
            ) from None  # which names the file that was meant
        raise


def write_record(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    """Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(path, (json.dumps({"format": kind, "version": version, **body}, indent=2) + "\n").encode())


def read_record(path: Path, kind: str, version: int) -> dict[str, Any] | None:
    """The record at `path`, or None if it is missing, damaged, or of another kind or version."""
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_RECORD:
            return None
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if isinstance(record, dict) and record.get("format") == kind and record.get("version") == version:
        return record
    return None
