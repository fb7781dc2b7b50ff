"""Keeps LLVM's library out of the process's resident memory between compiles.

Loading it and compiling touch 70 MB of the file. The pages stay in the system's file cache, and return when used.
"""

import ctypes
import functools
import mmap
import re
import sys
from pathlib import Path

# Read-only mappings that hold nothing but the file's own bytes. One with relocations has anonymous pages.
_CLEAN = re.compile(
    rb"^([0-9a-f]+)-([0-9a-f]+) r-.p .*/libllvmlite\.so\n"
    rb"(?:(?!Anonymous:).*\n)*Anonymous: +0 kB\n(?:(?!Swap:).*\n)*Swap: +0 kB",
    re.MULTILINE,
)

touched = True  # since the last release


@functools.cache
def _clean_spans() -> list[tuple[int, int]]:
    try:
        mappings = Path("/proc/self/smaps").read_bytes() if sys.platform == "linux" else b""
    except OSError:
        return []
    return [(int(start, 16), int(end, 16)) for start, end in _CLEAN.findall(mappings)]


def release() -> None:
    """The next compile then takes about 5 ms longer."""
    global touched
    if not touched:
        return
    touched = False
    for start, end in _clean_spans():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
