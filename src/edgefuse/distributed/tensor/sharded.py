"""A tensor with the shape of the whole, of which this worker holds some rows.

A plain tensor is the same on every worker. Torch functions reach `rules.call` above autograd and run on the local
rows, so backward needs no rules, and a function without one is refused.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.call_sites import call_site
from edgefuse.distributed.tensor.row_sharding import Sharding, name_of
from edgefuse.frontend.lazy.entry import to_plain
from edgefuse.frontend.originals import original
from edgefuse.graph.content import fingerprint
from edgefuse.runtime.eager import Executor
from edgefuse.runtime.torch_state import version

T = TypeVar("T")

CROSSES_WORKERS = "would combine rows that lie on different workers"
_OURS = tuple(
    path + os.sep
    for path in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
)


@dataclass(frozen=True)
class StaticKey:
    """Names a value that follows from the job's data alone. It is the same at every step, so its halo is cached."""

    name: str
    is_factory_result: bool = False  # such as `zeros` or `arange`, so its sharding is only a guess

    def derived(self, how: object) -> StaticKey:
        return StaticKey(f"{self.name}.{how}", self.is_factory_result)


class CannotShard(NotImplementedError):
    """The model does something that the workers cannot do together."""


def refuse(what: str, why: str = CROSSES_WORKERS) -> NoReturn:
    site = call_site(skip=_OURS)
    place = "" if site is None else f" at {site.file}:{site.line}"
    raise CannotShard(f"this model cannot be sharded: {what}{place} {why}")


class Sharded(Tensor):
    executor: ClassVar[Executor]  # set in `executor.py`, which builds on this module
    function: ClassVar[Callable[..., Any]]

    sharding: Sharding
    axis: int  # the dimension that is sharded
    _local: Tensor
    _shape: torch.Size
    _static_key: tuple[StaticKey, int] | None  # with the version of `_local` that it is for
    # A narrower tensor, and how to make these rows from its rows. Each holds while its version does.
    _origin: tuple[Sharded, Callable[[Tensor], Tensor], tuple[int, int]] | None

    def __new__(cls, local: Tensor, sharding: Sharding, axis: int = 0) -> Sharded:
        shape = list(local.shape)
        assert shape[axis] == sharding.rows, (shape, axis, sharding.rows)
        shape[axis] = sharding.size
        # To autograd the wrapper always needs a gradient, so that `local` sees any Function that it went through.
        self = internals.make_wrapper_subclass(
            cls, shape, dtype=local.dtype, device=local.device, requires_grad=local.is_floating_point()
        )
        self._local = local
        self.sharding = sharding
        self.axis = axis
        self._shape = torch.Size(shape)
        self._static_key = self._origin = None
        sharding.context.register(sharding)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.function(original(function), args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        refuse(str(op), "was reached from compiled code or an extension, which sees no other worker's rows")

    @property
    def local(self) -> Tensor:
        if not (self.sharding.context.is_current and self.sharding.comm.is_open):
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
    def static_key(self) -> StaticKey | None:
        if self._static_key is None or self._local.is_inference() or self._local.requires_grad:
            return None
        return self._static_key[0] if self._static_key[1] == self._local._version else None

    @property
    def is_factory_result(self) -> bool:
        return (key := self.static_key) is not None and key.is_factory_result

    def with_static_key(self, static_key: StaticKey | None) -> Sharded:
        self._static_key = None if static_key is None else (static_key, version(self._local))
        return self

    def fact(self, name: str, find: Callable[[], T]) -> T:
        """What `find` returns, which is cached if the tensor is static."""
        return self.sharding.context.once((name, self.static_key), find) if self.static_key else find()

    def content(self) -> str:
        """A collective. The hash is equal on all workers, and for equal tensors."""

        def agree() -> str:
            own = name_of(fingerprint(to_plain(self.local).detach().cpu().reshape(-1).contiguous()))
            return name_of(
                self.sharding.comm.all_gather_object(own), self.sharding.name, self.axis, self.shape
            )

        return self.fact("content", agree)

    def set_origin(self, origin: Sharded, make: Callable[[Tensor], Tensor]) -> None:
        if not (self._local.is_inference() or origin._local.is_inference()):
            self._origin = (origin, make, (origin._local._version, self._local._version))

    @property
    def origin(self) -> tuple[Sharded, Callable[[Tensor], Tensor]] | None:
        if self._origin is None or self._origin[2] != (self._origin[0]._local._version, self._local._version):
            return None
        return self._origin[:2]
