"""Times the phases of a compile by wrapping the functions that they run in, as their modules load."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

IMPORTS = "imports"
TUNING = "tuning"
CXX = "C++"
FUSION = "fusion"
DERIVATIVES = "derivatives"
STAGE_GRAPHS = "stage graphs"
STAGE_SCHEDULING = "stage scheduling"
PLAN_PASSES = "plan passes"
# The work on our IR. Where a record or a release has no hook for one of these, its time is part of "other".
PASSES = (FUSION, DERIVATIVES, STAGE_GRAPHS, STAGE_SCHEDULING, PLAN_PASSES)
_TORCH = ("Dynamo", "AOT autograd", "Inductor")

# A phase's time excludes that of the phases inside it. Releases differ, so a name that is missing is skipped.
TIMED_FUNCTIONS = {
    "edgefuse.graph.topology": dict.fromkeys(
        ("Topology.__init__", "Topology.rows", "Topology.layout"), "graph preparation"
    ),
    "edgefuse.graph.layouts": {"arranged": "graph preparation"},
    "edgefuse.graph.row_order": {"Communities.step": "graph preparation"},
    "edgefuse.graph.relations": {"_sorted_pairs": "graph preparation"},
    "edgefuse.passes.fusion": {"fuse": FUSION},
    "edgefuse.ir.derivatives": {"adjoints": DERIVATIVES},
    "edgefuse.ir.stage_graph": {"gradient": STAGE_GRAPHS},
    "edgefuse.passes.stage_graphs": {"LoweredGraph.__init__": STAGE_GRAPHS},
    "edgefuse.passes.stages": {"schedule": STAGE_SCHEDULING},
    "edgefuse.backends.cpu.stage_runner": {"StageRunner.__init__": STAGE_SCHEDULING},
    "edgefuse.frozen.stages": {"StagePlan.__init__": STAGE_SCHEDULING},
    "edgefuse.passes.weights": dict.fromkeys(("fold_into_weights", "merge_sparse_products"), PLAN_PASSES),
    "edgefuse.passes.edge_products": {"unroll_edge_products": PLAN_PASSES},
    "edgefuse.passes.sources": {"precompute_sources": PLAN_PASSES},
    "edgefuse.passes.repeats": {"spell_out_repeats": PLAN_PASSES},
    "edgefuse.jit.compiler": {
        "_compile": "lowering",
        "_parse": "LLVM parse",
        "_optimise": "LLVM optimise",
        "_emit": "LLVM emit",
    },
    "edgefuse.tuning.race": {"Race._next_heat": TUNING, "Race._judge": TUNING},
    "edgefuse.tuning.store": {"load": TUNING},
    "torch._dynamo.convert_frame": {"_compile": "Dynamo"},
    "torch._functorch.aot_autograd": {"aot_module_simplified": "AOT autograd"},
    "torch._inductor.compile_fx": dict.fromkeys(
        ("compile_fx", "_compile_fx_inner", "fx_codegen_and_compile", "_recursive_joint_graph_passes"),
        "Inductor",
    ),
    "subprocess": {"run": CXX, "call": CXX},
}


def clocks() -> tuple[float, float]:
    """Wall time, and the CPU time of this process and the children that it has waited for."""
    times = os.times()
    return time.perf_counter(), time.process_time() + times.children_user + times.children_system


class Phases:
    def __init__(self) -> None:
        self.hooked: defaultdict[str, bool] = defaultdict(bool)  # for each phase whose module has loaded
        self._pending = dict(TIMED_FUNCTIONS)
        self._thread = threading.local()
        self.reset()

    def reset(self) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.counts: Counter[str] = Counter()
        self.stored_choices = 0
        self.is_first_step = True
        self._frames: set[object] = set()

    def attributed(self) -> list[float]:
        return [sum(each[clock] for each in list(self.seconds.values())) for clock in (0, 1)]

    def install(self) -> None:
        bootstrap: Any = importlib.import_module("importlib._bootstrap")
        load = self._timed(bootstrap._find_and_load, IMPORTS, "")

        def load_and_hook(name: str, *rest: Any) -> Any:
            is_new = name not in sys.modules
            module = load(name, *rest)
            if is_new:
                self._hook(name)
            return module

        bootstrap._find_and_load = load_and_hook
        for name in TIMED_FUNCTIONS.keys() & sys.modules.keys():
            self._hook(name)

    def _hook(self, module: str) -> None:
        for path, phase in self._pending.pop(module, {}).items():
            *owners, name = path.split(".")
            owner = functools.reduce(lambda at, name: getattr(at, name, None), owners, sys.modules[module])  # type: ignore
            self.hooked[phase] |= hasattr(owner, name)
            if hasattr(owner, name):
                setattr(owner, name, self._timed(getattr(owner, name), phase, name))

    def _timed(self, function: Callable[..., Any], phase: str, name: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            stack = vars(self._thread).setdefault("stack", [])
            outer = stack[-1] if stack else None
            if phase != IMPORTS and (outer == TUNING or (phase == CXX and outer not in _TORCH)):
                return function(*arguments, **options)  # trial kernels are the tuner's, and vary with timing
            stack.append(phase)
            started = clocks()
            try:
                result = function(*arguments, **options)
            finally:
                stack.pop()
                for clock, now in enumerate(clocks()):
                    self.seconds[phase][clock] += now - started[clock]
                    if outer:
                        self.seconds[outer][clock] -= now - started[clock]
            self._count(phase, name, arguments, result)
            return result

        return timed

    def _count(self, phase: str, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        if phase == "LLVM parse":
            self.counts["kernels"] += 1
            self.counts["recompiles"] += not self.is_first_step
            self.counts["IR instructions"] += arguments[0].count("\n  ")
        elif phase == "Dynamo" and arguments:
            self.counts["frames"] += 1
            self.counts["recompiles"] += arguments[0] in self._frames
            self._frames.add(arguments[0])
        elif name == "fx_codegen_and_compile" and arguments:
            self.counts["FX nodes"] += len(arguments[0].graph.nodes)
        elif phase == CXX:
            self.counts["compiler runs"] += 1
        elif phase == TUNING and name == "load":
            self.stored_choices += result is not None
