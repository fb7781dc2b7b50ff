"""Tensors told apart by what they hold. Addresses are reused, and `_version` misses NumPy's writes."""

from collections.abc import Hashable

import numpy as np
import torch
import xxhash
from torch import Tensor

from edgefuse.core import watch
from edgefuse.graph.digest import digest
from edgefuse.graph.indices import as_array

_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK = 1 << 18


def unwrapped(array: np.ndarray) -> Tensor:
    """The array as a tensor that has a storage, even under `torch.func`."""
    with torch._C._DisableFuncTorch():
        return torch.from_numpy(array)


class Owned:
    """Values that only we can reach, so they need no hashing.

    They live in NumPy: a cached tensor made under `inference_mode` or `torch.func` breaks later calls.
    """

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._token = np.ascontiguousarray(array), object()

    @classmethod
    def copy_of(cls, values: Tensor) -> "Owned":
        array = as_array(values.detach().float() if values.dtype == torch.bfloat16 else values)
        return cls(array.astype(np.float64 if array.dtype == np.float64 else np.float32))

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def tensor(self) -> Tensor:
        """The values, not copied. Never hand this to the user."""
        tensor = unwrapped(self._array)
        vars(tensor.untyped_storage())["_edgefuse_token"] = self._token  # there, so that views have it too
        return tensor


def is_owned(tensor: Tensor) -> bool:
    return "_edgefuse_token" in vars(tensor.untyped_storage())


@watch.point("check")
def fingerprint(tensor: Tensor) -> Hashable:
    """Equal for two CPU vectors only if their type, shape and values are."""
    if is_owned(tensor):
        return vars(tensor.untyped_storage())["_edgefuse_token"], tensor.storage_offset(), tensor.stride()
    array = as_array(tensor.detach().resolve_neg().view(_SAME_SIZE[tensor.element_size()]))
    if array.flags.c_contiguous:
        return digest(array), tensor.dtype, tuple(tensor.shape)
    running = xxhash.xxh3_128()
    for start in range(0, len(array), _BLOCK):  # in blocks, so that it is never copied whole
        running.update(np.ascontiguousarray(array[start : start + _BLOCK]).data)
    return running.digest(), tensor.dtype, tuple(tensor.shape)


def location(tensor: Tensor) -> Hashable:
    """Stands in for a fingerprint while the storage lives, if the user promises not to change it."""
    version = 0 if tensor.is_inference() else tensor._version
    return (tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype, version)
