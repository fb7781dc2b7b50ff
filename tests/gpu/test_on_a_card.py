"""What only a real GPU has: its mixed precision, streams, CUDA graphs, and a thread of its own for backward."""

import copy
import random
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCN2Conv,
    GCNConv,
    GINConv,
    GINEConv,
    GraphConv,
    LGConv,
    ResGatedGraphConv,
    SAGEConv,
    TransformerConv,
)
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce, negative_sampling, remove_self_loops

import edgefuse
import edgefuse.extensions.sparse
from edgefuse.core import step_clock
from tests.gpu import devices
from tests.support import deterministic, only_entry, outputs_and_gradients, random_edges

NODES, WIDTH = 300, 16
EDGES = random_edges(NODES, NODES, 4000)
LAYERS = {
    "GCNConv": lambda: GCNConv(WIDTH, 32),
    "SAGEConv": lambda: SAGEConv(WIDTH, 8),
    "SAGEConv, max": lambda: SAGEConv(WIDTH, 8, "max"),
    "GraphConv": lambda: GraphConv(WIDTH, 8),
    "GINConv": lambda: GINConv(torch.nn.Linear(WIDTH, 8)),
    "GATConv": lambda: GATConv(WIDTH, 8, heads=2),
    "GATv2Conv": lambda: GATv2Conv(WIDTH, 8, heads=2),
    "TransformerConv": lambda: TransformerConv(WIDTH, 8, heads=2),
    "ResGatedGraphConv": lambda: ResGatedGraphConv(WIDTH, 8),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _at_any_size(device, unforced, monkeypatch):
    if device != "cuda":
        pytest.skip("needs a GPU")
    monkeypatch.setattr("edgefuse.pyg.break_even.MIN_STEPS_ON_GPU", 0)


def layer_and_input(name, dtype=torch.float64):
    return LAYERS[name]().to("cuda", dtype), torch.randn(NODES, WIDTH, dtype=dtype, requires_grad=True)


def assert_as_accurate_under_autocast(layer, arguments, dtype):
    def run(module, convert, enabled):
        given = [convert(a).detach().requires_grad_() if a.is_floating_point() else a for a in arguments]
        with torch.autocast("cuda", dtype, enabled):
            out = module(*given)
        leaves = [each for each in (*given, *module.parameters()) if each.requires_grad]
        return [out, *torch.autograd.grad(out, leaves, torch.linspace(-1, 2, out.numel()).view_as(out))]

    exact = run(copy.deepcopy(layer).double(), torch.Tensor.double, False)
    stock = run(layer, torch.Tensor.clone, True)
    with edgefuse.patch():
        ours = run(layer, torch.Tensor.clone, True)
    assert only_entry().accelerated
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        assert mine.dtype == theirs.dtype
        ulp = torch.finfo(dtype).eps * truth.norm()
        assert (mine - truth).norm() <= 2 * (theirs - truth).norm() + ulp


@pytest.mark.parametrize("given", ["float32", "half"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*LAYERS, "GCN2Conv", "GINEConv"])
def test_autocast_gives_stocks_types_and_accuracy(name, dtype, given):
    x, first, attributes = (
        torch.randn(rows, WIDTH).to(dtype if given == "half" else torch.float32)
        for rows in (NODES, NODES, EDGES.shape[1])
    )
    if name == "GCN2Conv":
        layer, arguments = GCN2Conv(WIDTH, 0.1, 0.5, 1), (x, first, EDGES)
    elif name == "GINEConv":
        layer, arguments = GINEConv(torch.nn.Linear(WIDTH, 8)), (x, EDGES, attributes)
    else:
        layer, arguments = LAYERS[name](), (x, EDGES)
    assert_as_accurate_under_autocast(layer.cuda(), arguments, dtype)


@each_layer
def test_backward_s_kernels_are_reported_from_its_own_thread(name):
    layer, x = layer_and_input(name)
    with edgefuse.patch():
        out = layer(x, EDGES)
        in_forward = len(only_entry().kernels)
        out.sum().backward()
    assert len(only_entry().kernels) > in_forward > 0


@pytest.mark.parametrize("reentrant", [False, True])
@each_layer
def test_a_checkpoint(name, reentrant):
    layer, x = layer_and_input(name)

    def gradient():
        x.grad = None
        checkpoint(layer, x, EDGES, use_reentrant=reentrant).square().sum().backward()
        return x.grad

    stock = gradient()
    with edgefuse.patch():
        torch.testing.assert_close(gradient(), stock)


@each_layer
def test_another_stream_runs_stock(name):
    layer, x = layer_and_input(name)
    stock = outputs_and_gradients(layer, (x, EDGES))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with edgefuse.patch(), torch.cuda.stream(stream):
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES)), stock)
    assert "stream" in str(only_entry())


