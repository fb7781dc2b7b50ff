"""The other end of a transfer through shared memory. It runs as a script, on the standard library alone."""

import mmap
import os
import sys


def _serve(path: str) -> None:
    with open(path, "r+b") as file:
        shared = memoryview(mmap.mmap(file.fileno(), 0))
    own = memoryview(bytearray(len(shared)))
    while request := os.read(0, 8):
        size = int.from_bytes(request, "little", signed=True)
        if size > 0:
            own[:size] = shared[:size]
        else:
            shared[:-size] = own[:-size]
        os.write(1, b".")


if __name__ == "__main__":
    _serve(sys.argv[1])
