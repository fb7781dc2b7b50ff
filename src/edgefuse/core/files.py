"""Atomic file writes, used for everything that edgefuse stores."""

import contextlib
import os
import uuid
from pathlib import Path


def replace(path: Path, data: bytes, durable: bool = False) -> None:
    """Writes by rename, so a reader sees the old content or the new. `durable` syncs it to the disk first."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:
            # Name the file that the caller asked for, not the temporary one.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
