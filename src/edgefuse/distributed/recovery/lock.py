"""Keeps a second live job out of a checkpoint folder.

Each worker locks a file of its own, so the workers of one job can share a disk, and the folder stays locked while
any of them lives. The operating system releases the lock of a process that dies.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from edgefuse.core import files

_ENTRY_SECONDS = 60
_MODE = 0o666  # the folder's own permissions decide who may use it


@contextlib.contextmanager
def claimed(folder: Path, job_id: str, rank: int) -> Iterator[None]:
    """Raises RuntimeError if another job has the folder, and OSError if it cannot be written."""
    process = os.getpid()
    path = folder / f".job-{job_id}-{rank}-{process}@{socket.gethostname()}.lock"
    own = FileLock(path, timeout=0, mode=_MODE, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # One at a time, so that of two jobs that start at once, one wins.
        with FileLock(folder / ".entry.lock", _ENTRY_SECONDS, _MODE):
            for other in folder.glob(".job-*-*-*@*.lock"):
                if not other.name.startswith(f".job-{job_id}-"):
                    _remove_if_stale(other)
            files.replace(path, b"held by a running job\n", durable=True)  # as a checkpoint is written
            own.acquire()
    except OSError as error:
        raise (type(error) if error.errno else OSError)(
            f"cannot write checkpoints to {folder}: {error}; make it a folder that can be written, or choose another"
        ) from None
    try:
        yield
    finally:
        if os.getpid() == process:  # a forked child must not free its parent's folder
            own.release()
            with contextlib.suppress(OSError):
                path.unlink()


def _remove_if_stale(path: Path) -> None:
    try:
        with FileLock(path, timeout=0):
            pass
    except Timeout:
        process, _, host = path.stem.split("-", 3)[3].partition("@")
        is_here = (process, host) == (str(os.getpid()), socket.gethostname())
        holder, fix = ("this process", "close") if is_here else (f"process {process} on {host}", "end")
        raise RuntimeError(
            f"the checkpoint folder {path.parent} is in use by another job, in {holder}; "
            f"{fix} that job first, or give this one a folder of its own"
        ) from None
    path.unlink(missing_ok=True)
