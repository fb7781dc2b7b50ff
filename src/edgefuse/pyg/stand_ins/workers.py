"""Gives the stand-ins to a process that is not patched yet: a script under `edgefuse run`, or a spawned worker.

It imports neither torch nor PyG until the program does.
"""

import importlib
from contextlib import ExitStack

from edgefuse.core import spawned, stand_ins
from edgefuse.core.imports import after_import


def offer_stand_ins(undo: ExitStack) -> None:
    """To this process, and to those that it spawns."""
    stand_ins.install(undo, before=lambda: importlib.import_module("torch_geometric"))
    spawned.run_at_start(undo, f"{__name__}:start")


def start() -> None:
    """A spawned worker's layers run stock, but it may be sent a `SparseTensor` or run a transform such as KNNGraph."""

    def extend_pyg() -> None:
        from edgefuse.pyg.stand_ins import availability, geometry, sparse_tensors

        availability.install(ExitStack())
        geometry.install(ExitStack())
        sparse_tensors.install(ExitStack())

    offer_stand_ins(ExitStack())
    after_import(("torch_geometric",), extend_pyg)
