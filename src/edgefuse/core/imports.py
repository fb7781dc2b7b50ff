"""Act at the moment that a program imports a package.

Scripts set variables such as OMP_NUM_THREADS before their imports, so torch must not be loaded ahead of them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    """Runs the body of each of these modules within a context."""

    def __init__(self, names: tuple[str, ...], context: Callable[[], AbstractContextManager[None]]) -> None:
        self._names = names
        self._context = context

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or self._names[0] in sys.modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # which may hold another of this kind
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_in_context(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            with self._context():
                execute(module)

        loader.exec_module = execute_in_context
        return spec


def during_import(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    sys.meta_path.insert(0, _Finder((name,), context))


def after_import(names: tuple[str, ...], action: Callable[[], object]) -> None:
    """Once any of `names` is imported. If the first imports another on its way, this waits until it is whole."""

    @contextlib.contextmanager
    def then_act() -> Iterator[None]:
        yield
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
            action()

    finder = _Finder(names, then_act)
    if names[0] in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
