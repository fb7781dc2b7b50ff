"""What travels on a link: a frame of fixed size, and then the payload if the frame cannot hold it."""

import enum
import struct
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

FRAME_BYTES = 1024
_HEAD = struct.Struct("<8qQ")
_CHECK = struct.Struct("<Q")  # the header's own digest
_START = _HEAD.size + _CHECK.size
INLINE_BYTES = FRAME_BYTES - _START


class Kind(enum.IntEnum):
    DATA = 0
    HEARTBEAT = 1
    TEST = 2  # to be answered at once by the link's other end
    ANSWER = 3
    BYE = 4


@dataclass
class Message:
    kind: Kind
    origin: int
    target: int
    payload: Tensor  # bytes, which nobody may change until it has been sent
    tag: tuple[int, int, int] = (0, 0, 0)  # the epoch, the call, and the collective within the call
    label: int = 0  # what the origin was doing, to notice workers that run different code
    digest: int | None = None
    seconds: float = 0.0  # that the payload took on its last link
    is_intact: bool = True

    def frame(self) -> Tensor:
        if self.digest is None:
            self.digest = digest_of(self.payload)
        size = len(self.payload)
        head = _HEAD.pack(self.kind, self.origin, self.target, *self.tag, self.label, size, self.digest)
        inline = self.payload.numpy().tobytes() if size <= INLINE_BYTES else b""
        check = _CHECK.pack(xxhash.xxh3_64_intdigest(head))
        return as_payload((head + check + inline).ljust(FRAME_BYTES, b"\0"))


def digest_of(payload: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(payload.numpy().data)


def as_payload(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def from_frame(frame: Tensor) -> tuple[Message, int]:
    """The message, with its payload if that was inline, and the payload's size. Raises ValueError."""
    data = frame.numpy().tobytes()
    if _CHECK.unpack_from(data, _HEAD.size)[0] != xxhash.xxh3_64_intdigest(data[: _HEAD.size]):
        raise ValueError("a frame arrived damaged")
    kind, origin, target, epoch, call, turn, label, size, digest = _HEAD.unpack_from(data)
    inline = as_payload(data[_START : _START + size] if size <= INLINE_BYTES else b"")
    return Message(Kind(kind), origin, target, inline, (epoch, call, turn), label, digest), size