@pytest.mark.parametrize("name", ["SAGEConv", "GINConv", "TransformerConv", "ResGatedGraphConv"])
def test_a_cuda_graph_replays_with_new_features_and_edges(name):
    layer, x = layer_and_input(name)
    edge_index, graph = EDGES.clone(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with edgefuse.patch():
            layer(x, edge_index)
            with torch.cuda.graph(graph):
                out = layer(x, edge_index)
        x.normal_()
        edge_index.copy_(EDGES.flip(0))
        graph.replay()
        torch.testing.assert_close(out, layer(x, edge_index))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_torch_compile_runs_stock(name):
    layer, x = layer_and_input(name)
    stock = outputs_and_gradients(layer, (x, EDGES))
    layer.compile(backend="aot_eager")
    with edgefuse.patch():
        out = layer(x, EDGES)
    torch.compiler.reset()
    torch.testing.assert_close(out, stock[0])


@each_layer
def test_edges_refilled_behind_a_busy_device_are_seen(name):
    layer, x = layer_and_input(name)
    edge_index, other = EDGES.clone(), EDGES.flip(0).cpu().pin_memory()
    stock = layer(x, EDGES.flip(0))
    with edgefuse.patch():
        for _ in range(3):
            layer(x, edge_index)
        torch.cuda._sleep(20_000_000)
        edge_index.data.copy_(other, non_blocking=True)  # which counts as no write
        torch.testing.assert_close(layer(x, edge_index), stock)


def test_a_loader_gathers_features_that_are_on_the_card():
    data = Data(x=torch.randn(NODES, WIDTH), edge_index=EDGES.cpu())
    with edgefuse.patch(), devices.Placing("cpu"):  # where PyG's loader expects its own tensors
        batch = next(iter(NeighborLoader(data, [-1], batch_size=20)))
    assert torch.equal(batch.x, data.x[batch.n_id])
    assert torch.equal(batch.n_id.cpu()[batch.edge_index.cpu()], data.edge_index[:, batch.e_id.cpu()])


@pytest.mark.parametrize("least_work", [0, 1 << 40], ids=["kernels", "plain torch"])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "SAGEConv, max", "GATConv"])
def test_a_sparse_tensor_gives_what_its_edge_index_does(name, least_work, monkeypatch):
    monkeypatch.setattr(sys.modules["edgefuse.extensions.sparse.matmul"], "_MIN_TUNED_WORK", least_work)
    layer, x = layer_and_input(name)
    edge_index = coalesce(remove_self_loops(EDGES)[0])
    stock = outputs_and_gradients(layer, (x, edge_index), [x])
    with edgefuse.patch():
        import torch_sparse  # noqa: F401

        with devices.Placing("cpu"):
            data = ToSparseTensor()(Data(edge_index=edge_index.cpu(), num_nodes=NODES))
        assert not isinstance(data.adj_t, torch.Tensor)
        torch.testing.assert_close(outputs_and_gradients(layer, (x, data.adj_t.to("cuda")), [x]), stock)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_an_ogb_script_s_matrix_gives_the_cpu_s_result(name):
    """Its repeated edges are counted, although torch's own matrix would merge them."""
    layer, x = layer_and_input(name)
    with edgefuse.patch():
        with devices.Placing("cpu"):
            data = ToSparseTensor()(Data(x=x.detach().cpu(), edge_index=EDGES.cpu()))
            data.adj_t = data.adj_t.to_symmetric()
            expected = copy.deepcopy(layer).cpu()(data.x, data.adj_t)
        data = data.to("cuda")
        torch.testing.assert_close(layer(data.x, data.adj_t).cpu(), expected)


def test_deterministic_mode_refuses_none_of_our_ops():
    x = torch.randn(NODES, WIDTH, requires_grad=True)
    runs = []
    with deterministic(), edgefuse.patch():
        for _ in range(2):
            out = LGConv()(x, EDGES.clone())
            runs.append([out, *torch.autograd.grad(out.square().sum(), x)])
    assert all(layer.accelerated for layer in edgefuse.report().layers)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_no_thread_samples_the_program():
    layer, x = layer_and_input("GCNConv")
    with edgefuse.patch():
        layer(x, EDGES)
        assert not step_clock._clock._has_sampler
        assert edgefuse.report().step is None


@pytest.mark.parametrize("method", ["sparse", "dense"])
@pytest.mark.parametrize(
    "options", [{}, {"num_neg_samples": 7}, {"force_undirected": True}, {"num_nodes": (300, 400)}], ids=str
)
def test_negative_pairs_and_the_generator_s_state_are_stocks(method, options):
    def drawn():
        random.seed(0)
        return negative_sampling(edge_index=EDGES, method=method, **options), random.random()

    with devices.unplaced():
        stock, stocks_next = drawn()
        with edgefuse.patch():
            ours, next_draw = drawn()
    assert only_entry().accelerated
    assert ours.is_cuda
    assert torch.equal(ours, stock)
    assert next_draw == stocks_next
