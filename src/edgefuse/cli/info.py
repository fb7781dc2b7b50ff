"""`edgefuse info`: what a bug report needs."""

import importlib.metadata
import os
import platform
from typing import Any

from edgefuse import __version__
from edgefuse.cli.options import Json, print_result
from edgefuse.core import limits, settings
from edgefuse.core.errors import CompileError

_PACKAGES = ("torch", "torch-geometric", "torch-sparse", "llvmlite", "triton", "numpy", "scipy")
_FEATURES = ("avx", "fma", "f16c", "sse4", "neon", "sve", "bf16", "fullfp16")


def info(as_json: Json = False) -> None:
    """Print versions, CPU features, threads and cache state, for a bug report."""
    sections = {
        "versions": _versions(),
        "cpu": _cpu(),
        "gpus": _gpus(),
        "threads": _threads(),
        "cache": _cache(),
        "data": {"folder": str(settings.data_dir())},
    }
    sections["environment"] = {
        name: os.environ[name] for name in (*settings.VARIABLES, "OMP_NUM_THREADS") if name in os.environ
    }
    print_result(sections, as_json, _show)


def _show(sections: dict[str, dict[str, Any]]) -> None:
    for title, facts in sections.items():
        if facts:
            print(title)
        for name, value in facts.items():
            text = " ".join(value) if isinstance(value, list) else "not installed" if value is None else value
            print(f"  {name.replace('_', ' ') if name.islower() else name:<18} {text}")


def _versions() -> dict[str, Any]:
    versions: dict[str, Any] = {"edgefuse": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return versions | {"system": platform.platform()}


def _cpu() -> dict[str, Any]:
    from edgefuse.graph.graph import Graph, topology_of
    from edgefuse.jit.target import host

    facts: dict[str, Any] = {
        "cores": limits.logical_cores(),
        "memory_gb": round(limits.total_memory() / 1e9, 1),
    }
    try:
        features = sorted(name for name in host().features if name.startswith(_FEATURES))
        facts |= {"name": host().cpu, "vectors": host().vector_name, "features": features}
        topology_of(Graph([[1, 0, 1], [0, 1, 1]])).rows()  # compiles and runs the sorting kernels
    except CompileError as error:
        return facts | {"kernels": f"do not compile: {error}"}
    return facts | {"kernels": "compile"}


def _gpus() -> dict[str, Any]:
    from torch import cuda

    return {f"cuda:{index}": cuda.get_device_name(index) for index in range(cuda.device_count())}


def _threads() -> dict[str, Any]:
    from edgefuse.jit.compiler import thread_pool
    from edgefuse.jit.launch import thread_count

    try:
        return {"count": thread_count(), "pool": thread_pool().name}
    except CompileError:  # which the section on the CPU has reported
        return {"count": thread_count()}


def _cache() -> dict[str, Any]:
    from edgefuse.tuning import store

    return {
        "folder": str(settings.cache_dir()),
        **store.state(),
        "graph_bound_gb": round(settings.cache_bytes() / 1e9, 1),
    }
