"""Gives the stand-ins to a process that is not patched yet: a script under `edgefuse run`, or a spawned worker.

It imports neither torch nor PyG until the program does.
"""

import importlib
from contextlib import ExitStack

from edgefuse.core import stand_ins


def start() -> None:
    stand_ins.install(ExitStack(), before=lambda: importlib.import_module("torch_geometric"))
