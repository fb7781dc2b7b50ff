"""Reads edgefuse's environment variables, and holds the values with which `configure` overrides them."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import platformdirs

from edgefuse.core import limits

DECISIONS = 1
TIMINGS = 2
LLVM_IR = 3
ASSEMBLY = 4

VARIABLES = (
    "EDGEFUSE_BACKEND",
    "EDGEFUSE_CACHE_DIR",
    "EDGEFUSE_DATA_DIR",
    "EDGEFUSE_DEBUG",
    "EDGEFUSE_MACHINE",
    "EDGEFUSE_SCHEDULE",
    "EDGEFUSE_TUNE",
)

configured: dict[str, Any] = {}

_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_BACKENDS = {name: name for name in ("auto", "cpu", "triton", "reference")}
_LEVELS = {str(level): level for level in range(5)}

# `os.environ` raises two exceptions to find that a variable is unset, and a step asks some dozens of times.
_environment: Any = getattr(os.environ, "_data", os.environ)
_KEYS = {name: getattr(os.environ, "encodekey", str)(name) for name in VARIABLES}


def _one_of(variable: str, choices: dict[str, Any], default: str) -> Any:
    if _KEYS[variable] not in _environment:
        return choices[default]
    text = os.environ.get(variable) or default
    try:
        return choices[text.lower()]
    except KeyError:
        raise ValueError(f"{variable} is {text!r}; unset it or use one of {', '.join(choices)}") from None


def backend() -> str:
    return _one_of("EDGEFUSE_BACKEND", _BACKENDS, "auto")


def tune() -> bool:
    return configured["tune"] if "tune" in configured else _one_of("EDGEFUSE_TUNE", _SWITCH, "1")


def schedule() -> str:
    """The pinned schedule as text, or "auto"."""
    is_set = _KEYS["EDGEFUSE_SCHEDULE"] in _environment
    return configured.get("schedule") or (os.environ.get("EDGEFUSE_SCHEDULE") if is_set else "") or "auto"


def cache_bytes() -> int:
    return configured.get("cache_bytes", limits.total_memory() // 4)


def cache_dir() -> Path:
    return _cache_dir(*map(os.environ.get, ("EDGEFUSE_CACHE_DIR", "XDG_CACHE_HOME", "HOME")))


@functools.lru_cache(1)
def _cache_dir(chosen: str | None, *_cache_key: str | None) -> Path:
    """Cached, since each new graph asks several times."""
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_dir("edgefuse")))


def data_dir() -> Path:
    """The folder for files that cannot be made again, and so must outlive the cache."""
    return Path(os.environ.get("EDGEFUSE_DATA_DIR") or platformdirs.user_data_dir("edgefuse")).expanduser()


def machine_name() -> str:
    """By which baselines know this machine, whatever its host name; or "" to tell from the system."""
    return os.environ.get("EDGEFUSE_MACHINE", "")


def debugging(level: int) -> bool:
    return _one_of("EDGEFUSE_DEBUG", _LEVELS, "0") >= level


def debug(level: int, message: str) -> None:
    if debugging(level):
        sys.stderr.write(f"edgefuse: {message}\n")
