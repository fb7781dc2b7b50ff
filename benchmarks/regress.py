"""`edgefuse regress` against planted causes, and against itself. It sees only its command line, as a user's would."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import edgefuse
from benchmarks import results

_SLOWER = """

def _slower(function, when):
    def slowed(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        until = started + 1.3 * (time.perf_counter() - started)
        while when() and time.perf_counter() < until:
            pass
        return result

    return slowed


max_edges = 0
_emit = _slower(_emit, lambda: max_edges >= {edges})
"""
_NOTE_SIZE = """

def _noting(self, *arguments, _made=Topology.__init__, **options):
    from edgefuse.jit import compiler

    _made(self, *arguments, **options)
    compiler.max_edges = max(compiler.max_edges, self.num_edges)


Topology.__init__ = _noting
"""
_KEEPS_A_CACHE = """
import os

def train(size):
    if os.path.exists({folder!r}):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = {folder!r}
    import torch

    function, x = torch.compile(lambda x: (x.sin() * size).softmax(0)), torch.randn(64)
    return lambda: function(x)
"""
Outcome = tuple[dict[str, Any], bool]  # what it said, and whether that is right


def _regress(*arguments: object, **variables: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "edgefuse", "regress", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def _copy(folder: Path) -> Path:
    return Path(shutil.copytree(Path(edgefuse.__file__).parent, folder / "src/edgefuse"))


def _append(path: Path, text: str) -> None:
    path.write_text(path.read_text() + text)


def _plant(package: Path, edges: int) -> None:
    _append(package / "jit/compiler.py", _SLOWER.format(edges=edges))
    _append(package / "graph/topology.py", _NOTE_SIZE)


def large_sizes(folder: Path) -> Outcome:
    """30% more in LLVM emit, at the largest size only"""
    package = _copy(folder)
    path = str(folder / "src")
    _regress("record", folder / "a.json", PYTHONPATH=path)
    _plant(package, 100_000)
    _regress("record", folder / "b.json", PYTHONPATH=path)
    found = _regress("compare", folder / "a.json", folder / "b.json")
    said = found["verdict"], found["phase"], found["shape"]
    return found, said == ("regression", "LLVM emit", "grows with size")


def setting(_: Path) -> Outcome:
    """EDGEFUSE_DEBUG=4, among three harmless settings"""
    settings = ("EDGEFUSE_BACKEND=cpu", "EDGEFUSE_DEBUG=4", "EDGEFUSE_SCHEDULE=auto", "PYTHONUNBUFFERED=1")
    found = _regress("investigate", *(f"--after-env={each}" for each in settings), "--sizes=32")
    cause = found["cause"] or {}
    return found, (cause.get("fix"), cause.get("status")) == ("unset EDGEFUSE_DEBUG", "confirmed")


def commit(folder: Path) -> Outcome:
    """30% more in LLVM emit, from the 11th of 16 commits"""
    package = _copy(folder)
    git = ["git", "-C", str(folder), "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    folder.joinpath(".gitignore").write_text("__pycache__\n")
    for number, path in zip(range(17), itertools.cycle(sorted(package.glob("jit/*.py"))), strict=False):
        _append(path, f"\n# change {number}\n")
        if number == 11:
            _plant(package, 0)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", f"change {number}"], check=True)
    found = _regress("investigate", "--repo", folder, "--before-rev=HEAD~16", "--sizes=32")
    cause = found["cause"] or {"name": "", "status": ""}
    return found, cause["name"].endswith("(change 11)") and cause["status"] == "confirmed"


def warm_cache(folder: Path) -> Outcome:
    """A workload that finds a warm cache of Inductor's"""
    folder.joinpath("work.py").write_text(_KEEPS_A_CACHE.format(folder=str(folder / "kept")))
    sweep = (f"--workload={folder}/work.py:train", "--sizes=2", "--rounds=3")
    _regress("record", folder / "a.json", *sweep)
    folder.joinpath("kept").mkdir()
    _regress("record", folder / "b.json", *sweep)
    found = _regress("compare", folder / "a.json", folder / "b.json")
    return found, found["reason"] == "cache state"


@contextlib.contextmanager
def _hogs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(hog.kill)
        yield


def busy_machine(folder: Path) -> Outcome:
    """Other processes on every core"""
    sweep = ("--sizes=32", "--rounds=5")
    _regress("record", folder / "a.json", *sweep)
    with _hogs():
        _regress("record", folder / "b.json", *sweep)
    found = _regress("compare", folder / "a.json", folder / "b.json")
    return found, found["reason"] == "machine"


CAUSES: dict[str, Callable[[Path], Outcome]] = {
    each.__name__: each for each in (large_sizes, setting, commit, warm_cache, busy_machine)
}


def _said(found: dict[str, Any]) -> str:
    parts = [found["verdict"], found["reason"]]
    cause = found["cause"]
    if found["phase"]:
        parts += [f"{found['phase']} {found['phase_change']['ratio'] - 1:+.0%}", found["shape"]]
    return "; ".join(filter(None, [*parts, cause and f"{cause['name']}, {cause['status']}"]))


def main() -> None:
    parser = results.parser(__doc__, ())
    parser.add_argument("--causes", nargs="*", default=list(CAUSES), choices=list(CAUSES))
    parser.add_argument(
        "--repeats", type=int, default=11, help="records of this version, compared in all pairs"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the records")
    options = parser.parse_args()
    cases = []
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.keep or Path(scratch)).resolve()
        root.mkdir(parents=True, exist_ok=True)
        results.print_heading("Planted", "It said", "Right", "Seconds")
        for name in options.causes:
            root.joinpath(name).mkdir()
            started = time.perf_counter()
            found, is_right = CAUSES[name](root / name)
            seconds = time.perf_counter() - started
            results.print_row(
                CAUSES[name].__doc__, _said(found), "yes" if is_right else "no", f"{seconds:.0f}"
            )
            cases.append({"planted": name, "right": is_right, "found": found})
        paths = [root / f"self-{at}.json" for at in range(options.repeats)]
        for path in paths:
            _regress("record", path)
        same = [_regress("compare", *pair) for pair in itertools.combinations(paths, 2)]
        for said, group in itertools.groupby(sorted(map(_said, same))):
            print(f"Against itself, {len(list(group))} of {len(same)}: {said}")
        results.save(options.json, cases + [{"planted": None, "found": found} for found in same])


if __name__ == "__main__":
    main()
