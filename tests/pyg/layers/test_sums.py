"""The fast paths against the installed PyG, over their options."""

import copy

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.nn import APPNP, MLP, GCNConv, GINConv, GraphConv, LGConv, SAGEConv, aggr
from torch_geometric.nn.conv import gcn_conv
from torch_geometric.transforms import GCNNorm

import edgefuse
from edgefuse.core import watch
from tests.support import INF, NAN, LargestTensor, assert_like_stock, csr, outputs_and_gradients, random_edges

N, E = 30, 200
EDGES = random_edges(N, N, E)


def sequential(i, o):
    return nn.Sequential(nn.Linear(i, o), nn.BatchNorm1d(o), nn.ReLU(), nn.Dropout(0.3), nn.Linear(o, o))


LAYERS = {
    "gcn": GCNConv,
    "gcn improved": lambda i, o: GCNConv(i, o, improved=True),
    "gcn cached": lambda i, o: GCNConv(i, o, cached=True, bias=False),
    "gcn no loops": lambda i, o: GCNConv(i, o, add_self_loops=False),
    "gcn raw": lambda i, o: GCNConv(i, o, normalize=False),
    "gcn mean": lambda i, o: GCNConv(i, o, aggr="mean"),
    "gcn max": lambda i, o: GCNConv(i, o, aggr="max"),
    "gcn decomposed": lambda i, o: GCNConv(i, o, decomposed_layers=2),
    "gcn lazy": lambda i, o: GCNConv(-1, o),
    "sage": SAGEConv,
    "sage sum": lambda i, o: SAGEConv(i, o, "sum", normalize=True, bias=False),
    "sage max": lambda i, o: SAGEConv(i, o, "max", project=True),
    "sage project": lambda i, o: SAGEConv(i, o, project=True, root_weight=False),
    "sage several": lambda i, o: SAGEConv(i, o, ["mean", "min", "sum"]),
    "sage module": lambda i, o: SAGEConv(i, o, aggr.MeanAggregation()),
    "sage lazy": lambda i, o: SAGEConv((-1, -1), o),
    "graph": GraphConv,
    "graph min": lambda i, o: GraphConv(i, o, "min", bias=False),
    "graph module": lambda i, o: GraphConv(i, o, aggr.SumAggregation()),
    "gin": lambda i, o: GINConv(sequential(i, o), eps=0.3),
    "gin mlp": lambda i, o: GINConv(MLP([i, o, o], dropout=0.2), train_eps=True),
    "gin linear": lambda i, o: GINConv(nn.Linear(i, o, bias=False), aggr="mean"),
    "gin function": lambda i, o: GINConv(torch.tanh, aggr="max"),
}
WEIGHTED = [name for name in LAYERS if name.startswith(("gcn", "graph"))]
FORMS = {
    "edge_index": lambda weight: EDGES,
    "EdgeIndex": lambda weight: EdgeIndex(EDGES, sparse_size=(N, N)),
    "csr": lambda weight: csr(EDGES, N, weight),
    "coo": lambda weight: csr(EDGES, N, weight).to_sparse_coo(),
}
both_orders = pytest.mark.parametrize("widths", [(12, 3), (3, 12)], ids=["narrowing", "widening"])
pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")


def build(name, widths):
    layer = LAYERS[name](*widths).double()
    for parameter in layer.parameters():
        if not nn.parameter.is_lazy(parameter):
            nn.init.normal_(parameter)  # a bias starts at zero, where nobody would miss it
    return layer


def features(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@both_orders
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_option_on_every_form_of_graph(name, form, widths):
    x = features(N, widths[0])
    assert_like_stock(build(name, widths), (x, FORMS[form](torch.rand(E, dtype=torch.float64) + 0.1)), [x])


@pytest.mark.parametrize("name", ["gcn", "gcn max", "sage", "gin"])
def test_int32_indices_give_what_int64_does(name):
    # Stock is no oracle on int32 itself: torch 2.13 gathers wrongly with an expanded int32 index.
    layer, x = build(name, (5, 3)), features(N, 5)
    expected = outputs_and_gradients(layer, (x, EDGES), [x])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES.int()), [x]), expected)


@both_orders
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", WEIGHTED)
def test_edge_weights(name, learned, widths):
    x, weight = features(N, widths[0]), (torch.rand(E, dtype=torch.float64) + 0.1).requires_grad_(learned)
    assert_like_stock(build(name, widths), (x, EDGES, weight), [x, weight])


@pytest.mark.parametrize("name", ["gcn", "gcn raw", "sage", "graph min"])
def test_learned_values_of_a_sparse_matrix(name):
    x, weight = features(N, 5), (torch.rand(E, dtype=torch.float64) + 0.1).requires_grad_()
    assert_like_stock(build(name, (5, 3)), lambda: (x, csr(EDGES, N, weight)), [x, weight])


@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize("name", ["gcn", "sage max", "graph", "gin"])
def test_a_sorted_edge_index(name, order):
    x, edge_index = (
        torch.randn(N, 5, requires_grad=True),
        EdgeIndex(EDGES, sparse_size=(N, N)).sort_by(order)[0],
    )
    assert_like_stock(build(name, (5, 3)).float(), (x, edge_index), [x], rtol=1e-3, atol=1e-3)


