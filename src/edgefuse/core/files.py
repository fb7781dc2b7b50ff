"""Small versioned JSON records that are written whole or not at all."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

_LARGEST_RECORD = 1 << 20


def write_record(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    """Replace `path` by rename, so that a reader sees the old record or the new one. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps({"format": kind, "version": version, **body}, indent=2) + "\n", "utf-8")
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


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
