"""Pauses Python's garbage collector, for compiling and for the threads that sample the program's stack."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Only a thread that will turn it on again turns it off, so two threads at once cannot leave it off."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
