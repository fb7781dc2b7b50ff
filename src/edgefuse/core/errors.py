"""The exceptions and the warning that edgefuse raises."""

import warnings


class GraphError(IndexError, ValueError):
    """The indices given do not describe a graph. PyG raises either base class for that."""


class CompileError(RuntimeError):
    """A kernel could not be generated for this machine."""


class EdgefuseWarning(RuntimeWarning):
    """edgefuse carries on with right results, but not at full speed."""


_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"edgefuse: {message}", EdgefuseWarning, stacklevel=3)
