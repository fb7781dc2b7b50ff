"""A folder of checkpoints. Each holds the whole training state, so any number of workers can go on from it."""

import re
import warnings
from pathlib import Path
from typing import Any

from edgefuse.core import files
from edgefuse.distributed import state

FORMAT, VERSION = "edgefuse checkpoint", 1
_KEPT = 3
_NAME = re.compile(r"step-(\d+)\.safetensors")


def encoded(training: dict[str, Any]) -> bytes:
    return state.encoded(training, FORMAT, VERSION)


def decoded(data: bytes) -> dict[str, Any]:
    return state.decoded(data, FORMAT, VERSION)


def _newest_first(folder: Path) -> list[tuple[int, Path]]:
    found = ((_NAME.fullmatch(path.name), path) for path in (folder.iterdir() if folder.is_dir() else ()))
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}.safetensors"


def save(folder: Path, step: int, data: bytes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    files.replace(path_for(folder, step), data, durable=True)
    for _, old in [each for each in _newest_first(folder) if each[0] <= step][_KEPT:]:
        old.unlink(missing_ok=True)


def newest(folder: Path) -> tuple[int, bytes, list[str]]:
    """The step and content of the newest sound one, or -1; and why each newer one was refused."""
    refused = list[str]()
    for _, path in _newest_first(folder):
        try:
            return decoded(data := path.read_bytes())["step"], data, refused
        except state.NewerFormat as error:
            raise ValueError(f"cannot resume from {path}: {error}") from None
        except (OSError, ValueError) as error:
            refused.append(f"{path}: {error}")
            warnings.warn(f"edgefuse: refusing the checkpoint {refused[-1]}", RuntimeWarning, stacklevel=2)
    return -1, b"", refused
