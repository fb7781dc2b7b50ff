"""GATConv's folded scores, and the features of the attention layers' self loops, against the installed PyG."""

import pytest
import torch
from torch_geometric.nn import GATConv, GATv2Conv

import edgefuse
from edgefuse.pyg.blocks import loop_features
from tests.pyg.layers.test_attention import EDGES, E, N, assert_fast, build, features
from tests.support import (
    INF,
    NAN,
    LargestTensor,
    assert_as_accurate_under_autocast,
    outputs_and_gradients,
    random_edges,
)

GRAPHS = {
    "with loops": torch.cat([EDGES[:, 3:], torch.tensor([[0, 0, 7], [0, 0, 7]])], 1),
    "without loops": torch.stack([(EDGES[1] + 1 + EDGES[0] % (N - 1)) % N, EDGES[1]]),
    "only loops": EDGES[[0, 0]],
}
each_use = pytest.mark.parametrize("learned", [False, True], ids=["constant", "learned"])


@each_use
@pytest.mark.parametrize("fill_value", ["mean", "add", "max", 0.5, torch.arange(3.0)], ids=str)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_fill_values(flow, fill_value, learned):
    x = features(N, 6)
    edge_attr = features(E, 3).requires_grad_(learned)
    layer = build(GATConv, heads=2, edge_dim=3, fill_value=fill_value, flow=flow)
    assert_fast(layer, (x, GRAPHS["with loops"], edge_attr), [x, edge_attr])


@each_use
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("kind", [GATConv, GATv2Conv])
def test_a_loop_gets_the_mean_of_the_other_edges(kind, graph, learned):
    x = features(N, 6)
    edge_attr = features(E, 3).requires_grad_(learned)
    assert_fast(build(kind, heads=2, edge_dim=3), (x, GRAPHS[graph], edge_attr), [x, edge_attr])


@pytest.mark.parametrize(("shape", "width"), [((E,), 1), ((3, E), 3)], ids=["vector", "transposed"])
def test_strides(shape, width):
    edge_attr = features(*shape).detach().t()
    assert_fast(build(GATConv, heads=2, edge_dim=width), (features(N, 6), EDGES, edge_attr))


@pytest.mark.parametrize("targets", [11, N + 4])
def test_bipartite(targets):
    pair = features(N, 6), features(targets, 4)
    edge_index = random_edges(N, min(N, targets), E)
    edge_attr = features(E, 3)
    assert_fast(
        build(GATConv, (6, 4), heads=2, edge_dim=3), (pair, edge_index, edge_attr), [*pair, edge_attr]
    )


@pytest.mark.cpu_tensors
def test_loop_features_are_kept_until_their_content_changes(monkeypatch):
    builds = []
    joined = loop_features._joined
    monkeypatch.setattr(loop_features, "_joined", lambda *given: builds.append(1) or joined(*given))
    layer = build(GATConv, heads=2, edge_dim=3)
    arguments = (features(N, 6), EDGES, features(E, 3).detach())
    arguments[2].numpy()[0] += 17  # which no other test's features have
    with edgefuse.patch(), torch.inference_mode():
        layer(*arguments)
    assert_fast(layer, arguments)
    assert len(builds) == 1
    arguments[2].numpy()[5:9] *= 3
    assert_fast(layer, arguments)
    assert len(builds) == 2


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize(
    "poisoned", ["x", "edge_attr", "lin.weight", "lin_edge.weight", "att_src", "att_edge"]
)
def test_values_that_are_not_finite_give_stocks_output(poisoned, value):
    layer = build(GATConv, heads=2, edge_dim=3)
    tensors = {"x": features(N, 6), "edge_attr": features(E, 3), **dict(layer.named_parameters())}
    tensors[poisoned].data.view(-1)[7] = value
    arguments = (tensors["x"], GRAPHS["without loops"], tensors["edge_attr"])
    stock = layer(*arguments)
    with edgefuse.patch():
        torch.testing.assert_close(layer(*arguments), stock, equal_nan=True)
    assert "fused attention" in edgefuse.report().layers[0].method


def test_second_derivatives():
    layer = build(GATConv, heads=2, edge_dim=3, bias=False)
    leaves = [features(N, 6), features(E, 3)]
    runs = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        out = layer(leaves[0], GRAPHS["with loops"], leaves[1])
        first = torch.autograd.grad(out.tanh().sum(), leaves, create_graph=True)
        runs.append(
            torch.autograd.grad(sum(each.square().sum() for each in first), [*leaves, *layer.parameters()])
        )
    torch.testing.assert_close(*runs)


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [12, 50], ids=["narrow", "wide"])
def test_autocast_is_as_accurate_as_stock(inputs, dtype):
    layer = GATConv(inputs, 8, heads=3, edge_dim=5)
    x = torch.randn(300, inputs).to(dtype)
    edge_attr = torch.randn(3000, 5).to(dtype)
    entry = assert_as_accurate_under_autocast(layer, x, random_edges(300, 300, 3000), edge_attr)
    assert "fused attention" in entry.method


@pytest.mark.cpu_tensors
def test_autocast_makes_no_row_of_features_for_each_edge(monkeypatch):
    layer = GATConv(6, 16, heads=2, edge_dim=3)
    arguments = (torch.randn(N, 6), random_edges(N, N, 5000), torch.randn(5000, 3))
    with edgefuse.patch(), torch.autocast("cpu"):
        largest = LargestTensor(monkeypatch).during(lambda: layer(*arguments).sum().backward())
    assert largest <= (5000 + N) * 3


class ChangesItsInputs(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_attr):
        x = x.clone()
        edge_attr = edge_attr.clone()
        out = self.conv(x, EDGES, edge_attr)
        with torch.no_grad():
            for tensor in (x, edge_attr, self.conv.lin.weight, self.conv.lin_edge.weight):
                tensor.zero_()
        return out


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("reason", ["autocast", "frozen weights"])
def test_what_stock_does_not_save_may_change_before_backward(reason):
    model = ChangesItsInputs(GATConv(6, 5, heads=2, edge_dim=3, add_self_loops=False))
    for lin in (model.conv.lin, model.conv.lin_edge):
        lin.requires_grad_(reason == "autocast")
    arguments = (torch.randn(N, 6), torch.randn(E, 3))
    with torch.autocast("cpu", enabled=reason == "autocast"):
        stock = outputs_and_gradients(model, arguments)
        with edgefuse.patch():
            ours = outputs_and_gradients(model, arguments)
    torch.testing.assert_close(ours, stock, rtol=0.05, atol=0.2)
    assert "fused attention" in edgefuse.report().layers[0].method
