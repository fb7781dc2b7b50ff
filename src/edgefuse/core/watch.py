"""The points at which the profiler, `freeze` and a sharded job see our own kernels, which bypass torch's dispatcher."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

# Called with a point's label, its function and the arguments. It returns the function's result.
observer: Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] | None = None
# The executor that records a plan, while `freeze` runs.
recorder: ContextVar[Any] = ContextVar("edgefuse recorder", default=None)
# The sharded jobs that are open. Their rules work on each worker's own rows, which must be real tensors.
sharded_jobs: set[object] = set()
# Each is called with the task, the graph, the tensors and the result of every program that the CPU back end runs.
after_kernel: list[Callable[..., None]] = []


@contextmanager
def auditing(check: Callable[..., None]) -> Iterator[None]:
    after_kernel.append(check)
    try:
        yield
    finally:
        after_kernel.remove(check)


def point(label: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def watched(*args: P.args, **kwargs: P.kwargs) -> R:
            return function(*args, **kwargs) if observer is None else observer(label, function, args, kwargs)

        return watched

    return decorate
