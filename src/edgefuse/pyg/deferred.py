"""Patch at the moment that a program imports PyG.

Scripts set variables such as OMP_NUM_THREADS before their imports, so torch must not be loaded ahead of them.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TRIGGERS = ("torch_geometric", "torch_sparse")


class _Finder:
    def __init__(self, static_graphs: bool) -> None:
        self._static_graphs = static_graphs

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # PyG imports torch-sparse on its way, and cannot be patched until it is whole.
        if name not in _TRIGGERS or "torch_geometric" in sys.modules:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _patch(self._static_graphs)

        loader.exec_module = execute_and_patch
        return spec


def _patch(static_graphs: bool) -> None:
    from edgefuse.pyg.patching import patch

    patch(static_graphs=static_graphs)


def patch_on_import(static_graphs: bool) -> None:
    if "torch_geometric" in sys.modules:
        _patch(static_graphs)
    else:
        sys.meta_path.insert(0, _Finder(static_graphs))
