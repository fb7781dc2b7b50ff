"""Lets a program past a check such as `if not WITH_PYG_LIB: quit(...)`, since the patch supplies what it asks for.

These flags of PyG's also choose between implementations, so they stay off for PyG and for any other use.
"""

from contextlib import ExitStack
from types import ModuleType

import torch_geometric.typing

from edgefuse.core import optional_imports
from edgefuse.core.call_sites import call_site

_FLAGS = ("WITH_PYG_LIB", "WITH_TORCH_SCATTER", "WITH_TORCH_SPARSE")
_PACKAGES_GIVEN_REAL_VALUE = ("torch_geometric.", "torch.", "edgefuse.")


class _Flag:
    """A module attribute that reads as True in a file that would only stop if it were False."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: ModuleType | None, kind: type) -> object:
        if module is None:
            return self
        value = vars(module)[self._name]
        reader = call_site(skip=(__file__,))
        if value or reader is None or reader.module.startswith(_PACKAGES_GIVEN_REAL_VALUE):
            return value
        return optional_imports.only_requires(reader.file, self._name)

    def __set__(self, module: ModuleType, value: object) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: ModuleType) -> None:
        del vars(module)[self._name]


_ModuleWithFlags = type("module", (ModuleType,), {name: _Flag(name) for name in _FLAGS})


def install(undo: ExitStack) -> None:
    flags = torch_geometric.typing
    if type(flags) is ModuleType:
        flags.__class__ = _ModuleWithFlags
        undo.callback(setattr, flags, "__class__", ModuleType)
