"""What happens where a kernel cannot be trusted, and how often the host waits for the device."""

import pytest
import torch
from torch_geometric.nn import GATConv, GCNConv, ResGatedGraphConv, SAGEConv

import edgefuse
from edgefuse import Graph, spmm
from edgefuse.backends.triton import self_test
from edgefuse.cli.training import worker
from edgefuse.core.errors import CompileError, EdgefuseWarning
from edgefuse.graph import block_sums
from edgefuse.graph.generators import communities
from edgefuse.jit import triton_compiler
from tests.gpu import devices
from tests.support import only_entry, oracle, outputs_and_gradients, random_edges

EDGES = random_edges(30, 30, 200)
LAYERS = [GCNConv, SAGEConv, GATConv, ResGatedGraphConv]
FAULTS = {
    "disagreed with the reference": ("in range(0, ", "in range(1, "),  # which skips edges
    "did not compile": ("tl.store", "tl.no_such_op"),
}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    launch = triton_compiler.launch

    def damaged(source, *rest):
        launch(source._replace(text=source.text.replace(*FAULTS[request.param])), *rest)

    monkeypatch.setattr(triton_compiler, "launch", damaged)
    monkeypatch.setattr(self_test, "_failures", {})
    monkeypatch.setattr(self_test, "distrusted", {})
    block_sums._is_kernel_right.cache_clear()
    yield request.param
    block_sums._is_kernel_right.cache_clear()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_bad_kernel_leaves_stocks_results_and_is_reported(kind, unforced, fault, monkeypatch):
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)
    layer, x = kind(8, 8).to(EDGES.device).double(), torch.randn(30, 8).double().requires_grad_()
    stock = layer(x, EDGES)
    with edgefuse.patch(), pytest.warns(EdgefuseWarning, match=fault):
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
    monkeypatch.setattr(triton_compiler, "_triton", lambda: "Triton does not load")
    x = torch.randn(30, 8).double()
    torch.testing.assert_close(spmm(Graph(EDGES, 30), x), oracle(EDGES, 30, x))
    assert "Triton does not load" in str(edgefuse.report())


def test_an_old_triton_is_named_and_not_tried(unforced, monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.2.0")
    monkeypatch.setattr(triton_compiler, "_triton", triton_compiler._triton.__wrapped__)
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)
    monkeypatch.delattr(triton_compiler, "launch")
    with edgefuse.patch():
        GCNConv(8, 8).to(EDGES.device)(torch.randn(30, 8), EDGES)
    assert "need Triton 3.4" in str(only_entry())


def test_a_kernel_is_checked_once(monkeypatch):
    monkeypatch.setattr(self_test, "_failures", {})
    for count in (200, 300):
        spmm(Graph(random_edges(30, 30, count), 30), torch.randn(30, 8))
    assert list(self_test._failures.values()) == [""]


@pytest.mark.parametrize("kind", LAYERS)
def test_a_small_graph_runs_stock(kind, unforced):
    layer, x = kind(8, 8).to(EDGES.device).double(), torch.randn(30, 8).double()
    stock = outputs_and_gradients(layer, (x, EDGES))
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES)), stock)
    assert "small" in str(edgefuse.report())
    assert not only_entry().accelerated


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("widths", [(8, 8), (16, 4), (4, 16)])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_waits_for_each_content_check_and_once_to_change_order(kind, widths, static, device):
    if device != "simulated":
        pytest.skip("the simulated device counts waits")
    layer, x = kind(*widths), torch.randn(30, widths[0], requires_grad=True)
    layer.to(x.device)
    with edgefuse.patch(static_graphs=static):
        for _ in range(3):
            devices.waits.clear()
            layer(x, EDGES).sum().backward()
    reorders = (kind, widths) in ((GCNConv, (4, 16)), (SAGEConv, (16, 4)))
    # Its own code runs between its three gathers and its scatter, and may refill the index.
    checks = 4 if kind is ResGatedGraphConv else 1
    assert len(devices.waits) == (0 if static else checks) + reorders, devices.waits


@pytest.mark.parametrize("model", ["gcn", "gat"])
def test_the_demo_trains_on_the_device_with_stocks_losses(model, monkeypatch):
    problem = communities(nodes=60, edges=300, inside=0.6, features=4, classes=3)
    monkeypatch.setattr(worker, "communities", lambda **_: problem)
    monkeypatch.setattr(worker, "own_device", torch.device)
    options = {"dataset": None, "model": model, "hidden": 8, "epochs": 3, "dropout": 0.5, "seed": 0}
    options["device"] = str(EDGES.device)
    stock, ours = (worker.train(options | {"patched": each}, lambda **_: None) for each in (False, True))
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    layers = [layer for layer in edgefuse.report().layers if layer.kind != "Adam"]
    assert [layer.accelerated and not layer.fallbacks for layer in layers] == [True] * 2


@pytest.mark.parametrize("kind", LAYERS)
def test_the_reference_back_end_launches_no_kernel(kind, unforced, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")
    monkeypatch.delattr(triton_compiler, "launch")
    layer, x = kind(8, 8).to(EDGES.device), torch.randn(30, 8)
    stock = layer(x, EDGES)
    with edgefuse.patch():
        torch.testing.assert_close(layer(x, EDGES), stock)
