"""Fingerprints of a tensor's values, since addresses are reused and `_version` misses NumPy's writes."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from edgefuse.core import internals, watch
from edgefuse.graph.block_sums import block_sums
from edgefuse.graph.devices import cacheable, uses_triton
from edgefuse.graph.digest import digest
from edgefuse.graph.indices import as_array, memory_of

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_ELEMENTS = 1 << 18


def unwrapped(array: np.ndarray) -> Tensor:
    """The array as a tensor that has a storage, even under `torch.func`."""
    with internals.without_functorch():
        return torch.from_numpy(array)


class Owned:
    """Values that only we can reach, so they need no hashing.

    On the CPU they live in NumPy: a cached tensor made under `inference_mode` or `torch.func` breaks later calls.
    """

    def __init__(self, array: np.ndarray | Tensor) -> None:
        self._array = array if isinstance(array, Tensor) else np.ascontiguousarray(array)
        self._token = object()

    @classmethod
    def copy_of(cls, values: Tensor) -> "Owned":
        if uses_triton(values.device):
            with cacheable():
                dtype = torch.promote_types(values.dtype, torch.float32)
                return cls(values.detach().to(dtype, copy=True, memory_format=torch.contiguous_format))
        array = as_array(values.detach().float() if values.dtype == torch.bfloat16 else values)
        return cls(array.astype(np.float64 if array.dtype == np.float64 else np.float32))

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def tensor(self) -> Tensor:
        """The values, not copied. Never hand this to the user."""
        tensor = self._array if isinstance(self._array, Tensor) else unwrapped(self._array)
        vars(tensor.untyped_storage())["_edgefuse_token"] = self._token  # there, so that views have it too
        return tensor


def is_owned(tensor: Tensor) -> bool:
    return "_edgefuse_token" in vars(tensor.untyped_storage())


def fingerprints(tensors: Sequence[Tensor]) -> list[Hashable]:
    """The fingerprint of each. On a GPU, it waits for the device once for all of them."""
    if not (tensors and all(uses_triton(each.device) and not is_owned(each) for each in tensors)):
        return list(map(fingerprint, tensors))
    with internals.without_functorch():
        parts = block_sums(tensors)
    return [
        (digest(part), each.dtype, tuple(each.shape), each.device)
        for part, each in zip(parts, tensors, strict=True)
    ]


@watch.point("check")
def fingerprint(tensor: Tensor) -> Hashable:
    """Equal for two vectors only if their type, shape and values are."""
    if is_owned(tensor):
        return vars(tensor.untyped_storage())["_edgefuse_token"], tensor.storage_offset(), tensor.stride()
    if uses_triton(tensor.device):
        return fingerprints([tensor])[0]
    if (memory := memory_of(tensor)) is not None:
        return digest(memory), tensor.dtype, tuple(tensor.shape)
    array = as_array(tensor.detach().resolve_neg().view(_INTEGER_OF_SIZE[tensor.element_size()]))
    if array.flags.c_contiguous:
        return digest(array), tensor.dtype, tuple(tensor.shape)
    running = xxhash.xxh3_128()
    for start in range(0, len(array), _BLOCK_ELEMENTS):  # in blocks, so that it is never copied whole
        running.update(np.ascontiguousarray(array[start : start + _BLOCK_ELEMENTS]).data)
    return running.digest(), tensor.dtype, tuple(tensor.shape)


def location(tensor: Tensor) -> Hashable:
    """Stands in for a fingerprint while the storage lives, if the user promises not to change it."""
    version = 0 if tensor.is_inference() else tensor._version
    return (tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), tensor.dtype, version)
