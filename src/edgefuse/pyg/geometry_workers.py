"""Gives the geometric ops to a spawned worker, whose data set may run a transform such as KNNGraph.

It imports neither torch nor PyG until the worker does.
"""

from contextlib import ExitStack

from edgefuse.core.imports import after_import


def start() -> None:
    after_import(("torch_geometric",), _install)


def _install() -> None:
    from edgefuse.pyg import geometry

    geometry.install(ExitStack())
