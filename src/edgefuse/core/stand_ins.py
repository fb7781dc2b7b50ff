"""Answers `import torch_scatter`, `torch_sparse` and `torch_cluster` where the real package does not import.

`patch()` and `edgefuse run` install the finder. The latter does so before torch is imported, so this imports little.
"""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from edgefuse.core import optional_imports
from edgefuse.core.errors import warn_once

# The originals' submodules. Each offers the names of our module of the same name, if any, and those of our package.
_SUBMODULES = {
    "torch_scatter": "scatter segment_csr segment_coo utils "
    "composite composite.logsumexp composite.softmax composite.std",
    "torch_sparse": "add bandwidth cat coalesce convert diag eye index_select masked_select matmul metis mul narrow "
    "permute reduce rw saint sample select spadd spmm spspmm storage tensor transpose utils",
    "torch_cluster": "fps graclus grid knn nearest radius rw sampler",
}
_ONLY_BY_NAME = {"broadcast"}  # which the original's `import *` does not give
_this_thread = threading.local()


class _Finder:
    """Both finder and loader."""

    def __init__(self, before: Callable[[], object]) -> None:
        self._before = before

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name not in _SUBMODULES or getattr(_this_thread, "wants_real", False) or _pyg_is_importing():
            if name != package and is_stand_in(sys.modules.get(package)):
                raise ModuleNotFoundError(
                    f"edgefuse's stand-in for {package} has no module {name}", name=name
                )
            return None
        if optional_imports.is_optional():
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """The import statement gives whatever this leaves in `sys.modules`."""
        name = placeholder.__name__
        del sys.modules[name]
        if not _import_real(name):
            self._before()
            _register(name)


def install(undo: ExitStack, before: Callable[[], object]) -> None:
    """`before` runs ahead of a stand-in's import. It imports PyG, which must not see the stand-in."""
    finder = _Finder(before)
    sys.meta_path.insert(0, finder)
    undo.callback(_uninstall, finder)


def is_stand_in(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "origin", None) == __name__


def _uninstall(finder: _Finder) -> None:
    if finder in sys.meta_path:
        sys.meta_path.remove(finder)
    if not any(isinstance(other, _Finder) for other in sys.meta_path):
        _withdraw()


def _withdraw() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _SUBMODULES]
    return {name: sys.modules.pop(name) for name in names if is_stand_in(sys.modules[name])}


def _pyg_is_importing() -> bool:
    """That module sets PyG's WITH_* flags, and `Adj` is among its last names."""
    flags = sys.modules.get("torch_geometric.typing")
    return flags is not None and not hasattr(flags, "Adj")


@contextmanager
def _only_real_packages() -> Iterator[None]:
    """The real torch_sparse imports torch_scatter, and cannot run on our stand-in for it."""
    hidden = _withdraw()
    _this_thread.wants_real = True
    try:
        yield
    finally:
        _this_thread.wants_real = False
        sys.modules.update(hidden)


def _import_real(name: str) -> bool:
    with _only_real_packages():
        if importlib.util.find_spec(name) is None:
            return False
        try:
            importlib.import_module(name)
        except Exception as error:  # a build for another torch raises OSError or RuntimeError
            for leftover in [each for each in list(sys.modules) if each.startswith(f"{name}.")]:
                del sys.modules[leftover]
            warn_once(name, f"{name} is installed but does not import, so its stand-in is used: {error}")
            return False
    return True


def _register(name: str) -> None:
    """All submodules at once. Importing one later would put it in the place of the function with its name."""
    ours = importlib.import_module(f"edgefuse.extensions.{name.removeprefix('torch_')}")
    modules = {name: _module(name, ours)}
    vars(modules[name])["__all__"] = sorted(exports(ours).keys() - _ONLY_BY_NAME)
    for path in _SUBMODULES[name].split():
        namesake = sys.modules.get(f"{ours.__name__}.{path}")
        module = modules[f"{name}.{path}"] = _module(f"{name}.{path}", ours, namesake)
        parent, _, child = module.__name__.rpartition(".")
        vars(modules[parent]).setdefault(child, module)
    sys.modules.update(modules)


def exports(source: ModuleType) -> dict[str, Any]:
    """The public functions and classes of edgefuse's that `source` holds."""
    return {
        name: value
        for name, value in vars(source).items()
        if callable(value) and str(getattr(value, "__module__", "")).startswith("edgefuse.")
        if not name.startswith("_") or name.endswith("__")
    }


def _module(name: str, package: ModuleType, namesake: ModuleType | None = None) -> ModuleType:
    """The exports of `namesake` go before those of `package`."""

    def not_covered(key: str) -> Any:
        raise AttributeError(f"edgefuse's stand-in for {name.partition('.')[0]} does not cover {name}.{key}")

    module = importlib.util.module_from_spec(ModuleSpec(name, None, origin=__name__, is_package=True))
    vars(module).update(exports(package) | exports(namesake or package))
    vars(module).update(__getattr__=not_covered, __doc__=package.__doc__, __version__=package.__version__)
    return module
