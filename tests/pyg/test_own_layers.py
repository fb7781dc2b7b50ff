"""Layers that users write, on lazy tensors."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn import (
    APPNP,
    GAT,
    EdgeConv,
    GATConv,
    HeteroConv,
    LEConv,
    MessagePassing,
    SGConv,
    to_hetero,
)
from torch_geometric.nn.conv import gcn_conv
from torch_geometric.utils import add_self_loops, softmax

import edgefuse
from edgefuse.backends.cpu import recycling
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.pyg import graph_functions
from tests.support import (
    LargestTensor,
    assert_like_stock,
    column,
    csr,
    edges,
    expect,
    only_entry,
    outputs_and_gradients,
    random_edges,
    torchscript,
)

N, E, W = 30, 2000, 12
EDGES = random_edges(N, N, E)


class Gated(MessagePassing):
    def __init__(self, aggr="sum", **options):
        super().__init__(aggr, **options)
        self.a, self.b, self.v = nn.Linear(W, W), nn.Linear(W, W), nn.Linear(W, W)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        # propagate_type: (a: torch.Tensor, b: torch.Tensor, v: torch.Tensor)
        return self.propagate(edge_index, a=self.a(x), b=self.b(x), v=self.v(x))

    def message(self, a_i: torch.Tensor, b_j: torch.Tensor, v_j: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(a_i + b_j) * v_j


class Attends(MessagePassing):
    """As in a tutorial: bipartite, with heads, and it keeps a tensor for later."""

    def __init__(self):
        super().__init__("sum", node_dim=0)
        self.vector = nn.Parameter(torch.randn(1, 2, W))

    def forward(self, x, edge_index):
        pair = x if isinstance(x, tuple) else (x, x)
        return self.propagate(edge_index, x=tuple(part.view(-1, 2, W // 2) for part in pair)).flatten(1)

    def message(self, x_i, x_j, index, size_i):
        self.scores = (torch.cat([x_i, x_j], -1) * self.vector).sum(-1)
        return softmax(nn.functional.leaky_relu(self.scores), index, num_nodes=size_i).unsqueeze(-1) * x_j


class OnEdges(MessagePassing):
    def forward(self, x, edge_index):
        return self.edge_updater(edge_index, x=x)

    def edge_update(self, x_i, x_j):
        return (x_i - x_j).abs()


class Doubles(MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_j):
        return 2 * x_j


def features(rows=N):
    return torch.randn(rows, W, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "std", "softmax", ["min", "mean"]], ids=str)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_aggregations_and_flows(aggr, flow):
    x = features()
    assert_like_stock(Gated(aggr, flow=flow).double(), (x, EDGES), [x])


@pytest.mark.parametrize(
    "graph",
    [EdgeIndex(EDGES, sparse_size=(N, N)).sort_by("col")[0], EDGES.t().contiguous().t(), csr(EDGES, N)],
    ids=["EdgeIndex", "view", "csr"],
)
def test_forms_of_graph(graph):
    x = features()
    assert_like_stock(Gated().double(), (x, graph), [x])


@pytest.mark.parametrize("make", [Gated, lambda: Gated("max"), Attends])
def test_no_edges_by_features_tensor_either_way(make, monkeypatch):
    layer, x = make().double(), features()
    with edgefuse.patch():
        assert LargestTensor(monkeypatch).during(lambda: layer(x, EDGES).sum().backward()) <= 2 * E
    assert (only_entry().accelerated, only_entry().made_real) == (True, {})


@pytest.mark.parametrize("targets", [5, 29, 31, 200])
def test_bipartite_with_nodes_that_have_no_edges(targets):
    pair = features(), features(targets)
    assert_like_stock(Attends().double(), (pair, random_edges(N - 4, targets, E)), pair)


def test_a_maximum_keeps_stocks_ties():
    x = column(0, -2, 4, 4, grad=True)
    with edgefuse.patch():
        Doubles("max")(x, edges("0>2 1>2 2>0 3>0")).sum().backward()
    expect(x.grad, [1, 0, 1, 1])
    assert only_entry().accelerated


@pytest.mark.parametrize(
    ("text", "value"), [("-1>0 0>1", "-1"), ("0>-1 0>1", "-1"), ("3>0 0>1", "3"), ("0>3 0>1", "3")]
)
def test_bad_indices_get_stocks_error(text, value):
    with edgefuse.patch(), pytest.raises((IndexError, RuntimeError, ValueError), match=value):
        Doubles()(column(1, 2, 3), edges(text))


def test_what_a_layer_returns_is_real():
    x = features()
    assert_like_stock(OnEdges(), (x, EDGES), [x], accelerated=False)
    with edgefuse.patch():
        assert type(OnEdges()(x, EDGES)) is torch.Tensor


def test_a_tensor_that_the_layer_kept_still_works():
    layer, x, results = Attends().double(), features(), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        out = layer(x, EDGES)
        penalty = layer.scores.square()
        assert isinstance(penalty, Lazy) == (switch is edgefuse.patch)  # it stays lazy after the layer's call
        assert type(penalty.sum()) is torch.Tensor
        results.append(
            [penalty, *torch.autograd.grad(out.sum() + penalty.sum(), [x, layer.vector, layer.scores])]
        )
        with torch.no_grad():
            layer(x, EDGES)
        assert b"edgefuse" not in pickle.dumps(layer)
        results[-1].append(copy.deepcopy(layer).scores)
    torch.testing.assert_close(results[1], results[0], allow_subclasses=True)


def test_a_residual_in_place_and_inference_mode():
    layer, x, gradients = Attends().double(), features(), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        with torch.inference_mode():
            evaluated = layer(x.detach().clone(), EDGES)
        hidden = x * 1
        hidden += layer(hidden, EDGES)
        gradients.append([evaluated, *torch.autograd.grad(hidden.square().sum(), x)])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [Gated, Attends])
def test_checkpointing(make, reentrant):
    layer, gradients = make().double(), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.manual_seed(0)
        x = features()
        checkpoint(layer, x, EDGES, use_reentrant=reentrant).square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("make", [Gated, Attends])
def test_second_derivatives(make):
    layer, x, results = make().double(), features(), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        (first,) = torch.autograd.grad(layer(x, EDGES).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), [x, *layer.parameters()]))
    torch.testing.assert_close(*results)


def test_autocast():
    """Stock sums in bfloat16 and we in float32, so both are held against float64."""
    layer, x = Gated("mean"), torch.randn(N, W, requires_grad=True)
    wide = x.detach().double().requires_grad_()
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), (wide, EDGES), [wide])
    with torch.autocast("cpu"):
        stock = outputs_and_gradients(layer, (x, EDGES), [x])
        with edgefuse.patch():
            ours = outputs_and_gradients(layer, (x, EDGES), [x])
    assert only_entry().accelerated
    assert [each.dtype for each in ours] == [each.dtype for each in stock]
    for mine, true in zip(ours, exact, strict=True):
        assert (mine - true).norm() <= 2 * torch.finfo(torch.bfloat16).eps * true.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [Gated, lambda: APPNP(2, 0.1), lambda: SGConv(W, 3)])
def test_torchscript_and_compile_see_stock_code(make):
    layer, x = make(), torch.randn(N, W)
    expected = layer(x, EDGES)
    torch.compiler.reset()
    with edgefuse.patch():
        torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x, EDGES), expected)
        torch.testing.assert_close(torchscript().script(layer)(x, EDGES), expected)


def test_an_explainer_finds_stocks_mask():
    model, x, masks = GAT(W, 8, 2, heads=2).double(), features().detach(), []
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.manual_seed(0)
        masks.append(
            Explainer(model, GNNExplainer(epochs=5), "model", config, edge_mask_type="object")(
                x, EDGES, index=0
            ).edge_mask
        )
    torch.testing.assert_close(*masks)
    convs = [entry for entry in edgefuse.report().layers if entry.kind.startswith("GATConv")]
    assert [(entry.fallbacks, entry.made_real) for entry in convs] == [({}, {})] * 2


@pytest.mark.cpu_kernels
@pytest.mark.cpu_tensors
@pytest.mark.parametrize(("count", "is_fused"), [(13_000, False), (30_000, True)])
def test_an_explained_layer_needs_as_many_edges_as_one_without_a_fast_path(count, is_fused, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, edge_index = GATConv(64, 8, heads=8), random_edges(1000, 1000, count)
    set_masks(layer, torch.randn(count), edge_index)
    with edgefuse.patch():
        layer(torch.randn(1000, 64), edge_index)
    assert only_entry().accelerated == is_fused


def test_an_explainer_with_its_own_explain_message_gets_real_messages():
    layer, seen = Doubles(), []

    def explain_message(self, inputs):
        seen.append(type(inputs))
        return inputs

    layer.explain_message = explain_message.__get__(layer)
    layer.explain = True
    with edgefuse.patch():
        layer(features(), EDGES)
    assert seen == [torch.Tensor]
    assert not only_entry().accelerated


@pytest.mark.cpu_kernels
@pytest.mark.cpu_tensors
def test_a_score_after_an_activation_has_no_gradient_of_edges_by_features(small_stages):
    class Scored(MessagePassing):
        def __init__(self):
            super().__init__(node_dim=0)
            self.vector = nn.Parameter(torch.randn(1, 2, W))

        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x.view(N, 2, W))

        def message(self, x_i, x_j, index):
            hidden = (x_i + x_j).tanh()
            hidden.grad_fn.register_prehook(lambda gradients: seen.append(type(gradients[0])))
            return softmax((hidden * self.vector).sum(-1), index).unsqueeze(-1) * x_j

    seen, x = [], torch.randn(N, 2 * W, requires_grad=True)
    assert_like_stock(Scored(), (x, EDGES), [x], rtol=1e-4, atol=1e-4)
    assert seen == [torch.Tensor, Lazy, Lazy]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Attends()

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", ["to_hetero", "HeteroConv"])
def test_heterogeneous_models(wrap):
    graphs = {("a", "to", "b"): random_edges(N, 9, E), ("b", "to", "a"): random_edges(9, N, E)}
    x = {"a": features(), "b": features(9)}
    model = (
        to_hetero(Model(), (list(x), list(graphs)))
        if wrap == "to_hetero"
        else HeteroConv({r: Attends() for r in graphs})
    )
    expected = model.double()(x, graphs)
    with edgefuse.patch():
        torch.testing.assert_close(model(x, graphs), expected)
    assert [entry.method for entry in edgefuse.report().layers] == [
        "its own code, with its messages fused"
    ] * 2


@pytest.mark.parametrize("graph", [EDGES, csr(EDGES, N)], ids=["edge_index", "csr"])
def test_gcn_norm_runs_once_for_all_layers(graph, monkeypatch):
    runs, scatter = [], gcn_conv.scatter
    monkeypatch.setattr(gcn_conv, "scatter", lambda *a, **k: runs.append(1) or scatter(*a, **k))
    layers, x = [SGConv(W, 3), SGConv(W, 2, K=2)], torch.randn(N, W)
    with edgefuse.patch():
        with torch.inference_mode():
            layers[0](x, graph)
        outs = [layer(x.requires_grad_(), graph) for layer in layers * 2]
    assert len(runs) == 1
    torch.testing.assert_close(outs, [layer(x, graph) for layer in layers * 2])
    assert torch.autograd.grad(outs[0].sum(), x)[0].isfinite().all()


class Scribbles(MessagePassing):
    def forward(self, x, edge_index, weight):
        edge_index, weight = add_self_loops(edge_index, weight, fill_value=2.0, num_nodes=len(x))
        out = self.propagate(edge_index, x=x, weight=weight)
        edge_index.zero_()
        weight.zero_()
        return out

    def message(self, x_j, weight):
        return weight.view(-1, 1) * x_j


def test_remembered_results_are_copies_and_follow_their_inputs(monkeypatch):
    stored, store = [], graph_functions._store
    monkeypatch.setattr(graph_functions, "_store", lambda *arguments: stored.append(1) or store(*arguments))
    graph, weight = edges("0>1 1>0"), torch.ones(2)
    with edgefuse.patch():
        for _ in range(3):
            expect(Scribbles()(column(1, 5), graph, weight), [7, 11])
        assert len(stored) == 2  # one call's two results
        weight.numpy()[:] = 3
        expect(Scribbles()(column(1, 5), graph, weight), [17, 13])


@pytest.mark.cpu_kernels
def test_a_large_scatter_starts_from_zeros_in_our_own_memory(monkeypatch):
    shapes = []

    def used(shape, dtype):
        shapes.append(shape)
        return torch.full(shape, float("nan"), dtype=dtype)

    monkeypatch.setattr(
        "edgefuse.frontend.lazy.dispatch.memory", SimpleNamespace(empty=used, MIN_RECYCLED_BYTES=1)
    )
    x = torch.randn(50, 16, requires_grad=True)
    assert_like_stock(LEConv(16, 16), (x, random_edges(50, 50, 300)), [x], rtol=1e-4, atol=1e-4)
    assert (50, 16) in shapes


@pytest.mark.cpu_kernels
@pytest.mark.cpu_tensors
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_layer_keeps_the_pool_of_its_stages_until_it_goes_or_the_patch_does(is_deleted, small_stages):
    conv = EdgeConv(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 16)))
    with edgefuse.patch():
        conv(torch.randn(50, 16), random_edges(50, 50, 300)).sum().backward()
        gc.collect()
        assert recycling._pool() is not None
        if is_deleted:
            del conv
            gc.collect()
            assert recycling._pool() is None
    assert recycling._pool() is None
