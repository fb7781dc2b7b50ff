"""Replaces an attribute of another package's module or class, in a way that `unpatch()` can undo."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


def override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Closing `undo` puts back what was there, unless someone has replaced `value` in the meantime."""
    before = vars(owner).get(name, _ABSENT)

    def restore() -> None:
        if vars(owner).get(name) is not value:
            return
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    setattr(owner, name, value)
    undo.callback(restore)


def wrap(undo: ExitStack, owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """`ours` gets the function that it replaces, then the arguments. A wrapper that outlives `undo` runs stock."""
    stock = getattr(owner, name)
    active = [True]
    undo.callback(active.clear)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs) if active else stock(*args, **kwargs)

    override(undo, owner, name, wrapper)
