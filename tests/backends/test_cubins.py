"""Triton's kernels compile for a GPU that is not here. Nothing is launched, so the results mean nothing."""

import re

import pytest
import torch

import edgefuse
from edgefuse import Graph
from edgefuse.backends.triton import self_test
from edgefuse.core.errors import CompileError
from edgefuse.jit import triton_compiler
from tests.frontend import test_propagate as messages
from tests.ir import test_elementwise
from tests.pyg import catalogue
from tests.support import REDUCTIONS, random_edges

pytest.importorskip("triton")
GRAPH = Graph(random_edges(50, 50, 3000), 50)  # its first row is cut into pieces
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
POINTERS = dict(zip(DTYPES, ("*fp32", "*fp64", "*i16", "*fp16"), strict=True))
POINTERS |= {torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}
_compiled = set()


@pytest.fixture
def launched(monkeypatch, tmp_path, _clean_state):
    sources = []

    def launch(source, grid, count, *tensors):
        sources.append(source)
        for (name, pointer), tensor in zip(source.signature[1:], tensors, strict=True):
            assert pointer == POINTERS[tensor.dtype]  # a binary gets only addresses
            if name.startswith("out"):
                tensor.fill_(1)

    monkeypatch.setenv("EDGEFUSE_BACKEND", "triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_compiler, "obstacle", lambda device: None)
    monkeypatch.setattr(triton_compiler, "launch", launch)
    monkeypatch.setattr(self_test, "check", lambda variant, device: None)
    return sources


def assert_compile(sources):
    for source in set(sources) - _compiled:
        stages = triton_compiler.ahead_of_time(source)
        assert stages["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90" in stages["ptx"]
        assert not re.search(r"\b(atom|red)\.", stages["ptx"])
        _compiled.add(source)


def leaves(dtype, *shapes):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.slow
def test_each_op_both_ways(dtype, launched):
    x, weight, heads, bias = leaves(dtype, (50, 47), (3000,), (50, 4, 16), (3000, 4))
    results = [edgefuse.spmm(GRAPH, x, weight, reduce) for reduce in REDUCTIONS[1:3]]
    results += [edgefuse.sddmm(GRAPH, heads, heads), edgefuse.edge_softmax(GRAPH, bias)]
    results += [edgefuse.attention(GRAPH, heads, heads, heads, bias)]
    sum(out.sum() for out in results).backward()
    assert {source.name for source in launched} == {"keep_edges", "walk_pieces", "join_pieces"}
    assert_compile(launched)


@pytest.mark.parametrize("width", [3, 40, 300])
@pytest.mark.slow
def test_the_winners_of_a_maximum(width, launched):
    (x,) = leaves(torch.float32, (50, width))
    edgefuse.propagate(GRAPH, lambda a, b, _: (a - b).tanh(), x, x, reduce="max").sum().backward()
    assert any(dict(source.signature)["out0"] == "*i16" for source in launched)
    assert_compile(launched)


def test_wide_rows_are_loaded_as_vectors(launched):
    edgefuse.spmm(GRAPH, torch.randn(50, 128))
    assert re.search(r"ld\.global[.\w:]*\.v4\.b32", triton_compiler.ahead_of_time(launched[0])["ptx"])


@pytest.mark.long
@pytest.mark.parametrize("name", messages.FUSED)
def test_each_message(name, launched):
    messages.orders(messages.fused, messages.MESSAGES[name], messages.inputs(), "sum")
    assert launched
    assert_compile(launched)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_elementwise_op(dtype, launched):
    (x,) = leaves(dtype, (50, 16))
    for function in test_elementwise.FUNCTIONS.values():
        edgefuse.propagate(GRAPH, lambda rows, *_, function=function: function(rows), x)
    assert_compile([source for source in launched if source.name == "walk_pieces"])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES)
def test_each_layer(name, launched):
    report = catalogue.measure(name)[2]
    assert bool(launched) == any(layer.kernels for layer in report.layers)
    assert_compile(launched)


def test_forced_without_a_gpu_or_the_interpreter_it_raises(monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", "triton")
    with pytest.raises(CompileError, match="TRITON_INTERPRET=1"):
        edgefuse.spmm(GRAPH, torch.randn(50, 4))
