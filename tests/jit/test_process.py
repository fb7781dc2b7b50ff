"""Threads, forks and a compiler that fails."""

import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from edgefuse import Graph, spmm
from edgefuse.core.errors import CompileError
from edgefuse.jit import compiler, launch
from tests.support import only_entry, oracle, python, random_edges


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


def test_without_llvmlite_a_patched_layer_is_right_and_says_that_it_is_slow(monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    script = """
        import sys; sys.modules["llvmlite"] = None
        import torch, edgefuse
        from torch_geometric.nn import GCNConv
        layer, arguments = GCNConv(2, 2), (torch.randn(3000, 2), torch.randint(3000, (2, 10_000)))
        stock = layer(*arguments)
        edgefuse.patch()
        torch.testing.assert_close(layer(*arguments), stock)
        print(edgefuse.report())
    """
    run = python("-c", textwrap.dedent(script))
    assert run.stderr.count("llvmlite does not load") == 1, run.stderr
    assert "0 of 1 accelerated" in run.stdout
    assert "compiling failed" in run.stdout


def test_python_threads_stand_in_for_openmp(case, monkeypatch):
    monkeypatch.setattr(launch, "_gomp_parallel", lambda: None)
    torch.set_num_threads(3)
    torch.testing.assert_close(spmm(Graph(case[0], 300), case[1]), case[2])


def test_calls_from_several_threads_while_the_graph_is_prepared_and_tuned(case):
    edge_index, x, expected = case
    graph = Graph(edge_index, 300)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda scale: spmm(graph, x * 2**scale) / 2**scale, range(60)))
    torch.testing.assert_close(outs[0], expected)
    assert all(torch.equal(out, outs[0]) for out in outs)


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
