"""The exceptions and warnings of a sharded job, and how an exception travels to other workers.

An exception is sent as plain data, so that all workers raise one of the same class and take the same `except` branch.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from edgefuse.distributed.faults import Reason

_MAX_MESSAGE_CHARS = 500


class Stopped(ConnectionError):
    """Training cannot go on in this process."""


class WeightsDiffer(RuntimeError):
    """No majority can say whose weights are right, so none may be saved."""


class Retry(BaseException):
    """Abandons a call until there is a new membership view. Not an Exception, so no closure catches it."""

    def __init__(self, reasons: list[Reason]) -> None:
        self.reasons = reasons


class PeerError(BaseException):
    """Carries another worker's exception out of the closure."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def say(message: str) -> None:
    sys.stderr.write(f"edgefuse: {message}\n")


def warn(message: str, stacklevel: int = 2) -> None:
    """`stacklevel` counts from the caller."""
    warnings.warn(f"edgefuse: {message}", RuntimeWarning, stacklevel=stacklevel + 1)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def described(error: BaseException) -> list[Any]:
    """The names of its classes and its message, which are the arguments of `rebuilt`."""
    classes = [_name(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    return [classes, str(error)[:_MAX_MESSAGE_CHARS]]


def _kinds(root: type[Exception]) -> Iterator[type[Exception]]:
    yield root
    for kind in root.__subclasses__():
        yield from _kinds(kind)


def rebuilt(names: list[str], text: str) -> Exception:
    """An exception of the nearest class that exists here and can be made from a message."""
    known = {_name(kind): kind for kind in _kinds(Exception)}
    for kind in filter(None, map(known.get, names)):
        for make in (kind, lambda text, kind=kind: kind.__new__(kind, text)):
            try:
                str(error := make(text))
            except Exception:
                continue
            return error
    return RuntimeError(text)
