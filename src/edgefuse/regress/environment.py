"""`Environment`, an interpreter with its settings, and `Sampler`, the process that `sweep` takes samples in."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgefuse.core.subprocesses import Child
from edgefuse.regress.inside.facts import CACHES

_BOOT = """
import importlib, importlib.util, json, sys
path, preload, fork = json.loads(sys.argv.pop())
spec = importlib.util.spec_from_file_location("_regress", path)
sys.modules["_regress"] = importlib.util.module_from_spec(spec)
importlib.import_module("_regress.server").serve(preload, fork)
"""
# Inductor's pool of compiling processes would hide their time, and make it depend on the number of cores.
_DEFAULTS = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


class RegressError(Exception):
    """Something that the user can put right; the message says what."""


@dataclass(frozen=True)
class Workload:
    module: str  # a name, or the absolute path of a file
    function: str

    @classmethod
    def parse(cls, text: str) -> Workload:
        module, _, function = text.rpartition(":")
        if not (module and function.isidentifier()):
            raise RegressError(f"write a workload as FILE.py:FUNCTION or MODULE:FUNCTION, not {text!r}")
        if module.endswith(".py") and not os.path.isfile(module):
            raise RegressError(f"the workload's file {module!r} does not exist")
        return cls(os.path.realpath(module) if module.endswith(".py") else module, function)

    @property
    def name(self) -> str:
        stem = Path(self.module).stem if self.module.endswith(".py") else self.module
        return self.function if self in BUILT_IN else f"{stem}:{self.function}"


BUILT_IN = tuple(Workload(".workloads", name) for name in ("convolutions", "attention", "stages"))


@dataclass(frozen=True)
class Tree:
    """A revision of the repository at `origin`, checked out in `folder`."""

    origin: Path
    folder: Path
    commit: str

    def counterpart(self, path: Path) -> Path:
        return self.folder / path.relative_to(self.origin) if path.is_relative_to(self.origin) else path


@dataclass(frozen=True)
class Environment:
    python: str = sys.executable
    variables: Mapping[str, str | None] = field(default_factory=dict)  # over our own; None unsets
    tree: Tree | None = None
    overlay: Path | None = None  # packages that take the place of its own

    def environ(self) -> dict[str, str]:
        merged = {**_DEFAULTS, **os.environ, **self.variables, "PYTHONDONTWRITEBYTECODE": "1"}
        paths = [Path(path).resolve() for path in (merged.get("PYTHONPATH") or "").split(os.pathsep) if path]
        if self.tree:
            paths = [self.tree.folder / "src", self.tree.folder, *map(self.tree.counterpart, paths)]
        merged["PYTHONPATH"] = os.pathsep.join(str(path) for path in (self.overlay, *paths) if path)
        return {name: value for name, value in merged.items() if value is not None}

    def located(self, workload: Workload) -> str:
        """The revision's own copy of the workload's file. Where it has none, the user's is put there."""
        if self.tree is None or not workload.module.endswith(".py"):
            return workload.module
        copy = self.tree.counterpart(Path(workload.module))
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(Path(workload.module).read_bytes())
        return str(copy)


class Sampler(contextlib.AbstractContextManager["Sampler"]):
    """Every cache that we know of is in a folder of its own, which is emptied after each sample unless `warm`."""

    def __init__(self, environment: Environment, fork: bool, warm: bool) -> None:
        self._environment = environment
        self._fork = fork
        self._warm = warm
        self._folder = tempfile.TemporaryDirectory(prefix="edgefuse-regress-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._caches = {name: Path(self._folder.name, "caches", name.lower()) for name in CACHES}
        self._process: Child | None = None
        self._folders: list[Path] = []
        self.preload: list[str] = []

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._folder.cleanup()

    def stop(self) -> None:
        """The next sample starts a new interpreter, with another hash seed and memory layout."""
        if self._process:
            self._process.kill()
            self._process = None

    def start(self) -> None:
        if self._process:
            return
        for folder in self._caches.values():
            folder.mkdir(parents=True, exist_ok=True)
        environment = self._environment
        inside = Path(__file__).with_name("inside") / "__init__.py"
        folder = environment.tree.counterpart(Path.cwd()) if environment.tree else Path.cwd()
        folder.mkdir(parents=True, exist_ok=True)
        arguments = json.dumps([str(inside), self.preload if self._fork else [], self._fork])
        env = environment.environ() | {name: str(path) for name, path in self._caches.items()}
        try:
            with self._log.open("w") as log:
                self._process = Child(
                    ["-c", _BOOT, arguments],
                    python=environment.python,
                    env=env,
                    cwd=folder,
                    stderr=log,
                    own_session=True,
                )
        except OSError as error:
            raise RegressError(f"cannot run {environment.python}: {error.strerror}") from None
        self._reply()
        self._folders = [path for path in Path(self._folder.name, "caches").rglob("*") if path.is_dir()]

    def _empty_caches(self) -> None:
        shutil.rmtree(Path(self._folder.name, "caches"), ignore_errors=True)
        for folder in self._folders:  # which torch made as it was imported
            folder.mkdir(parents=True, exist_ok=True)

    def _reply(self) -> dict[str, Any]:
        assert self._process
        for reply in self._process.messages():
            return reply
        last = self._log.read_text(errors="replace")[-1500:].strip()
        raise RegressError(f"{self._environment.python} ended with status {self._process.wait()}: {last}")

    def sample(self, workload: Workload, size: int, steps: int, facts: bool = False) -> dict[str, Any]:
        self.start()
        assert self._process
        request = {"module": self._environment.located(workload), "function": workload.function, "size": size}
        request |= {"steps": steps, "facts": facts, "warm": self._warm}
        with contextlib.suppress(BrokenPipeError):
            self._process.write(f"{json.dumps(request)}\n".encode())
        sample = self._reply()
        if not self._fork:
            self.stop()
        if not self._warm:
            self._empty_caches()
        if "error" in sample:
            where = self._environment.python
            if tree := self._environment.tree:
                where += f" on revision {tree.commit[:10]}, which has only committed files"
            raise RegressError(f"{workload.name} failed at size {size}, in {where}:\n{sample['error']}")
        return sample
