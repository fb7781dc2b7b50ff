"""A schedule, a thread count or a vector width changes speed, never bits."""

import re

import numpy as np
import pytest
import torch
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, TransformerConv

import edgefuse
from edgefuse import Graph, configure, spmm
from edgefuse.backends.cpu import kernels, runner
from edgefuse.jit import compiler
from tests.support import NAN, only_entry, random_edges

SCHEDULES = [
    "panel=16 tile=64 pack=1 prefetch=16",
    "panel=20 tile=300 pack=0 prefetch=64",
    "panel=512 tile=0 pack=1",
    "panel=16 tile=128 order=1 rows=3 batch=4",
    "panel=32 tile=0 order=1 rows=2 stream=1",
]
PLAIN = "panel=64 tile=0 pack=0 prefetch=0 batch=1"


def results(edge_index, x, weight, reduce):
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    out = spmm(Graph(edge_index, len(x)), *leaves, reduce)
    return [out, *torch.autograd.grad(out, leaves, x)]


def assert_same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow
def test_schedules_and_threads(dtype, reduce, monkeypatch):
    monkeypatch.setattr(
        runner, "_MAX_SINGLE_LAUNCH_BYTES", 50_000
    )  # so that some take all tiles in one launch, and some not
    case = (
        random_edges(700, 700, 20_000),
        torch.randn(700, 47).to(dtype),
        torch.randn(20_000).to(dtype),
        reduce,
    )
    case[1][5, 3] = NAN
    torch.set_num_threads(1)
    with configure(schedule=PLAIN):
        plain = results(*case)
    for threads, schedule in enumerate(SCHEDULES, 2):
        torch.set_num_threads(threads)
        with configure(schedule=schedule):
            assert_same_bits(results(*case), plain)
    assert any("tile=64 pack=1" in kernel.schedule for kernel in only_entry().kernels)


def test_node_scales_round_alike_packed_or_not():
    layer, x, edge_index = (
        GCNConv(20, 20),
        torch.randn(700, 20, requires_grad=True),
        random_edges(700, 700, 20_000),
    )
    runs = []
    for schedule in [PLAIN, *SCHEDULES]:
        with edgefuse.patch(), configure(schedule=schedule):
            out = layer(x, edge_index)
            runs.append([out, *torch.autograd.grad(out, x, x)])
    assert_same_bits(runs[1:], runs[:1] * len(SCHEDULES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_streamed_results(dtype):
    case = random_edges(700, 700, 5000), torch.randn(700, 64).to(dtype), torch.randn(5000).to(dtype), "mean"
    with configure(schedule=PLAIN):
        plain = results(*case)
    for schedule in ("panel=32 stream=1", "tile=64 stream=1"):
        with configure(schedule=schedule):
            assert_same_bits(results(*case), plain)
        assert "stream=1" in only_entry().kernels[0].schedule


@pytest.mark.parametrize("nodes", [7, 704, 733])
@pytest.mark.parametrize(
    ("dtype", "width", "reduce"),
    [
        (torch.float32, 47, "sum"),
        (torch.float32, 1, "max"),
        (torch.float64, 13, "mean"),
        (torch.bfloat16, 41, "sum"),
    ],
    ids=str,
)
def test_streamed_rows_that_end_inside_a_line(nodes, dtype, width, reduce, monkeypatch):
    monkeypatch.setattr(runner, "_MIN_PARALLEL_WORK", 0)
    torch.set_num_threads(3)
    x, weight = torch.randn(nodes, width).to(dtype), torch.randn(5000).to(dtype)
    case = random_edges(nodes, nodes, 5000), x, weight, reduce
    with configure(schedule=PLAIN):
        plain = results(*case)
    for schedule, streams in (("tile=0", True), ("order=1", False), ("rows=2", False)):
        with configure(schedule=f"panel=64 stream=1 {schedule}"):
            assert_same_bits(results(*case), plain)
        assert ("stream=1" in only_entry().kernels[0].schedule) == streams


@pytest.mark.parametrize(
    ("kind", "heads", "width"), [(GATConv, 1, 5), (GATv2Conv, 3, 20), (TransformerConv, 4, 16)]
)
def test_batches_of_edges(kind, heads, width):
    layer, x = kind(6, width, heads=heads), torch.randn(300, 6, requires_grad=True)
    edge_index, runs = random_edges(300, 300, 3000), []
    for schedule in (
        PLAIN,
        "batch=8 order=1",
        "batch=2 panel=8 tile=64",
        "batch=1 rows=2 panel=32",
        "stream=1",
    ):
        with edgefuse.patch(), configure(schedule=schedule):
            out = layer(x, edge_index)
            runs.append([out, *torch.autograd.grad(out.square().sum(), x)])
        assert set(re.findall(r"batch=\d", schedule)) <= set(only_entry().kernels[0].schedule.split())
    assert "stream=1" in only_entry().kernels[0].schedule
    assert_same_bits(runs[1:], runs[:1] * 4)


def test_vector_widths(monkeypatch):
    case = random_edges(90, 90, 900), torch.randn(90, 47), torch.randn(900), "mean"
    native = results(*case)
    monkeypatch.setattr(compiler, "_kernels", {})
    for module in (kernels, runner):
        monkeypatch.setattr(module, "native_lanes", lambda *_: 2)
    assert_same_bits(results(*case), native)


def test_a_row_is_summed_by_ascending_source():
    x, sources = torch.randn(500) * 1e4, torch.randperm(500)
    out = spmm(Graph(torch.stack([sources, torch.zeros_like(sources)]), (500, 1)), x)
    assert out.item() == np.cumsum(x.numpy())[-1]
