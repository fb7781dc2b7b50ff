"""Threads, forks and a compiler that fails."""

import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, ResGatedGraphConv

import edgefuse
from edgefuse import Graph, spmm
from edgefuse.core.errors import CompileError
from edgefuse.jit import compiler, launch, threads
from edgefuse.jit.target import Target, host
from edgefuse.runtime import cpu
from tests.support import assert_like_stock, only_entry, oracle, python, random_edges


@pytest.fixture
def case():
    edge_index, x = random_edges(300, 300, 30_000), torch.randn(300, 16, dtype=torch.float64)
    return edge_index, x, oracle(edge_index, 300, x)


@pytest.fixture
def _broken_compiler(monkeypatch):
    def fail():
        raise OSError("no executable memory")

    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr(compiler, "_engine", fail)


@pytest.mark.usefixtures("_broken_compiler")
def test_a_failed_compile_warns_once_and_uses_the_reference(case, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    edge_index, x, expected = case
    graph = Graph(edge_index, 300)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(spmm(graph, x), expected)
        spmm(graph, x.requires_grad_(), reduce="max").sum().backward()
    assert ["no executable memory" in str(warning.message) for warning in caught] == [True]
    assert {(kernel.schedule, kernel.origin) for kernel in only_entry().kernels} == {
        ("reference", "compiling failed")
    }


@pytest.mark.usefixtures("_broken_compiler")
def test_a_forced_back_end_raises(case):
    with pytest.raises(CompileError, match="no executable memory"):
        spmm(Graph(case[0], 300), case[1])


@pytest.mark.slow
def test_without_llvmlite_a_patched_layer_runs_stock(monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    script = """
        import sys; sys.modules["llvmlite"] = None
        import torch, edgefuse
        from torch_geometric.nn import GCNConv
        layer, arguments = GCNConv(2, 2), (torch.randn(3000, 2), torch.randint(3000, (2, 10_000)))
        stock = layer(*arguments)
        edgefuse.patch()
        assert torch.equal(layer(*arguments), stock)
        assert not edgefuse.report().layers[0].kernels
        print(edgefuse.report())
    """
    run = python("-c", textwrap.dedent(script))
    assert run.stderr.count("llvmlite does not load") == 1, run.stderr
    assert "0 of 1 accelerated" in run.stdout
    assert "compiling failed" in run.stdout


def large_layer_call(kind):
    return kind(8, 32), (torch.randn(3000, 8), random_edges(3000, 3000, 100_000))


@pytest.mark.parametrize("kind", [GCNConv, GATConv, ResGatedGraphConv])
def test_a_cpu_without_fma_runs_stock(kind, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    ivy_bridge = Target("x86_64-unknown-linux-gnu", "ivybridge", frozenset({"sse2", "avx"}))
    monkeypatch.setattr(cpu, "host", lambda: ivy_bridge)
    with pytest.warns(match="no FMA") as caught:
        entry = assert_like_stock(*large_layer_call(kind), accelerated=False, rtol=0, atol=0)
    assert len(caught) == 1
    assert "no FMA" in str(entry) and not entry.kernels


def test_a_layer_runs_stock_once_one_of_its_kernels_has_failed_to_compile(monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, arguments = large_layer_call(GCNConv)
    stock = layer(*arguments)
    assert not cpu.obstacle()
    monkeypatch.setattr(compiler, "_kernels", {(cpu._trial,): compiler.compiled(cpu._trial)})
    monkeypatch.setattr(compiler, "_emit", lambda *_: 0)
    edgefuse.patch()
    with pytest.warns(match="cannot compile"):
        torch.testing.assert_close(layer(*arguments), stock)
    edgefuse.report(reset=True)
    assert torch.equal(layer(*arguments), stock)
    assert not only_entry().kernels


def meeting(k):
    """Each thread waits until all have come, so this ends only on a team of the full size."""
    arrived = k.array("arrived", "int64")
    arrived.fetch_add(1)
    with k.repeat(lambda: arrived.acquire() < k.integer("threads")):
        k.pause()


def intel_pool():
    """LLVM's runtime, as in conda-forge's torch, has the entry points of the one that torch ships on Windows."""
    for runtime in threads.torch_runtimes():
        if hasattr(runtime, "__kmpc_fork_call"):
            microtask = compiler._emit(compiler._parse(threads._MICROTASK, host()), "run_kernel")
            return threads.IntelPool(runtime, microtask)
    pytest.skip("this torch has GNU's OpenMP runtime")


@pytest.mark.parametrize("make", [compiler.thread_pool, threads.PythonPool, intel_pool])
def test_a_pool_runs_a_kernel_on_each_of_its_threads_and_keeps_them(make):
    kernel = compiler.compiled(meeting)
    kernel = launch.Kernel(kernel.address, kernel.arguments, make())
    seen = set()
    for _ in range(10):
        arrived = torch.zeros(1, dtype=torch.long)
        kernel.launch(3, {"arrived": arrived.data_ptr(), "threads": 3})
        assert arrived.item() == 3
        seen |= {thread.id for thread in psutil.Process().threads()}
    assert seen <= {thread.id for thread in psutil.Process().threads()}


def test_kernels_run_on_torchs_own_threads():
    assert compiler.thread_pool().name == "torch's OpenMP pool"


def test_calls_from_several_threads_while_the_graph_is_prepared_and_tuned(case):
    edge_index, x, expected = case
    graph = Graph(edge_index, 300)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda scale: spmm(graph, x * 2**scale) / 2**scale, range(60)))
    torch.testing.assert_close(outs[0], expected)
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.skipif(sys.platform != "linux", reason="forking a process with threads is safe only on Linux")
def test_forked_children_get_the_same_bits():
    script = """
        import os, signal, numpy, torch, edgefuse
        torch.set_num_threads(2)
        edge_index, x = torch.randint(2000, (2, 300_000)), torch.randn(2000, 32)
        graph = edgefuse.Graph(edge_index, 2000)
        parent = edgefuse.spmm(graph, x).numpy()

        def same():
            signal.alarm(60)
            edgefuse.spmm(graph, x, reduce="max")  # compiles in the child
            graphs = graph, edgefuse.Graph(edge_index, 2000)
            return all(numpy.array_equal(edgefuse.spmm(each, x), parent) for each in graphs)

        if not (child := os.fork()):
            os._exit(0 if same() and torch.get_num_threads() == 2 else 1)
        assert os.waitpid(child, 0)[1] == 0
        options = dict(num_workers=2, collate_fn=lambda _: same(), multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader([0, 1], **options)
        assert list(loader) == [True, True]
        assert same() and torch.get_num_threads() == 2
    """
    run = python("-c", textwrap.dedent(script))
    assert run.returncode == 0, run.stderr
