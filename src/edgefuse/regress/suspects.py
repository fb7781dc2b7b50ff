"""What differs between two records, ranked for `comparison` by how well it fits the phase that changed."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from edgefuse.regress.inside import facts, phases
from edgefuse.regress.record import Record


class Phase(NamedTuple):
    pattern: str  # matches the settings, packages and modules that can slow it
    hint: str  # where to look for a lasting fix


_LLVM = r"llvm|edgefuse\.(jit|backends|ir)|edgefuse$|edgefuse_(schedule|debug)"
_PASSES = r"edgefuse\.(passes|ir|runtime|frontend|pyg)|edgefuse$|python$"
_TORCH = r"torch$|sympy|torch_logs|torch_compile"
PHASES = {
    "graph preparation": Phase(
        r"numpy|edgefuse(\.graph|$|_schedule)|omp_|threads", "edgefuse/graph/layouts.py"
    ),
    phases.FUSION: Phase(_PASSES, "edgefuse/passes/fusion.py, and the size of the graphs that it is given"),
    phases.DERIVATIVES: Phase(_PASSES, "edgefuse/ir/derivatives.py, and the gradients in ir/elementwise.py"),
    phases.STAGE_GRAPHS: Phase(_PASSES, "edgefuse/ir/stage_graph.py and passes/stage_graphs.py"),
    phases.STAGE_SCHEDULING: Phase(
        rf"{_PASSES}|edgefuse\.(backends|frozen)",
        "edgefuse/passes/stages.py, and how many stages of different structure a step has",
    ),
    phases.PLAN_PASSES: Phase(
        rf"{_PASSES}|edgefuse\.frozen|numpy", "those that edgefuse/frozen/steps.py lists"
    ),
    "lowering": Phase(
        rf"{_LLVM}|edgefuse\.(lazy|frontend|passes)|python$",
        "the generators in edgefuse/backends/cpu; EDGEFUSE_DEBUG=2 times each kernel",
    ),
    "LLVM parse": Phase(_LLVM, "the size of the IR, which EDGEFUSE_DEBUG=3 prints"),
    "LLVM optimise": Phase(
        _LLVM, "the passes in edgefuse/jit/compiler.py, and the IR that EDGEFUSE_DEBUG=3 prints"
    ),
    "LLVM emit": Phase(_LLVM, "the number and size of the kernels; EDGEFUSE_DEBUG=2 times each"),
    "tuning": Phase(rf"edgefuse[._]tun|{_LLVM}", "the challengers in edgefuse/tuning/space.py"),
    "Dynamo": Phase(
        rf"dynamo|python$|{_TORCH}", "recompiles and graph breaks: TORCH_LOGS=recompiles,graph_breaks"
    ),
    "AOT autograd": Phase(rf"functorch|{_TORCH}", "the traced graphs: TORCH_LOGS=aot_graphs"),
    "Inductor": Phase(
        rf"inductor|triton|{_TORCH}",
        "its passes and scheduler: torch._dynamo.utils.compile_times() times each",
    ),
    "C++": Phase(
        r"c\+\+|cxx|inductor.*(cpp|threads)|aten_cpu|torch$",
        "the number and size of the generated files, and their headers: TORCH_LOGS=output_code",
    ),
    "other": Phase(
        r"torch|numpy|threads|omp_|malloc", "the first step outside any compiler; run it under cProfile"
    ),
}
_PRIORITY_BY_KIND = {"setting": 2, "source": 2, "package": 1}


def phase_named(name: str) -> Phase:
    return PHASES.get(name, PHASES["other"])


@dataclass(frozen=True)
class Suspect:
    kind: str  # setting, package or source
    name: str
    before: str | None
    after: str | None
    fits_phase: bool

    @property
    def fix(self) -> str:
        if self.kind == "package":
            return f"pin {self.name}=={self.before}" if self.before else f"uninstall {self.name}"
        if self.kind == "source":
            return f"undo the change to {self.name}"
        if self.before is None:
            return f"unset {self.name}"
        return (
            f"give {self.name} its former value"
            if facts.is_redacted(self.before)
            else f"set {self.name}={self.before}"
        )

    def __str__(self) -> str:
        if self.kind == "source":
            return f"the source of {self.name}"
        absent = "unset" if self.kind == "setting" else "not used"
        return f"{self.name}: {self.before or absent} -> {self.after or absent}"


def ranked(before: Record, after: Record, phase: str) -> list[Suspect]:
    pattern = re.compile(phase_named(phase).pattern, re.IGNORECASE)
    tables = {"setting": "settings", "package": "packages", "source": "sources"}
    found = []
    for kind, table in tables.items():
        old = getattr(before, table)
        new = getattr(after, table)
        for name in sorted(old.keys() | new.keys()):
            is_config = name.startswith("torch._")  # which releases add and drop
            if old.get(name) != new.get(name) and not (is_config and not (name in old and name in new)):
                found.append(Suspect(kind, name, old.get(name), new.get(name), bool(pattern.search(name))))

    def weight(suspect: Suspect) -> tuple[bool, bool, int]:
        # One of torch's options follows from a variable or a release more often than it is the cause itself.
        is_derived = suspect.kind == "setting" and suspect.name.startswith("torch.")
        return suspect.fits_phase, not is_derived, _PRIORITY_BY_KIND[suspect.kind]

    return sorted(found, key=weight, reverse=True)
