"""What happens where a kernel cannot be trusted, and how often the host waits for the device."""

from dataclasses import replace

import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, ResGatedGraphConv, SAGEConv

import edgefuse
from edgefuse import Graph, spmm
from edgefuse.backends.triton import checking, compiler
from edgefuse.core.errors import CompileError
from tests.gpu import devices
from tests.support import only_entry, oracle, outputs_and_gradients, random_edges

EDGES = random_edges(30, 30, 200)
LAYERS = [GCNConv, SAGEConv, GATConv, ResGatedGraphConv]
FAULTS = {
    "disagreed with the reference": ("step += ", "step += 1 + "),  # which skips edges
    "did not compile": ("tl.store", "tl.no_such_op"),
}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    launch = compiler.launch

    def damaged(source, *rest):
        launch(replace(source, text=source.text.replace(*FAULTS[request.param])), *rest)

    monkeypatch.setattr(compiler, "launch", damaged)
    monkeypatch.setattr(checking, "_verdicts", {})
    monkeypatch.setattr(checking, "distrusted", {})
    return request.param


@pytest.mark.parametrize("kind", LAYERS)
def test_a_bad_kernel_leaves_stocks_results_and_is_reported(kind, unforced, fault, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    monkeypatch.setattr("edgefuse.pyg.sizes._FEWEST_ON_GPU", 0)
    layer, x = kind(8, 8).double(), torch.randn(30, 8).double().requires_grad_()
    stock = layer(x, EDGES)
    with edgefuse.patch(), pytest.warns(UserWarning, match=fault):
        for _ in range(2):
            edgefuse.report(reset=True)
            out = layer(x, EDGES)
            torch.testing.assert_close(out, stock)
            torch.testing.assert_close(
                *(torch.autograd.grad(y.square().sum(), x, retain_graph=True) for y in (out, stock))
            )
            assert fault in str(edgefuse.report())
    assert not only_entry().accelerated


def test_a_forced_back_end_raises(fault):
    with pytest.raises(CompileError, match=fault):
        spmm(Graph(EDGES, 30), torch.randn(30, 8))


def test_a_missing_triton_is_named(unforced, monkeypatch):
    monkeypatch.setattr(compiler, "_triton", lambda: "Triton does not load")
    x = torch.randn(30, 8).double()
    torch.testing.assert_close(spmm(Graph(EDGES, 30), x), oracle(EDGES, 30, x))
    assert "Triton does not load" in str(edgefuse.report())


def test_a_kernel_is_checked_once(monkeypatch):
    monkeypatch.setattr(checking, "_verdicts", {})
    for count in (200, 300):
        spmm(Graph(random_edges(30, 30, count), 30), torch.randn(30, 8))
    assert list(checking._verdicts.values()) == [""]


@pytest.mark.parametrize("kind", LAYERS)
def test_a_small_graph_runs_stock(kind, unforced):
    layer, x = kind(8, 8), torch.randn(30, 8)
    stock = outputs_and_gradients(layer, (x, EDGES))
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES)), stock)
    assert "small" in str(edgefuse.report())
    assert not only_entry().accelerated


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("widths", [(8, 8), (16, 4)])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_known_graph_costs_one_wait_a_layer_and_a_static_one_none(kind, widths, static, device):
    if device != "simulated":
        pytest.skip("the simulated device counts waits")
    layer, x = kind(*widths), torch.randn(30, widths[0], requires_grad=True)
    layer.to(x.device)
    with edgefuse.patch(static_graphs=static):
        for _ in range(3):
            devices.waits.clear()
            layer(x, EDGES).sum().backward()
    assert len(devices.waits) == (not static), devices.waits
