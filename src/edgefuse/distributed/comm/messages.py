"""What workers send each other, in a collective or on a link: a head of fixed size, and a payload with a digest."""

import enum
import struct
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

_FIELDS = struct.Struct("<9qQ")
HEAD_BYTES = _FIELDS.size + 8  # with the fields' own digest
INLINE_BYTES = 1024 - HEAD_BYTES  # a payload up to this size travels with its head

Tag = tuple[int, int, int]  # the epoch, the call, and the collective within the call


class Kind(enum.IntEnum):
    DATA = 0
    HEARTBEAT = 1
    TEST = 2  # to be answered at once by the link's other end
    ANSWER = 3
    BYE = 4


def as_payload(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def digest_of(payload: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(payload.cpu().numpy().data)


@dataclass
class Message:
    kind: Kind
    origin: int
    target: int
    payload: Tensor = as_payload(b"")  # noqa: RUF009 - nobody may change a payload until it has been sent
    tag: Tag = (0, 0, 0)
    label: int = 0  # what the origin was doing, to notice workers that run different code
    largest: int = 0  # the bytes of the origin's largest payload in this collective
    digest: int | None = None
    seconds: float = 0.0  # that the payload took to arrive
    is_intact: bool = True

    def frame(self) -> Tensor:
        """The head, and the payload too if it is inline."""
        if self.digest is None:
            self.digest = digest_of(self.payload)
        size = len(self.payload)
        ends = (self.origin, self.target)
        fields = _FIELDS.pack(self.kind, *ends, *self.tag, self.label, self.largest, size, self.digest)
        inline = self.payload.cpu().numpy().tobytes() if size <= INLINE_BYTES else b""
        return as_payload(fields + xxhash.xxh3_64_digest(fields) + inline)

    def fill(self, payload: Tensor, seconds: float) -> None:
        self.payload = payload
        self.seconds = seconds
        self.is_intact = digest_of(payload) == self.digest


def from_head(head: bytes) -> tuple[Message, int]:
    """The message, still without its payload, and the payload's size. Raises ValueError."""
    if head[_FIELDS.size :] != xxhash.xxh3_64_digest(head[: _FIELDS.size]):
        raise ValueError("a message's head arrived damaged")
    kind, origin, target, *tag, label, largest, size, digest = _FIELDS.unpack_from(head)
    return Message(Kind(kind), origin, target, Message.payload, tuple(tag), label, largest, digest), size
