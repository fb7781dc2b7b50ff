"""Memory that the workers of one machine share, and one copy in it of the tensors that each of them has loaded.

It is an anonymous file, which the others open through /proc. So a killed worker leaves nothing behind, and a
container's small /dev/shm does not matter. A worker that cannot open it, as on other systems than Linux, keeps its own.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from edgefuse.core import memory
from edgefuse.distributed.comm.communicator import Communicator

_MIN_SHARED_BYTES = 1 << 16
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


@dataclass(frozen=True)
class SharedFile:
    ranks: list[int]  # that have it open, this one among them
    descriptor: int  # or -1, for a worker that is alone

    def mapped(self, size: int) -> mmap.mmap:
        """Zeros at first. Each of the ranks sees what the others write."""
        if self.descriptor >= 0:
            os.ftruncate(self.descriptor, size)
        return mmap.mmap(self.descriptor, size)


def _create(name: str) -> int:
    """A new file's descriptor, or -1. Conda's Python lacks `os.memfd_create`, though the C library has it."""
    try:
        return int(ctypes.CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC))
    except (AttributeError, OSError, TypeError):
        return -1


def _open(path: str, name: str) -> int:
    """The name shows that the path leads to the right process, which it need not in another container."""
    if name not in os.readlink(path):
        raise FileNotFoundError(path)
    return os.open(path, os.O_RDWR)


@contextlib.contextmanager
def shared_file(comm: Communicator) -> Iterator[SharedFile]:
    """A collective. Its mappings outlast the block."""
    addresses = [comm.network.workers[number].address for number in comm.members]
    first_here = addresses.index(addresses[comm.rank])
    descriptor = -1
    offer = None
    try:
        if comm.rank == first_here:
            name = f"edgefuse-{uuid.uuid4().hex}"
            descriptor = _create(name)
            offer = [f"/proc/{os.getpid()}/fd/{descriptor}", name] if descriptor >= 0 else None
        offer = comm.all_gather_object(offer)[first_here]
        if offer and comm.rank != first_here:
            with contextlib.suppress(OSError):
                descriptor = _open(*offer)
        firsts = comm.all_gather_object(first_here if descriptor >= 0 else comm.rank)
        ranks = [rank for rank, first in enumerate(firsts) if first == firsts[comm.rank]]
        yield SharedFile(ranks, descriptor if len(ranks) > 1 else -1)
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def padded(size: int) -> int:
    """Whole pages, with at least one of zeros at the end, which our kernels may read past an index array."""
    return (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE


def _mapped_files() -> list[range]:
    """The addresses of this process at which a file is mapped. Those are shared already, and may exceed memory."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, _, _, _, inode, *_ = line.split()
            if int(inode):
                found.append(range(*(int(end, 16) for end in span.split(b"-"))))
    return found


def _by_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Those that are worth sharing, with the views of one storage together."""
    groups: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        is_plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and not (tensor.requires_grad or tensor.is_inference() or tensor.is_conj()):
            storage = tensor.untyped_storage()
            if storage.nbytes() >= _MIN_SHARED_BYTES:
                groups.setdefault(storage.data_ptr(), []).append(tensor)
    files = _mapped_files()
    return [views for address, views in groups.items() if not any(address in each for each in files)]


def _content(views: list[Tensor]) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(views[0].untyped_storage())


def share(comm: Communicator, tensors: Iterable[Tensor]) -> None:
    """A collective. It moves the tensors that all workers of a machine have alike into one copy, in place.

    The copy is mapped copy-on-write, so a write still changes only the writer's own tensor.
    """
    if comm.size == 1:
        return
    with shared_file(comm) as file:
        by_digest: dict[str, list[Tensor]] = {}
        for views in _by_storage(tensors) if len(file.ranks) > 1 else ():
            digest = xxhash.xxh3_128_hexdigest(_content(views).numpy().data)
            while digest in by_digest:  # equal tensors must not become one
                digest += "'"
            by_digest[digest] = views
        found = comm.all_gather_object(list(by_digest))
        common = sorted(set(by_digest).intersection(*(found[rank] for rank in file.ranks)))
        sizes = [len(_content(by_digest[digest])) for digest in common]
        *starts, size = itertools.accumulate(map(padded, sizes), initial=0)
        if common:
            whole = torch.frombuffer(file.mapped(size), dtype=torch.uint8)
            for digest, start, length in zip(common, starts, sizes, strict=True):
                source = _content(by_digest[digest]).tensor_split(len(file.ranks))
                target = whole[start : start + length].tensor_split(len(file.ranks))
                seat = file.ranks.index(comm.rank)
                target[seat].copy_(source[seat])
            del whole, source, target
        comm.all_gather_object(None)  # all have written their share
        if not common:
            return
        private = mmap.mmap(file.descriptor, size, access=mmap.ACCESS_COPY)
    with torch.inference_mode(False):
        for digest, start, length in zip(common, starts, sizes, strict=True):
            storage = torch.frombuffer(
                private, dtype=torch.uint8, count=length, offset=start
            ).untyped_storage()
            for view in by_digest[digest]:
                view.data = view.new_empty(0).set_(
                    storage, int(view.storage_offset()), view.shape, view.stride()
                )
    memory.trim()