@both_orders
@pytest.mark.parametrize("form", ["pair", "size", "no size", "csr"])
@pytest.mark.parametrize("kind", [SAGEConv, GraphConv])
def test_bipartite(kind, form, widths):
    sources, targets, edge_index = features(N, widths[0]), features(11, 7), random_edges(N, 11, E)
    layer = kind((widths[0], 7), widths[1]).double()
    arguments = {
        "pair": ((sources, targets), edge_index),
        "size": ((sources, None), edge_index, *[None] * (kind is GraphConv), (N, 11)),
        "no size": ((sources, None), edge_index),
        "csr": ((sources, targets), csr(edge_index, (N, 11)).double()),
    }
    assert_like_stock(layer, arguments[form], [sources, targets])


def test_bipartite_gin():
    sources, targets = features(N, 9), features(11, 9)
    assert_like_stock(build("gin", (9, 2)), ((sources, targets), random_edges(N, 11, E)), [sources, targets])


@both_orders
@pytest.mark.parametrize("name", ["gcn", "sage", "sage several", "graph min", "gin linear"])
def test_batches_and_reversed_flow(name, widths):
    layer, x = build(name, widths), features(2, 3, N, widths[0])
    layer.flow = "target_to_source"
    assert_like_stock(layer, (x, EDGES), [x])


@both_orders
def test_a_batchs_result_from_no_grad_may_take_a_learned_offset_in_place(widths):
    layer, x = build("gcn", widths), features(2, N, widths[0])
    offset = features(widths[1])
    with edgefuse.patch(), torch.no_grad():
        out = layer(x, EDGES)
    out.add_(offset).sum().backward()
    assert torch.equal(offset.grad, torch.full_like(offset, 2 * N))


@both_orders
@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("where", ["isolated node", "x", "weight", "parameter"])
@pytest.mark.parametrize("name", ["gcn raw", "graph"])
def test_changing_the_order_keeps_the_nan_pattern(name, where, poison, widths):
    layer, x, weight = build(name, widths), torch.randn(N + 1, widths[0]).double(), torch.rand(E).double()
    parameter = (layer.lin if name == "gcn raw" else layer.lin_rel).weight.data
    {"isolated node": x[N], "x": x[EDGES[0, 0]], "weight": weight, "parameter": parameter[0]}[where][0] = (
        poison
    )
    assert_like_stock(layer, (x.requires_grad_() if name == "gcn raw" else (x, None), EDGES, weight), [x])


@both_orders
@pytest.mark.parametrize("name", ["gcn", "sage", "graph", "gin linear"])
def test_float32_errs_at_most_twice_as_much_as_stock(name, widths):
    layer, x, edge_index = (
        build(name, widths).float(),
        torch.randn(500, widths[0]),
        random_edges(500, 500, 20_000),
    )
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), (x.double(), edge_index))
    stock = outputs_and_gradients(layer, (x, edge_index))
    with edgefuse.patch():
        ours = outputs_and_gradients(layer, (x, edge_index))
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        ulp = torch.finfo(torch.float32).eps * truth.abs().max()
        assert (mine - truth).abs().max() <= 2 * (theirs - truth).abs().max() + 4 * ulp


@pytest.mark.parametrize("mode", ["autocast", torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["gcn", "gcn raw", "sage", "graph", "gin linear"])
def test_half_precision_gives_stocks_types(name, mode):
    dtype = torch.float32 if mode == "autocast" else mode
    x = torch.randn(N, 8, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        assert_like_stock(LAYERS[name](8, 4).to(dtype), (x, EDGES), [x], rtol=0.05, atol=0.3)


def test_double_weights_on_single_features():
    weight = torch.rand(E, dtype=torch.float64, requires_grad=True)
    assert_like_stock(GCNConv(4, 8), (torch.randn(N, 4), EDGES, weight), [weight], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gcn", "sage", "graph", "gin", "gin mlp"])
@both_orders
def test_aggregation_runs_at_the_narrower_width(name, widths):
    entry = assert_like_stock(build(name, widths), (features(N, widths[0]), EDGES))
    assert {kernel.width for kernel in entry.kernels} == {3}


def test_weights_that_are_a_normalisation_become_node_scales():
    data = GCNNorm()(Data(edge_index=EDGES, num_nodes=N))
    arguments = (torch.randn(N, 4), data.edge_index, data.edge_weight)
    assert assert_like_stock(GCNConv(4, 2, normalize=False), arguments).kernels[0].op == "normalised sum"
    data.edge_weight[-1] *= 1.001
    assert assert_like_stock(GCNConv(4, 2, normalize=False), arguments).kernels[0].op == "weighted sum"


@pytest.mark.parametrize("name", ["gcn", "gcn max", "sage", "sage max", "graph", "gin"])
def test_no_edges_by_features_tensor_either_way(name, monkeypatch):
    def largest():
        return LargestTensor(monkeypatch).during(lambda: layer(x, edge_index, *weight).sum().backward())

    layer, x, edge_index = build(name, (16, 16)), features(N, 16), random_edges(N, N, 5000)
    weight = [torch.rand(5000).double().requires_grad_()] * (name in WEIGHTED)
    assert largest() >= 4000 * 16
    with edgefuse.patch():
        assert largest() <= 2 * (5000 + N)


@pytest.mark.parametrize("name", ["sage max", "graph", "gin"])
def test_a_residual_in_place(name):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            bottleneck = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))
            self.conv = {
                "sage max": SAGEConv(8, 8, "max"),
                "graph": GraphConv(8, 2),
                "gin": GINConv(bottleneck),
            }[name]

        def forward(self, x, edge_index):
            x = x * 1
            x += self.conv(x if name == "gin" else (x, None), edge_index).repeat(
                1, 4 if name == "graph" else 1
            )
            return x

    x = features(N, 8)
    assert_like_stock(Residual().double(), (x, EDGES), [x])


@pytest.mark.parametrize("name", ["gcn", "sage", "gin linear"])
def test_training_and_evaluation_give_the_same_bits(name):
    layer, x = build(name, (8, 8)), features(N, 8)
    with edgefuse.patch():
        trained = layer(x, EDGES)
        with torch.no_grad():
            assert torch.equal(layer(x.detach(), EDGES), trained)


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv])
def test_a_lazy_layers_maximum_over_a_sparse_matrix(kind):
    assert_like_stock(kind(-1, 4, aggr="max"), (torch.randn(N, 6), csr(EDGES, N)))


