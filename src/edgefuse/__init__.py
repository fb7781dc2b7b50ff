"""A sparse engine for graph neural networks. The public names are in `__all__`, here and in `distributed`."""

import importlib
from typing import TYPE_CHECKING

from edgefuse.core import compat

__version__ = "0.1.0"
__all__ = [
    "Graph",
    "attention",
    "configure",
    "edge_softmax",
    "freeze",
    "load_plan",
    "patch",
    "profile",
    "propagate",
    "read_graph",
    "rematerialise",
    "report",
    "sddmm",
    "spmm",
    "unpatch",
]

compat.let_pyg_import_without_torchscript()

if TYPE_CHECKING:
    from edgefuse.core.report import report
    from edgefuse.frozen.freeze import freeze
    from edgefuse.frozen.plan import load_plan
    from edgefuse.graph.files.reader import read_graph
    from edgefuse.graph.graph import Graph
    from edgefuse.ops.attention import attention
    from edgefuse.ops.propagate import propagate
    from edgefuse.ops.sddmm import sddmm
    from edgefuse.ops.softmax import edge_softmax
    from edgefuse.ops.spmm import spmm
    from edgefuse.profiler.profile import profile
    from edgefuse.profiler.rematerialisation import rematerialise
    from edgefuse.pyg.patch import patch, unpatch
    from edgefuse.tuning.controls import configure
else:
    # Names load on first use, so that `edgefuse run` starts its script before torch is imported.
    _HOMES = {
        "Graph": "graph.graph",
        "configure": "tuning.controls",
        "freeze": "frozen.freeze",
        "load_plan": "frozen.plan",
        "patch": "pyg.patch",
        "profile": "profiler.profile",
        "rematerialise": "profiler.rematerialisation",
        "read_graph": "graph.files.reader",
        "report": "core.report",
        "spmm": "ops.spmm",
        "sddmm": "ops.sddmm",
        "edge_softmax": "ops.softmax",
        "attention": "ops.attention",
        "propagate": "ops.propagate",
        "unpatch": "pyg.patch",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'edgefuse' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"edgefuse.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
