"""The fast paths of ChebConv and TAGConv against the installed PyG."""

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import ChebConv, TAGConv
from torch_geometric.nn.conv import cheb_conv

import edgefuse
from tests.pyg.layers.test_sums import EDGES, E, N, features
from tests.support import INF, NAN, assert_like_stock, csr, outputs_and_gradients

LAYERS = {
    "tag": TAGConv,
    "tag of one hop": lambda i, o: TAGConv(i, o, K=1, bias=False),
    "tag raw": lambda i, o: TAGConv(i, o, K=2, normalize=False),
    "tag reversed": lambda i, o: TAGConv(i, o, flow="target_to_source"),
    "cheb of one hop": lambda i, o: ChebConv(i, o, 2),
    "cheb": lambda i, o: ChebConv(i, o, 3),
    "cheb of five hops": lambda i, o: ChebConv(i, o, 6, bias=False),
    "cheb random walk": lambda i, o: ChebConv(i, o, 4, "rw"),
    "cheb raw": lambda i, o: ChebConv(i, o, 4, None),
    "cheb reversed": lambda i, o: ChebConv(i, o, 4, flow="target_to_source"),
}
EITHER = pytest.mark.parametrize("name", ["tag", "cheb"])
WIDTHS = pytest.mark.parametrize("outputs", [3, 9])


def made(name, outputs):
    layer = LAYERS[name](6, outputs).double()
    if layer.bias is not None:
        nn.init.normal_(layer.bias)
    return layer


def assert_fast(layer, arguments, leaves=()):
    method = assert_like_stock(layer, arguments, leaves).method
    assert "times at width" in method
    return method


@pytest.mark.parametrize("weights", ["none", "fixed", "learned", "signed"])
@WIDTHS
@pytest.mark.parametrize("name", LAYERS)
def test_every_option(name, outputs, weights):
    x = features(N, 6)
    weight = (torch.rand(E).double() + 0.1).requires_grad_(weights == "learned")
    if weights == "signed":
        weight[::9] *= -0.1
    assert_fast(made(name, outputs), (x, EDGES, None if weights == "none" else weight), [x, weight])


@EITHER
def test_the_hops_are_made_at_the_narrower_width(name):
    x = features(N, 6)
    hops = len(made(name, 3).lins) - 1
    assert assert_fast(made(name, 3), (x, EDGES), [x]) == f"projects, then aggregates {hops} times at width 3"
    assert assert_fast(made(name, 9), (x, EDGES), [x]) == f"aggregates {hops} times at width 6, then projects"


@EITHER
@WIDTHS
def test_a_batch_of_signals_on_an_edge_index(name, outputs):
    x = features(2, N, 6)
    assert_fast(made(name, outputs), (x, EdgeIndex(EDGES, sparse_size=(N, N))), [x])


@WIDTHS
def test_each_largest_eigenvalue_has_its_own_laplacian(outputs):
    layer, x, batch = made("cheb", outputs), features(N, 6), torch.arange(N) // 10
    learned = torch.tensor(1.7, dtype=torch.float64, requires_grad=True)
    for largest in (None, 2, 1.5, 3.0, torch.tensor([1.5, 2, 2.5]).double(), learned):
        assert_fast(layer, (x, EDGES, None, batch, largest), [x, learned])


def test_layers_with_other_options_share_a_graph():
    x = features(N, 6)
    for name in [*LAYERS, *LAYERS]:
        assert_fast(made(name, 3), (x, EDGES), [x])


@EITHER
@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("place", ["x", "weight"])
def test_values_that_are_not_finite_spread_as_in_stock(name, poison, place):
    layer, x = made(name, 3), features(N, 6)
    (x if place == "x" else layer.lins[-1].weight).data[2, 0] = poison
    assert assert_fast(layer, (x, EDGES), [x]).startswith("aggregates")


@EITHER
def test_x_may_change_where_stock_does_not_keep_it(name):
    layer = made(name, 3)
    layer.lins[0].requires_grad_(False)

    def gradients():
        x = torch.linspace(0, 1, N * 6).double().view(N, 6)
        out = layer(x, EDGES)
        x.zero_()
        return torch.autograd.grad(out.square().sum(), layer.lins[1].weight)

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock)


@EITHER
@WIDTHS
def test_second_derivatives(name, outputs):
    layer, x = made(name, outputs), features(N, 6)

    def penalty():
        (slope,) = torch.autograd.grad(layer(x, EDGES).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    stock = penalty()
    with edgefuse.patch():
        torch.testing.assert_close(penalty(), stock)


def hooked():
    layer = TAGConv(6, 3)
    for lin in layer.lins:  # stock skips the hooks of all but the first
        lin.register_forward_hook(lambda module, arguments, out: out * 2)
    return layer


@pytest.mark.parametrize(
    ("make", "graph"),
    [
        (hooked, EDGES),
        (lambda: TAGConv(6, 3, aggr="max"), EDGES),
        (lambda: TAGConv(6, 3, normalize=False), csr(EDGES, N, torch.ones(E).double())),
        (lambda: ChebConv(6, 3, 3, aggr="mean"), EDGES),
    ],
)
def test_other_cases_run_the_layer_s_own_code(make, graph):
    x = features(N, 6)
    assert assert_like_stock(make().double(), (x, graph), [x]).method.startswith("its own code")


@EITHER
def test_autocast_gives_stock_s_types(name):
    x = torch.randn(N, 6, requires_grad=True)
    with torch.autocast("cpu"):
        assert_like_stock(LAYERS[name](6, 3), (x, EDGES), [x], rtol=0.05, atol=0.1)


@pytest.mark.parametrize(("owner", "name"), [(cheb_conv, "get_laplacian"), (ChebConv, "__norm__")])
def test_a_replaced_laplacian_is_called(owner, name, monkeypatch):
    layer, x = made("cheb", 3), features(N, 6)
    assert_fast(layer, (x, EDGES), [x])
    original = getattr(owner, name)

    def squared(*args, **kwargs):
        edge_index, weight = original(*args, **kwargs)
        return edge_index, weight.square()

    monkeypatch.setattr(owner, name, squared)
    stock = outputs_and_gradients(layer, (x, EDGES), [x])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES), [x]), stock)


@EITHER
def test_in_float32_it_is_as_accurate_as_stock(name):
    layer, x = LAYERS[name](200, 8), torch.rand(N, 200) + 10
    stock = layer(x, EDGES)
    with edgefuse.patch():
        ours = layer(x, EDGES)
    exact = layer.double()(x.double(), EDGES)
    assert (ours - exact).abs().max() <= 2 * (stock - exact).abs().max() + 4e-7 * exact.abs().max()
