"""What a measurement may have depended on: packages, settings, source files and caches."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CACHES = ("EDGEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
_RELEVANT = re.compile(
    r"(EDGEFUSE|TORCH|PYTORCH|TRITON|ATEN|OMP|GOMP|KMP|MKL|ONEDNN|OPENBLAS|LLVM|MALLOC|THP|PYTHON|CUDA_VISIBLE).*"
    r"|CXX|CC|CFLAGS|CXXFLAGS|LD_PRELOAD"
)
_IGNORED = re.compile(
    r".*(TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH).*|PYTHONPATH|PYTHONDONTWRITEBYTECODE|PATH|HOME|PWD|"
    + "|".join((*CACHES, "EDGEFUSE_DATA_DIR"))
)
_REDACTED = "a value with digest "  # a record stores this, and four hex digits, in place of the value
_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")


def _digest(data: bytes, digits: int) -> str:
    return hashlib.sha256(data).hexdigest()[:digits]


@contextlib.contextmanager
def tracking_variables(read: set[str]) -> Iterator[None]:
    """Adds the environment variables that the user's own code reads."""
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def tracked(self: Any, name: str) -> str:
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        if not _is_installed(frame.f_code.co_filename):
            read.add(name)
        return look_up(self, name)

    kind.__getitem__ = tracked
    try:
        yield
    finally:
        kind.__getitem__ = look_up


def _is_installed(file: str) -> bool:
    libraries = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<")
    return "site-packages" in file or "dist-packages" in file or file.startswith(libraries)


def redacted(name: str, value: str) -> str:
    """A variable that only the user's code knows may hold anything, so we keep just enough to see it change."""
    is_plain = _RELEVANT.fullmatch(name) and not _IGNORED.fullmatch(name)
    return value if is_plain else _REDACTED + _digest(os.fsencode(value), 4)


def is_redacted(value: str) -> bool:
    return value.startswith(_REDACTED)


def settings(read: set[str]) -> dict[str, str]:
    found = {
        name: redacted(name, value)
        for name, value in os.environ.items()
        if (name in read or _RELEVANT.fullmatch(name)) and not _IGNORED.fullmatch(name)
    }
    if "torch" in sys.modules:
        found["torch.get_num_threads()"] = str(sys.modules["torch"].get_num_threads())
    for module in _CONFIGS:
        values: dict[str, Any] = getattr(sys.modules.get(module), "get_config_copy", dict)()
        found |= {
            f"{module}.{name}": repr(value)
            for name, value in values.items()
            if isinstance(value, (bool, int, float)) or (isinstance(value, str) and os.sep not in value)
        }
    return found


def packages(used_compiler: bool) -> tuple[dict[str, str], dict[str, list[str]]]:
    """The version of each package that was imported, and its files and folders."""
    versions = {"python": platform.python_version()}
    entries: dict[str, list[str]] = {}
    loaded = {name.partition(".")[0] for name in sys.modules}
    for package in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower()
        listed = (package.read_text("RECORD") or package.read_text("top_level.txt") or "").splitlines()
        tops = {re.split("[/,]", line)[0] for line in listed} - {"..", "__pycache__", ""}
        modules = {top.partition(".")[0] for top in tops | {name.replace("-", "_")}}
        if name not in versions and loaded & modules:
            versions[name] = package.version
            tops.add(getattr(package, "_path", Path()).name)
            entries[name] = sorted(str(package.locate_file(top)) for top in tops if top)
    if used_compiler and (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        text = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
        versions["C++ compiler"] = text.partition("\n")[0]
    return versions, entries


def sources() -> tuple[dict[str, str], list[str]]:
    """A digest of each imported module that was neither installed nor generated, and their files."""
    caches = tuple(os.path.join(os.environ[name], "") for name in CACHES if os.environ.get(name))
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    own = {
        name: file
        for name, file in files.items()
        if isinstance(file, str)
        and not (_is_installed(file) or file.startswith(caches))
        and os.path.isfile(file)
    }
    return {name: _digest(Path(file).read_bytes(), 12) for name, file in own.items()}, sorted(own.values())


def inductor_counts() -> tuple[dict[str, int], int, int]:
    """Its exact counts, then the hits and misses of its caches."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    counts = {
        "Inductor kernels": getattr(sys.modules.get("torch._inductor.metrics"), "generated_kernel_count", 0),
        "graph breaks": sum(counters.get("graph_break", {}).values()),
    }
    inductor = counters.get("inductor", {})
    hits = max(
        inductor.get("fxgraph_cache_hit", 0), counters.get("aot_autograd", {}).get("autograd_cache_hit", 0)
    )
    return counts, hits, inductor.get("fxgraph_cache_miss", 0)