def test_weights_of_both_signs_keep_stocks_order_and_digits():
    x, differences = 1000 + torch.randn(2, 64), torch.tensor([[1.0, -1]]).to_sparse_csr()
    assert_like_stock(
        SAGEConv(64, 1, "sum", root_weight=False), (x, differences.to_dense().repeat(2, 1).to_sparse_csr())
    )
    assert_like_stock(SAGEConv(8, 8), (x[:, :8] - 1000, differences))  # one row, which broadcasts
    entry = assert_like_stock(
        GINConv(nn.Linear(64, 2), eps=-3), (x, torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1]]))
    )
    assert entry.kernels[0].width == 64


def test_learned_weights_may_be_clamped_before_backward():
    layer, x, gradients = GraphConv(8, 2), torch.randn(N, 8), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        weight = torch.linspace(0, 1, E).requires_grad_()
        out = layer(x, EDGES, weight)
        weight.detach().clamp_(max=0.5)
        gradients.append(torch.autograd.grad(out.sum(), [weight, layer.lin_rel.weight]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_replaced_gcn_norm_is_used(monkeypatch):
    monkeypatch.setattr(gcn_conv, "gcn_norm", lambda edge_index, *_: (edge_index, None))
    assert "own code" in assert_like_stock(GCNConv(4, 2), (torch.randn(N, 4), EDGES)).method


def test_several_aggregations_in_chunks_keep_stocks_columns():
    layer = GCNConv(8, 4, aggr=["sum", "max"], bias=False, decomposed_layers=2)
    assert "own code" in assert_like_stock(layer, (torch.randn(N, 8), EDGES)).method


DIFFUSIONS = {
    "appnp": lambda: APPNP(3, 0.2),
    "appnp cached": lambda: APPNP(2, 0.1, cached=True, add_self_loops=False),
    "appnp raw": lambda: APPNP(2, 0.1, normalize=False, aggr="mean"),
    "appnp reversed": lambda: APPNP(2, 0.1, flow="target_to_source"),
    "appnp dropping": lambda: APPNP(2, 0.1, dropout=0.5),
    "light": LGConv,
    "light raw": lambda: LGConv(normalize=False, aggr="max"),
}


@pytest.mark.parametrize("weights", ["none", "fixed", "learned"])
@pytest.mark.parametrize("name", DIFFUSIONS)
def test_layers_that_only_spread_features(name, weights):
    x, weight = features(N, 5), (torch.rand(E).double() + 0.1).requires_grad_(weights == "learned")
    arguments = (x, EDGES) if weights == "none" else (x, EDGES, weight)
    entry = assert_like_stock(DIFFUSIONS[name](), arguments, [x, weight])
    assert entry.method.startswith("aggregates") == (name != "appnp dropping")


@pytest.mark.parametrize("name", ["gcn", "sage", "graph"])
def test_the_aggregate_of_unchanged_input_features_is_kept(name):
    layer, x, runs = build(name, (3, 12)), features(N, 3).detach(), []
    for change in (0, 1):
        x.numpy()[0] += change  # which no version counter sees
        expected = outputs_and_gradients(layer, (x, EDGES))
        with edgefuse.patch(), watch.auditing(lambda *_: runs.append(1)):
            for _ in range(4):
                before = len(runs)
                ours = outputs_and_gradients(layer, (x, EDGES))
                torch.testing.assert_close(ours, expected)
                ours[0].detach().zero_()
        assert not runs[before:]
        assert 1 <= len(runs) <= 2  # a third would start a race that never ends
        runs.clear()
