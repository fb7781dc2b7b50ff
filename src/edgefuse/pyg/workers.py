"""Gives the stand-ins to a process that is not patched yet: a script under `edgefuse run`, or a spawned worker.

It imports neither torch nor PyG until the program does.
"""

import importlib
from contextlib import ExitStack

from edgefuse.core import stand_ins
from edgefuse.core.imports import after_import


def offer_stand_ins() -> None:
    stand_ins.install(ExitStack(), before=lambda: importlib.import_module("torch_geometric"))


def start() -> None:
    """A spawned worker's layers run stock, but its PyG must know the `SparseTensor`s that it is sent."""

    def accept_sparse_tensors() -> None:
        from edgefuse.pyg import sparse_tensors

        sparse_tensors.install(ExitStack())

    offer_stand_ins()
    after_import(("torch_geometric",), accept_sparse_tensors)
