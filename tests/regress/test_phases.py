"""The phases and exact counts of real compiles, and the guard on what ours cost."""

import os
import pkgutil
from pathlib import Path

import pytest

from edgefuse.frozen import steps
from edgefuse.jit.target import host
from edgefuse.regress.environment import Environment, Sampler, Workload
from edgefuse.regress.inside.phases import TIMED_FUNCTIONS

ROOT = Path(__file__).parents[2]
OURS = {"graph preparation", "lowering", "LLVM parse", "LLVM optimise", "LLVM emit", "tuning", "other"}

# For one target and the rule's schedules, so that they are the same on every machine. If a change moves them,
# see with `edgefuse regress investigate --before-rev` that it is worth its compile time, and write the new ones here.
COUNTS = {
    ("convolutions", 256): {"kernels": 24, "IR instructions": 4834, "recompiles": 1},
    ("attention", 32): {"kernels": 20, "IR instructions": 5769},
}
ON_AVX2 = """
import dataclasses, torch
from edgefuse.jit import target

narrow = dataclasses.replace(target.host(), features=frozenset({"sse2", "avx", "avx2", "fma", "f16c"}))
target.host = lambda: narrow
torch.set_num_threads(1)
from edgefuse.regress.inside.workloads import attention, convolutions
"""


def sample(workload, size, **variables):
    with Sampler(Environment(variables=variables), fork=False, warm=False) as sampler:
        return sampler.sample(workload, size, 4, facts=True)


@pytest.mark.skipif("avx2" not in host().features, reason="the counts are for AVX2")
@pytest.mark.parametrize(("name", "size"), COUNTS)
@pytest.mark.slow
def test_our_compile_cost_has_not_moved(name, size, tmp_path):
    (path := tmp_path / "narrow.py").write_text(ON_AVX2)
    assert sample(Workload(str(path), name), size, EDGEFUSE_TUNE="0")["counts"] == COUNTS[name, size]


@pytest.mark.slow
def test_every_phase_of_ours_is_seen():
    found = sample(Workload(".workloads", "attention"), 96)
    assert set(found["wall"]) == set(found["cpu"]) == OURS | {"fusion", "derivatives"}
    assert (found["unmeasured"], found["cache_hits"]) == ([], 0)
    assert {"edgefuse", "llvmlite", "torch", "torch-geometric"} <= found["packages"].keys()
    assert "edgefuse.jit.compiler" in found["sources"]


FREEZING = """
import edgefuse, torch
from torch_geometric.nn import GCN

def freeze(size):
    edgefuse.freeze(GCN(size, size, 2).eval(), torch.randn(100, size), torch.randint(100, (2, 900)))
"""


@pytest.mark.slow
def test_the_passes_of_stages_and_plans_are_phases_of_their_own(tmp_path):
    (path := tmp_path / "freezing.py").write_text(FREEZING)
    with Sampler(Environment(), fork=hasattr(os, "fork"), warm=False) as sampler:
        stages = sampler.sample(Workload(".workloads", "stages"), 32, 4, facts=True)
        plan = sampler.sample(Workload(str(path), "freeze"), 8, 4, facts=True)
    assert {"stage graphs", "stage scheduling"} <= stages["wall"].keys()
    assert {"plan passes", "fusion", "stage scheduling"} <= plan["wall"].keys()


def test_every_function_of_ours_that_is_timed_exists():
    for module, functions in TIMED_FUNCTIONS.items():
        for name in functions if module.startswith("edgefuse.") else ():
            assert callable(pkgutil.resolve_name(f"{module}:{name}"))


def test_every_pass_of_a_plan_is_timed():
    assert [
        each for each in steps.PASSES if each.__name__ not in TIMED_FUNCTIONS.get(each.__module__, ())
    ] == []


@pytest.mark.long
def test_every_phase_of_torch_compile_is_seen():
    found = sample(Workload(str(ROOT / "examples/language_model.py"), "train"), 1)
    assert set(found["wall"]) == {"Dynamo", "AOT autograd", "Inductor", "C++", "other"}
    assert (found["unmeasured"], found["cache_hits"], found["counts"]["frames"]) == ([], 0, 1)
    assert min(found["counts"][name] for name in ("FX nodes", "Inductor kernels", "compiler runs")) > 1
