"""What differs between releases of torch and llvmlite. `scripts/test-stack` runs these on the others."""

import os
import sys
import textwrap

import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import edgefuse
from edgefuse.core import compat, internals
from tests.support import python


@pytest.mark.parametrize("order", ["theirs(), ours(), theirs()", "ours(), theirs(), ours()"])
def test_numba_shares_llvm_with_our_kernels(order):
    pytest.importorskip("numba")
    script = """
        import itertools, numpy, torch, edgefuse
        widths = itertools.count(3)

        def theirs():
            import numba
            assert numba.njit(lambda values: (values * 2).sum())(numpy.arange(5.0)) == 20

        def ours():
            x = torch.randn(2, next(widths))
            assert torch.equal(edgefuse.spmm(edgefuse.Graph(torch.tensor([[0, 1], [1, 0]]), 2), x), x.flip(0))
    """
    run = python("-c", textwrap.dedent(script) + order)
    assert run.returncode == 0, run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="torch asks for huge pages only on Linux")
def test_huge_pages_are_asked_for_only_where_small_tensors_stay_small():
    script = "import torch; print(any(t.data_ptr() % 4096 for t in [torch.empty(3) for _ in range(50)]))"
    run = python("-c", script, env=os.environ | {"THP_MEM_ALLOC_ENABLE": "1"})
    assert run.stdout == f"{compat.huge_pages_skip_small_tensors()}\n"


def test_pyg_imports_and_pools_on_a_torch_without_torchscript():
    script = """
        import torch, edgefuse
        vars(torch.jit).pop("script", None)
        from torch_geometric.nn import TopKPooling
        pooled = TopKPooling(4, 0.5)(torch.randn(6, 4), torch.randint(6, (2, 20)))[0]
        print(len(pooled), hasattr(torch.jit, "script"))
    """
    run = python("-c", textwrap.dedent(script))
    assert run.stdout == "3 False\n", run.stderr


def test_a_storages_holders_are_counted():
    storage = torch.empty(4).untyped_storage()
    alone = internals.storage_use_count(storage._cdata)
    views = [torch.empty(0).set_(storage) for _ in range(3)]
    assert internals.storage_use_count(storage._cdata) == alone + 3
    del views
    assert internals.storage_use_count(storage._cdata) == alone


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GATConv])
@pytest.mark.slow
def test_a_compiled_model_equals_stock_and_eager_calls_stay_fast(kind):
    layer, x, edges = kind(8, 8), torch.randn(40, 8), torch.randint(40, (2, 300))
    expected = layer(x, edges)
    torch.compiler.reset()
    edgefuse.patch()
    for model in (layer, lambda *inputs: layer(*inputs)):
        torch.testing.assert_close(torch.compile(model, backend="aot_eager")(x, edges), expected)
    edgefuse.report(reset=True)
    torch.testing.assert_close(layer(x, edges), expected)
    assert [entry.accelerated for entry in edgefuse.report().layers] == [True]
