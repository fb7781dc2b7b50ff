"""The registry of fast paths. Each file in `layers/` adds one, and `layer_calls.py` finds it by the layer's class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from edgefuse.ir.break_even import ANY_MESSAGE, BreakEven, SizeRange


class Outcome(NamedTuple):
    result: Any  # what the layer's `forward` returns
    method: str  # what ran, for the report


@dataclass(frozen=True)
class FastPath:
    run: Callable[..., Outcome]
    break_even: BreakEven
    may_defer: bool
    edge_width: Callable[[Any], int] | None
    projects_first: bool


@dataclass(frozen=True)
class StagedPath:
    run: Callable[..., Outcome]
    sizes: SizeRange


FAST_PATHS: dict[Any, FastPath] = {}
STAGED_PATHS: dict[Any, StagedPath] = {}

_Run = TypeVar("_Run", bound=Callable[..., Outcome])


def fast_path(
    kind: type,
    break_even: BreakEven = ANY_MESSAGE,
    may_defer: bool = False,
    edge_width: Callable[[Any], int] | None = None,
    projects_first: bool = False,
) -> Callable[[_Run], _Run]:
    """Registers a function that takes a layer of exactly this class, and then the arguments of its `forward`.

    It may raise `Unsupported` to let the layer's own code run, but only before it has had an effect that stock's
    code would not have. With `may_defer`, its features may be lazy tensors, so that only the rows that the program
    reads are computed. Where stock's edge tensors are not as wide as the layer's input or output, `edge_width`
    gives their width for the size rule. With `projects_first`, they are as wide as its output.
    """

    def register(run: _Run) -> _Run:
        FAST_PATHS[kind] = FastPath(run, break_even, may_defer, edge_width, projects_first)
        return run

    return register


def staged_path(kind: type, sizes: SizeRange) -> Callable[[_Run], _Run]:
    """Registers a function like a fast path's, which replays stage graphs and so prepares no graph.

    It is tried first, in an eager call of these sizes whose first two arguments are a float32 matrix on the CPU, which
    may be lazy, and a plain `edge_index`. If it raises `Unsupported`, the call goes on as if there were none.
    """

    def register(run: _Run) -> _Run:
        STAGED_PATHS[kind] = StagedPath(run, sizes)
        return run

    return register
