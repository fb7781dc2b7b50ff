"""A tensor with the shape of the whole, of which this worker holds some rows.

A plain tensor is the same on every worker. Torch functions reach `rules.call` above autograd and run on the local
rows, so backward needs no rules, and a function without one is refused.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.call_sites import call_site
from edgefuse.distributed.tensor.spaces import Space, name_of
from edgefuse.frontend.entry import realise
from edgefuse.frontend.originals import original
from edgefuse.graph.content import fingerprint
from edgefuse.runtime.eager import Executor
from edgefuse.runtime.torch_state import version

_OURS = tuple(
    path + os.sep
    for path in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
)


MADE = "made "  # begins the token of a tensor that was filled or counted, whose space is only a guess


class CannotShard(NotImplementedError):
    """The model does something that the workers cannot do together."""


def refuse(what: str, why: str) -> NoReturn:
    site = call_site(skip=_OURS)
    place = "" if site is None else f" at {site.file}:{site.line}"
    raise CannotShard(f"this model cannot be sharded: {what}{place} {why}")


class Sharded(Tensor):
    executor: ClassVar[Executor]  # set in `executor.py`, which builds on this module
    function: ClassVar[Callable[..., Any]]

    space: Space
    axis: int  # the dimension that is spread
    _local: Tensor
    _shape: torch.Size
    _token: tuple[str, int] | None
    # A narrower tensor, and how to make these rows from its rows. Each holds while its version does.
    _origin: tuple[Sharded, Callable[[Tensor], Tensor], tuple[int, int]] | None

    def __new__(cls, local: Tensor, space: Space, axis: int = 0) -> Sharded:
        shape = list(local.shape)
        assert shape[axis] == space.rows, (shape, axis, space.rows)
        shape[axis] = space.size
        # To autograd the wrapper always needs a gradient, so that `local` sees any Function that it went through.
        self = internals.make_wrapper_subclass(
            cls, shape, dtype=local.dtype, device=local.device, requires_grad=local.is_floating_point()
        )
        self._local, self.space, self.axis, self._shape = local, space, axis, torch.Size(shape)
        self._token = self._origin = None
        space.world.note(space)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.function(original(function), args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refuse(str(op), "was reached from compiled code or an extension, which sees no other worker's rows")

    @property
    def local(self) -> Tensor:
        if not (self.space.world.is_current and self.space.world.group.is_open):
            raise RuntimeError(
                "this tensor was kept from a closure, and its rows lie on several workers; return it from "
                "job.evaluate, alone or in a list, tuple or dict, to get it whole"
            )
        with internals.without_torch_functions():
            node = Tensor.grad_fn.__get__(self)  # type: ignore[union-attr]
        if node is not None:  # only a Function bypasses the rules
            refuse(
                f"the result of {node.name()}, used",
                "comes from an autograd.Function, whose backward is unknown (a checkpoint needs use_reentrant=False)",
            )
        return self._local

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._shape

    def dim(self) -> int:
        return len(self._shape)

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Any:
        return iter(self.unbind())

    @property
    def token(self) -> str | None:
        """Names a value that follows from the job's data alone, and so is the same at every step."""
        if self._token is None or self._local.is_inference() or self._local.requires_grad:
            return None
        return self._token[0] if self._token[1] == self._local._version else None

    @property
    def is_made(self) -> bool:
        return (self.token or "").startswith(MADE)

    def named(self, token: str | None) -> Sharded:
        self._token = None if token is None else (token, version(self._local))
        return self

    def content(self) -> str:
        """Equal on all workers, and for equal tensors."""
        world = self.space.world

        def agree() -> str:
            own = name_of(fingerprint(realise(self.local).detach().cpu().reshape(-1).contiguous()))
            return name_of(world.group.share(own), self.space.name, self.axis, self.shape)

        return world.once(("content", self.token), agree) if self.token else agree()

    def made_from(self, origin: Sharded, make: Callable[[Tensor], Tensor]) -> None:
        if not (self._local.is_inference() or origin._local.is_inference()):
            self._origin = (origin, make, (origin._local._version, self._local._version))

    @property
    def origin(self) -> tuple[Sharded, Callable[[Tensor], Tensor]] | None:
        if self._origin is None or self._origin[2] != (self._origin[0]._local._version, self._local._version):
            return None
        return self._origin[:2]
