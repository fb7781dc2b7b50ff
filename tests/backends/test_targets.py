"""Other CPUs, by cross-compiling. These kernels are read, not run."""

import re

import pytest

from edgefuse.backends.cpu import dense, masks, sparse_input
from edgefuse.backends.cpu.kernels import Pass, find_rows, pack_panel, walk_edges
from edgefuse.core.errors import CompileError
from edgefuse.ir.derivatives import sum_gradient
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Task
from edgefuse.jit.compiler import assembly
from edgefuse.jit.target import Target
from edgefuse.ops.aggregate import reduce_neighbours
from edgefuse.passes.fusion import fuse

CALL = r"^\s+(?:call\w*|blr?)\s.*"
X86 = "x86_64-unknown-linux-gnu"
AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
TARGETS = {
    "avx2": (Target(X86, "haswell", AVX2), r"vfmadd\w+ps.*ymm", 8),
    "avx512": (Target(X86, "skylake-avx512", AVX2 | {"avx512f"}), r"vfmadd\w+ps.*zmm", 16),
    "neon": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"})), r"fmla\s+v\d+\.4s", 4),
}
each_target = pytest.mark.parametrize(("target", "fma", "lanes"), TARGETS.values(), ids=TARGETS)


def aggregation_program(reduce, weighted):
    return fuse(reduce_neighbours(Input("x", Domain.SOURCE), reduce, weighted)).program


def task(program, dtype):
    return Task(program, 47, (dtype,) * len(program.inputs), dtype)


@each_target
def test_the_sum_uses_one_native_fma_for_each_vector(target, fma, lanes):
    shape = Pass(32, "int32", tiled=True, pack=True, prefetch=16, has_ids=False)
    text = assembly(target, walk_edges, task(aggregation_program("sum", True), "float32"), shape)
    assert len(re.findall(fma, text)) == 32 // lanes
    assert re.search("prefetch|prfm", text)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_no_kernel_calls_a_helper_function(target, fma, lanes, dtype):
    mean = aggregation_program("mean", True)
    programs = {mean: 47, aggregation_program("max", True): 47, sum_gradient(mean, mean.inputs[1]): 1}
    texts = [assembly(target, pack_panel, task(mean, dtype), 47), assembly(target, find_rows, "int32")]
    for program, features in programs.items():
        texts.append(
            assembly(target, walk_edges, task(program, dtype), Pass(features, "int32", False, False, 0, True))
        )
    calls = [len(re.findall(CALL, text, re.MULTILINE)) for text in texts]
    assert calls == [0, 0, 1, 1, 1]  # each walk calls `find_rows`


@each_target
@pytest.mark.parametrize("module", [dense, sparse_input])
def test_the_matrix_products_use_native_fmas(target, fma, lanes, module):
    for kernel in (module.multiply, module.weight_gradient):
        text = assembly(target, kernel, dense.Panels.of(target, 200, module is sparse_input))
        assert len(re.findall(fma, text)) >= 64 // lanes
        assert not re.search(CALL, text, re.MULTILINE)


@each_target
def test_the_twister_calls_no_helper_function(target, fma, lanes):
    assert not re.search(CALL, assembly(target, masks._draw), re.MULTILINE)


def test_float16_is_refused_where_it_would_need_helpers():
    with pytest.raises(CompileError, match="no float16 conversions"):
        assembly(
            Target(X86, "nehalem", frozenset({"sse2"})),
            pack_panel,
            task(aggregation_program("sum", False), "float16"),
            8,
        )
