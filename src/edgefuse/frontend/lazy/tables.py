"""Snapshots of a program's large tensors that copy nothing, on torch's copy-on-write storage. See `batch_features.py`.

A table and its snapshot share their memory until anyone asks torch for the table's address in order to write, as
`add_`, `.numpy()` and `data_ptr()` do. Torch then moves the table to a copy. An address that was given out earlier
would escape that, so a table must be the only holder of memory that torch allocated.
"""

import contextlib
import functools
import sys
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.frontend.lazy.cells import has_own_storage
from edgefuse.runtime.torch_state import unwatched

_MIN_USES_A_COPY = 8  # a table that is written to more often is not shared again


@dataclass
class _Sharing:
    place: tuple[Any, ...] = ()  # of the table, when it was shared
    snapshot: weakref.ref[Tensor] | None = None
    # Of every snapshot, such as whether it is finite.
    attributes: dict[str, Any] = field(default_factory=dict)
    clones: int = 0  # that are alive
    uses: int = 0
    has_stopped: bool = False

    def holds_for(self, table: Tensor) -> bool:
        """Whether nobody has written to it since."""
        return internals.is_copy_on_write(table) and _place(table) == self.place


class _Memory:
    """Shows NumPy a copy-on-write tensor's elements. Asking that tensor for its address would copy them."""

    def __init__(self, clone: Tensor) -> None:
        self.held = [clone]
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(clone.shape),
            "typestr": np.dtype(np.float32).str,
            "data": (internals.storage_address(clone) + int(clone.storage_offset()) * clone.itemsize, False),
        }


_sharings: weakref.WeakKeyDictionary[torch.UntypedStorage, _Sharing] = weakref.WeakKeyDictionary()


def _place(table: Tensor) -> tuple[Any, ...]:
    return internals.storage_address(table), table.storage_offset(), table.shape, table.stride(), table.dtype


def snapshot(table: Tensor) -> Tensor | None:
    """The present values of a contiguous float32 matrix, which nobody may change; None if it cannot be shared."""
    if internals.SHARED_TABLES.obstacle or threading.current_thread() is not threading.main_thread():
        return None
    with unwatched():
        sharing = _sharings.setdefault(table.untyped_storage(), _Sharing())
        if not sharing.holds_for(table):
            sharing.has_stopped |= 0 < sharing.uses < _MIN_USES_A_COPY
            if sharing.has_stopped or not _make_shareable(table):
                return None
            sharing = _sharings[table.untyped_storage()] = _Sharing(_place(table))
        values = None if sharing.snapshot is None else sharing.snapshot()
        if values is None:
            values = _new_snapshot(table, sharing)
            values.__dict__ = sharing.attributes
            sharing.snapshot = weakref.ref(values)
        sharing.uses += 1
        return values


def _new_snapshot(table: Tensor, sharing: _Sharing) -> Tensor:
    memory = _Memory(internals.copy_on_write(table))
    sharing.clones += 1
    weakref.finalize(
        memory, _end_snapshot, memory.held, weakref.ref(table.untyped_storage()), sharing
    ).atexit = False
    return torch.from_numpy(np.asarray(memory))


def _end_snapshot(held: list[Tensor], storage: weakref.ref[torch.UntypedStorage], sharing: _Sharing) -> None:
    """With the last one, the table is an ordinary tensor again, which takes no copy."""
    held.clear()
    sharing.clones -= 1
    if not sharing.clones and (table := storage()) is not None and _sharings.get(table) is sharing:
        with unwatched(), contextlib.suppress(RuntimeError):
            if table.data_ptr() == sharing.place[0]:  # so nobody has made it move
                sharing.uses = 0


def for_kernel(table: Tensor) -> Tensor:
    """The same values for a kernel that reads them now, in a tensor whose address can be had without a copy."""
    sharing = _sharings.get(table.untyped_storage())
    if sharing is None or not sharing.holds_for(table):
        return table
    with unwatched():
        return _new_snapshot(table, sharing)


def release(storage: torch.UntypedStorage) -> None:
    """Ends the sharing of a table's memory. Torch 2.13 cannot grow a storage until then."""
    if storage in _sharings:
        with contextlib.suppress(RuntimeError):  # of a storage that has grown all the same
            storage.data_ptr()


def release_all() -> None:
    for storage in list(_sharings):
        release(storage)


@functools.cache
def _references_to_new_tensor() -> tuple[int, int]:
    return _references(torch.empty(1, device="cpu"))


def _references(tensor: Any) -> tuple[int, int]:
    """From torch to the tensor, as after an export by DLPack, and from Python to its storage."""
    return tensor._use_count(), sys.getrefcount(tensor.untyped_storage())


def _make_shareable(table: Tensor) -> bool:
    """It moves a tensor from `torch.load` to new memory, since torch crashes when it has to copy such a one."""
    is_exported = _references(table) != _references_to_new_tensor()
    if is_exported or not has_own_storage(table) or table.is_shared() or table.is_inference():
        return False
    try:
        internals.copy_on_write(table)
    except RuntimeError:  # the memory is NumPy's, or a file's
        return False
    if not table.untyped_storage().resizable():
        table.data = table.clone()
    return True
