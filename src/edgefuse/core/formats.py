"""The formats that edgefuse stores, and the one writer and checker of their headers.

A stored file names its format and version: in a JSON object, on each line of a log, or in safetensors metadata.
The module that owns a format calls this one for the header, and checks the rest of the content itself.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from edgefuse.core import files

_MAX_CACHE_FILE_BYTES = 1 << 20
_MAX_JSON_FILE_BYTES = 64 << 20
_SAFETENSORS_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header

Record = dict[str, Any]
Metadata = dict[str, str]
Tensors = TypeVar("Tensors")


class FormatError(ValueError):
    """A file cannot be opened. The message has no subject, so that the caller can put the file's name first."""


class WrongFormatError(FormatError):
    """The file is well formed, but its header is missing or names another format."""


class NewerVersionError(FormatError):
    """A later release wrote the file. It is not damaged, so it should not be skipped or overwritten."""


class DamagedFileError(FormatError):
    """The file does not parse, or its content does not match its digest."""


@dataclass(frozen=True)
class Format:
    name: str
    versions: tuple[int, ...] = (1,)  # those that this release opens; it writes the last

    @property
    def version(self) -> int:
        return self.versions[-1]

    def with_header(self, body: Mapping[str, Any]) -> Record:
        return {"format": self.name, "version": self.version, **body}

    def write_json(self, path: Path, body: Mapping[str, Any]) -> None:
        """Creates the folder if needed, and replaces the file atomically. Raises OSError."""
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, (json.dumps(self.with_header(body), indent=2) + "\n").encode())

    def parse_json(self, data: bytes) -> Record:
        """Parses a JSON file or one line of a log. Raises FormatError."""
        try:
            record = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedFileError(f"is cut short, damaged, or not JSON: {error}") from None
        self._check_name(record)
        self._check_version(record.get("version"))
        return record

    def read_json(self, path: Path) -> Record:
        """Raises OSError or FormatError."""
        with path.open("rb") as file:
            return self.parse_json(file.read(_MAX_JSON_FILE_BYTES))

    def read_cached(self, path: Path) -> Record | None:
        """Reads a cache entry. One that is missing or cannot be opened, for any reason, is a miss: None."""
        try:
            if path.is_file() and path.stat().st_size <= _MAX_CACHE_FILE_BYTES:
                return self.parse_json(path.read_bytes())
        except (OSError, FormatError):
            pass
        return None

    def metadata(self, **fields: str) -> Metadata:
        """The metadata for `safetensors.*.save`, which takes only strings."""
        return {"format": self.name, "version": str(self.version), **fields}

    def parse_safetensors(
        self, data: bytes, load: Callable[[bytes], Tensors], is_intact: Callable[[Metadata, Tensors], bool]
    ) -> tuple[Metadata, Tensors]:
        """Parses a file with `load`, such as `safetensors.numpy.load`. Raises FormatError.

        `is_intact` checks the format's digest. That comes before the version, so that where the digest covers the
        version, a flipped bit in it counts as damage and not as a later release.
        """
        from safetensors import SafetensorError

        try:
            tensors = load(data)
            length = int.from_bytes(data[:_SAFETENSORS_LENGTH_BYTES], "little")
            header = json.loads(data[_SAFETENSORS_LENGTH_BYTES : _SAFETENSORS_LENGTH_BYTES + length])
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise DamagedFileError(f"is cut short, damaged, or not a safetensors file: {error}") from None
        metadata = header.get("__metadata__")
        self._check_name(metadata)
        if not is_intact(metadata, tensors):
            raise DamagedFileError("is damaged: its content does not match its digest")
        self._check_version(metadata.get("version"))
        return metadata, tensors

    def _check_name(self, header: object) -> None:
        if not isinstance(header, dict) or header.get("format") != self.name:
            raise WrongFormatError(f"is not an {self.name}: edgefuse did not write it as one")

    def _check_version(self, stored: object) -> None:
        text = str(stored)
        number = int(text) if text.isdecimal() and len(text) < 10 else 0
        if number > self.version:
            raise NewerVersionError(
                f"has version {stored!r}, and this release reads up to {self.version}; upgrade edgefuse"
            )
        if number not in self.versions:
            raise DamagedFileError(f"is damaged: no release wrote version {stored!r:.40}")


TUNING_CHOICE = Format("edgefuse tuning choice")
MACHINE_PROFILE = Format("edgefuse machine profile")
COMPILE_RECORD = Format("edgefuse compile record")
PLAN = Format("edgefuse plan", versions=(1, 2))  # version 2 added several results, and dynamic plans
PARTITION = Format("edgefuse partition")
CHECKPOINT = Format("edgefuse checkpoint", versions=(1, 2))  # version 2 added "identity"
HEALTH_MEASUREMENT = Format("edgefuse health measurement")
HEALTH_EVENT = Format("edgefuse health event")
