"""Answers a `Sampler`'s requests, a line of JSON each. A sample runs in a process that has compiled nothing."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import signal
import statistics
import sys
import traceback
from collections.abc import Callable
from typing import Any

from . import facts
from .phases import IMPORTS, Phases, clocks

# Importing these compiles nothing and starts no thread pool, so a forked child is as cold as a new process.
_PRELOADED = (
    "numpy",
    "torch",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "edgefuse",  # before PyG, which it lets import on a torch without TorchScript
    "torch_geometric.nn",
    "llvmlite.binding",
    "llvmlite.ir",
)
_ANSWERED_EXIT_CODE = 113  # 0 could be the workload's own
_modules_collected = 0


def _collect() -> None:
    """Importing torch makes a full collection due. It takes 0.3 s, and would land in any phase."""
    global _modules_collected
    gc.collect()
    _modules_collected = len(sys.modules)


def _function(module: str, name: str) -> Callable[[int], Any]:
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(module))
        stem = os.path.basename(module)[:-3]
        stem = f"_{stem}" if stem in sys.modules else stem
        spec: Any = importlib.util.spec_from_file_location(stem, module)
        loaded = sys.modules[stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    else:
        loaded = importlib.import_module(module, __package__)
    return getattr(loaded, name)


def _unattributed(phases: Phases, call: Callable[[], Any]) -> tuple[Any, list[float]]:
    before = phases.attributed()
    started = clocks()
    result = call()
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized():
        cuda.synchronize()
    ended = clocks()
    after = phases.attributed()
    return result, [ended[at] - started[at] - (after[at] - before[at]) for at in (0, 1)]


def _run(
    phases: Phases, function: Callable[[int], Any], request: dict[str, Any]
) -> tuple[list[float], list[float] | None]:
    """The compile time that is in no phase, and a steady step's."""
    step, other = _unattributed(phases, lambda: function(request["size"]))
    if not callable(step):
        return other, None
    _, first = _unattributed(phases, step)
    phases.is_first_step = False
    later = [_unattributed(phases, step)[1] for _ in range(request["steps"] - 1)]
    steady = [statistics.median(times) for times in zip(*later, strict=True)]
    return [first[at] - steady[at] for at in (0, 1)], steady


def _sample(phases: Phases, request: dict[str, Any]) -> dict[str, Any]:
    caches = [os.environ.get(name) for name in facts.CACHES]
    read: set[str] = set()
    phases.reset()
    with facts.tracking_variables(read) if request["facts"] else contextlib.nullcontext():
        function = _function(request["module"], request["function"])
        if len(sys.modules) > 1.2 * _modules_collected:
            _collect()
        other, steady = _run(phases, function, request)
    seconds = {name: times for name, times in phases.seconds.items() if name != IMPORTS} | {"other": other}
    counts, hits, misses = facts.inductor_counts()
    is_redirected = caches != [os.environ.get(name) for name in facts.CACHES]
    if is_redirected or request["warm"]:
        hits += phases.stored_choices
    elif misses:
        hits = 0  # in folders that began empty, a hit is on something that this very process stored
    sample: dict[str, Any] = {
        "wall": {name: max(times[0], 0.0) for name, times in seconds.items()},
        "cpu": {name: max(times[1], 0.0) for name, times in seconds.items()},
        "steady": steady and max(steady[0], 0.0),
        "counts": {name: count for name, count in (dict(phases.counts) | counts).items() if count},
        "cache_hits": hits,
    }
    if request["facts"]:
        sample["preload"] = [name for name in _PRELOADED if name in sys.modules]
        sample["unmeasured"] = sorted(name for name, is_hooked in phases.hooked.items() if not is_hooked)
        sample["settings"] = facts.settings(read)
        sample["sources"], sample["files"] = facts.sources()
        sample["packages"], sample["entries"] = facts.packages("compiler runs" in phases.counts)
    return sample


def _answer(phases: Phases, request: dict[str, Any]) -> str:
    try:
        return json.dumps(_sample(phases, request))
    except BaseException as error:
        inside = os.path.dirname(__file__)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith((inside, "<frozen"))]
        lines = traceback.format_list(own[-4:]) + traceback.format_exception_only(type(error), error)
        return json.dumps({"error": "".join(lines).rstrip()})


def serve(preload: list[str], fork: bool) -> None:
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the workload prints
    phases = Phases()
    phases.install()
    for name in preload:
        importlib.import_module(name)
    _collect()
    print("{}", file=replies, flush=True)
    for line in requests:
        if not fork or not (child := os.fork()):
            if fork:
                os.setpgid(0, 0)
            print(_answer(phases, json.loads(line)), file=replies, flush=True)
            os._exit(_ANSWERED_EXIT_CODE)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)  # the workers that it left
        if status != _ANSWERED_EXIT_CODE:
            print(json.dumps({"error": f"its process ended with status {status}"}), file=replies, flush=True)
    os._exit(0)
