"""A folder of checkpoints. Each holds the whole training state, so any number of workers can go on from it.

Version 2 added "identity", which says what the checkpoint belongs to.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgefuse.core import files, formats
from edgefuse.distributed import state
from edgefuse.distributed.errors import warn

_NAME = re.compile(r"(nonfinite-)?step-(\d+)(?:\.(half-\d+))?\.safetensors")

State = dict[str, Any]


@dataclass(frozen=True, order=True)
class Name:
    step: int
    is_finite: bool = True
    half: str = ""  # of a job that has split

    def __str__(self) -> str:
        half = f".{self.half}" if self.half else ""
        return f"{'' if self.is_finite else 'nonfinite-'}step-{self.step:08}{half}.safetensors"


@dataclass
class Found:
    """The checkpoint to resume from. Its step is -1 if there is none."""

    step: int = -1
    is_finite: bool = False
    path: str = ""
    content: bytes = b""
    damaged: list[str] = field(default_factory=list)  # why each newer one was refused


@dataclass
class CheckpointFolder:
    path: Path
    is_finite: Callable[[State], bool]
    keep: int | None = 3  # how many of the newest, or None for all
    _inherited: set[Name] = field(default_factory=set)  # what earlier jobs left
    _unusable: set[Name] = field(default_factory=set)  # what proved damaged, or not finite despite its name

    def _newest_first(self) -> list[tuple[Name, Path]]:
        found = []
        for path in self.path.iterdir() if self.path.is_dir() else ():
            if match := _NAME.fullmatch(path.name):
                found.append((Name(int(match[2]), not match[1], match[3] or ""), path))
        return sorted(found, reverse=True)

    def best(self) -> Found:
        """The newest that is sound and finite, or else the newest that is sound."""
        listed = self._newest_first()
        found = Found()
        self._inherited = {name for name, _ in listed}
        for name, path in listed:
            if found.step >= 0 and not name.is_finite:
                continue
            try:
                training = state.decoded(content := path.read_bytes(), formats.CHECKPOINT)
            except formats.NewerVersionError as error:
                raise ValueError(f"cannot resume from {path}: it {error}") from None
            except (OSError, ValueError) as error:
                subject = "it " if isinstance(error, formats.FormatError) else ""
                found.damaged.append(f"{path}: {subject}{error}")
                self._unusable.add(name)
                warn(f"refusing the checkpoint {found.damaged[-1]}")
                continue
            if self.is_finite(training):
                if found.step >= 0:
                    warn(f"passing over the checkpoint {found.path}, which holds NaN or infinity")
                return Found(training["step"], True, str(path), content, found.damaged)
            if name.is_finite:
                self._unusable.add(name)
            if found.step < 0:
                found = Found(training["step"], False, str(path), content, found.damaged)
        return found

    def name_for(self, training: State, half: str) -> Name:
        return Name(training["step"], self.is_finite(training), half)

    def has_new(self, name: Name) -> bool:
        """Whether one of this job's workers has written it."""
        return name not in self._inherited and (self.path / str(name)).exists()

    def write(self, name: Name, training: State) -> None:
        """Raises OSError. It evicts only older ones of its own kind, and none that another half wrote."""
        self.path.mkdir(parents=True, exist_ok=True)
        files.replace(self.path / str(name), state.encoded(training, formats.CHECKPOINT), durable=True)
        self._inherited.discard(name)
        self._unusable.discard(name)
        kept = 0
        for other, path in self._newest_first():
            is_ours = other.half == name.half or (not name.half and other in self._inherited)
            if is_ours and other.is_finite == name.is_finite and other.step <= name.step:
                if self.keep and kept >= self.keep:
                    path.unlink(missing_ok=True)
                kept += other not in self._unusable
        if not name.is_finite:
            warn(
                f"training has diverged: the checkpoint {self.path / str(name)} holds NaN or infinity. "
                "A restart resumes from the newest finite one"
            )
