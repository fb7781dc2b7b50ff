"""An exception as plain data, so that all workers can raise one of the same class and take the same `except` branch."""

from collections.abc import Iterator
from typing import Any

_LONGEST_TEXT = 500


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def described(error: BaseException) -> list[Any]:
    return [
        [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
        str(error)[:_LONGEST_TEXT],
    ]


def _kinds(root: type[Exception]) -> Iterator[type[Exception]]:
    yield root
    for kind in root.__subclasses__():
        yield from _kinds(kind)


def rebuilt(names: list[str], text: str) -> Exception:
    """Of the nearest class that exists here and can be made from a text."""
    known = {_name(kind): kind for kind in _kinds(Exception)}
    for kind in filter(None, map(known.get, names)):
        for make in (kind, lambda text, kind=kind: kind.__new__(kind, text)):
            try:
                str(error := make(text))
            except Exception:
                continue
            return error
    return RuntimeError(text)
