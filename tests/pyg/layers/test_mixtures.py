"""NNConv and GMMConv, whose edges each have a matrix of their own."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import EdgeIndex
from torch_geometric.nn import MLP, GMMConv, NNConv

import edgefuse
from tests.support import (
    INF,
    NAN,
    LargestTensor,
    assert_like_stock,
    only_entry,
    outputs_and_gradients,
    random_edges,
)

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, EDGES, INPUTS, OUTPUTS, HIDDEN, DIM = 40, 300, 6, 7, 11, 3
MATRIX = INPUTS * OUTPUTS
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def sequential(*between, bias=True):
    return nn.Sequential(nn.Linear(DIM, HIDDEN), *between, nn.Linear(HIDDEN, MATRIX, bias=bias))


NETWORKS = {
    "a Linear": lambda: nn.Linear(DIM, MATRIX),
    "ReLU in place": lambda: sequential(nn.ReLU(inplace=True)),
    "no bias": lambda: sequential(nn.Tanh(), bias=False),
    "dropout and a norm": lambda: sequential(nn.BatchNorm1d(HIDDEN), nn.Dropout(0.3)),
    "nested": lambda: nn.Sequential(nn.Linear(DIM, DIM), nn.SiLU(), sequential(nn.GELU())),
    "PyG's MLP": lambda: MLP([DIM, 5, HIDDEN, MATRIX], dropout=0.2),
    "hidden features with a third dimension": lambda: sequential(nn.Unflatten(1, (1, HIDDEN))),
}
LAYERS = {
    "NNConv": lambda inputs=INPUTS, **options: NNConv(inputs, OUTPUTS, sequential(nn.ReLU()), **options),
    "GMMConv": lambda inputs=INPUTS, **options: GMMConv(inputs, OUTPUTS, DIM, 5, **options),
}


def arguments(nodes=NODES, edges=EDGES, inputs=INPUTS):
    x = torch.randn(nodes, inputs, requires_grad=True)
    return x, random_edges(nodes, nodes - 2, edges), torch.rand(edges, DIM, requires_grad=True)


def like_stock(layer, given, **options):
    if layer.bias is not None:
        nn.init.normal_(layer.bias)
    leaves = [
        each for each in (*(given[0] if type(given[0]) is tuple else given[:1]), given[2]) if each is not None
    ]
    return assert_like_stock(layer, given, leaves, **CLOSE | options)


@pytest.mark.parametrize("network", NETWORKS)
def test_networks(network):
    entry = like_stock(NNConv(INPUTS, OUTPUTS, NETWORKS[network](), aggr="mean"), arguments())
    assert ("for each edge" in entry.method) == ("third dimension" in network)


def test_a_network_runs_once_and_is_left_as_it_was():
    layer, given = NNConv(INPUTS, OUTPUTS, NETWORKS["PyG's MLP"]()), arguments()
    twin = copy.deepcopy(layer)
    for module, context in ((layer, edgefuse.patch), (twin, torch.enable_grad)):
        torch.manual_seed(0)
        with context():
            module(*given)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
    assert layer.nn.plain_last and only_entry().accelerated


def test_edge_types_may_be_looked_up():
    layer = NNConv(INPUTS, OUTPUTS, nn.Sequential(nn.Embedding(4, HIDDEN), nn.Linear(HIDDEN, MATRIX)))
    like_stock(layer, (*arguments()[:2], torch.randint(4, (EDGES,))))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "options", [{"aggr": "add"}, {"aggr": "mean", "bias": False}, {"flow": "target_to_source"}], ids=str
)
def test_options(kind, options):
    like_stock(LAYERS[kind](**options), arguments())


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("has_targets", [True, False])
def test_two_sets_of_nodes(kind, has_targets):
    x, _, edge_attr = arguments()
    targets = torch.randn(25, 4, requires_grad=True) if has_targets else None
    like_stock(
        LAYERS[kind]((INPUTS, 4)), ((x, targets), random_edges(NODES, 24, EDGES), edge_attr, (NODES, 25))
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_strides_an_edge_index_subclass_and_float64(kind):
    x = torch.randn(NODES, 2 * INPUTS, dtype=torch.float64)[:, ::2].requires_grad_()
    edge_attr = torch.rand(DIM, EDGES, dtype=torch.float64).t()
    edge_index = EdgeIndex(random_edges(NODES, NODES, EDGES), sparse_size=(NODES, NODES))
    layer = LAYERS[kind]().double()
    like_stock(
        layer,
        (x, edge_index, edge_attr if kind == "NNConv" else edge_attr.contiguous()),
        rtol=1e-11,
        atol=1e-11,
    )


def test_a_gaussian_of_no_width():
    layer = LAYERS["GMMConv"]()
    layer.sigma.data[1, 2] = 0
    like_stock(layer, arguments())


def test_gaussians_of_a_wide_input_are_summed_after_the_projection():
    assert like_stock(GMMConv(30, OUTPUTS, DIM, 5), arguments(inputs=30)).method.startswith("projects")


@pytest.mark.parametrize(
    "make",
    [
        lambda: NNConv(32, 32, nn.Sequential(nn.Linear(DIM, 64), nn.ReLU(), nn.Linear(64, 32 * 32))),
        lambda: GMMConv(32, 32, DIM, 25),
    ],
    ids=LAYERS,
)
def test_the_error_against_float64_is_like_stock_s(make):
    layer, (x, edge_index, edge_attr) = make(), arguments(600, 6000, 32)
    stock = outputs_and_gradients(layer, (x, edge_index, edge_attr), [x, edge_attr])
    wide = [each.detach().double().requires_grad_() for each in (x, edge_attr)]
    exact = outputs_and_gradients(copy.deepcopy(layer).double(), (wide[0], edge_index, wide[1]), wide)
    with edgefuse.patch():
        ours = outputs_and_gradients(layer, (x, edge_index, edge_attr), [x, edge_attr])
    assert only_entry().accelerated
    for mine, theirs, true in zip(ours[:-1], stock[:-1], exact[:-1], strict=True):
        assert (mine - true).norm() <= 2 * (theirs - true).norm() + 3 * torch.finfo().eps * true.norm()


@pytest.mark.parametrize("kind", LAYERS)
def test_second_derivatives(kind):
    layer, (x, edge_index, edge_attr) = LAYERS[kind](aggr="mean"), arguments()

    def gradients():
        energy = layer(x, edge_index, edge_attr).tanh().sum()
        forces = torch.autograd.grad(energy, [x, edge_attr], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in forces), [x, *layer.parameters()])

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock, **CLOSE)
    assert only_entry().accelerated


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("place", ["x", "edge_attr", "weight"])
def test_values_that_are_not_finite_spread_as_in_stock(kind, value, place):
    layer, (x, edge_index, edge_attr) = LAYERS[kind](), arguments()
    weight = layer.g if kind == "GMMConv" else layer.nn[-1].weight
    {"x": x, "edge_attr": edge_attr, "weight": weight}[place].data[3, 1] = value
    stock = outputs_and_gradients(layer, (x, edge_index, edge_attr), [x, edge_attr])
    with edgefuse.patch():
        ours = outputs_and_gradients(layer, (x, edge_index, edge_attr), [x, edge_attr])
    torch.testing.assert_close(ours, stock, equal_nan=True, **CLOSE)


def test_inputs_that_stock_does_not_save_may_be_changed_before_backward():
    layer = NNConv(INPUTS, OUTPUTS, nn.Linear(DIM, MATRIX), root_weight=False).requires_grad_(False)
    leaf, edge_index, features = arguments()

    def gradient():
        x, edge_attr = leaf * 1, features.detach().clone()
        out = layer(x, edge_index, edge_attr)
        for each in (x, edge_attr, *layer.nn.parameters()):
            each.detach().mul_(2)
        for each in layer.nn.parameters():
            each.div_(2)
        return torch.autograd.grad(out.square().sum(), leaf)

    stock = gradient()
    with edgefuse.patch():
        torch.testing.assert_close(gradient(), stock, **CLOSE)
    assert only_entry().accelerated


def test_a_network_that_changes_lazy_edge_features_in_place(small_stages):
    layer = NNConv(INPUTS, OUTPUTS, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(DIM, MATRIX)))
    x, edge_index, _ = arguments()

    def results():
        edge_attr = x[edge_index[0]][:, :DIM] * 2
        earlier = edge_attr + 1
        out = layer(x, edge_index, edge_attr)
        return out, earlier, edge_attr, torch.autograd.grad(out.sum() + earlier.sum() + edge_attr.sum(), x)

    stock = results()
    with edgefuse.patch():
        torch.testing.assert_close(results(), stock, **CLOSE)


def _hooked(module):
    module.register_forward_hook(lambda _, __, out: out * 2)
    return module


REFUSED = {
    "a max": lambda: LAYERS["NNConv"](aggr="max"),
    "an activation at the end": lambda: NNConv(INPUTS, OUTPUTS, sequential().append(nn.Tanh())),
    "an MLP that ends with a norm": lambda: NNConv(INPUTS, OUTPUTS, MLP([DIM, MATRIX], plain_last=False)),
    "an MLP that ends with dropout": lambda: NNConv(INPUTS, OUTPUTS, MLP([DIM, 5, MATRIX], dropout=[0, 0.5])),
    "a hook on the network": lambda: NNConv(INPUTS, OUTPUTS, _hooked(sequential())),
    "a hook on its last Linear": lambda: NNConv(
        INPUTS, OUTPUTS, nn.Sequential(_hooked(nn.Linear(DIM, MATRIX)))
    ),
    "a function for a network": lambda: NNConv(INPUTS, OUTPUTS, lambda each: each.repeat(1, MATRIX // DIM)),
    "separate Gaussians": lambda: LAYERS["GMMConv"](separate_gaussians=True),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_forms_run_the_layer_s_own_code(name):
    layer, given = REFUSED[name](), arguments()
    stock = outputs_and_gradients(layer, given, given[::2])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, given, given[::2]), stock, **CLOSE)
    assert not only_entry().accelerated or "own code" in only_entry().method


def test_a_graph_with_fewer_edges_than_nodes_keeps_its_matrices():
    entry = like_stock(LAYERS["NNConv"](), arguments(edges=30), accelerated=False)
    assert "so few edges" in str(entry.fallbacks)


def test_a_replaced_dropout_runs_at_the_end_of_an_mlp(monkeypatch):
    monkeypatch.setattr(functional, "dropout", lambda x, p, training: x * 2)
    like_stock(NNConv(INPUTS, OUTPUTS, MLP([DIM, HIDDEN, MATRIX])), arguments(), accelerated=False)


@pytest.mark.parametrize("kind", LAYERS)
def test_bad_input_raises_as_in_stock(kind):
    layer, (x, edge_index, edge_attr) = LAYERS[kind](), arguments()
    beyond = edge_index.clone()
    beyond[0, 5] = NODES
    for given in ((x, beyond, edge_attr), (x, edge_index, edge_attr[1:]), (x[:, 1:], edge_index, edge_attr)):
        with pytest.raises((IndexError, RuntimeError)) as stock:
            layer(*given)
        with edgefuse.patch(), pytest.raises(stock.type):
            layer(*given)


def test_no_edge_s_matrix_is_made(monkeypatch):
    layer, given = LAYERS["NNConv"](), arguments()
    with edgefuse.patch():
        largest = LargestTensor(monkeypatch).during(lambda: layer(*given).sum().backward())
    assert largest <= EDGES * HIDDEN


@pytest.mark.parametrize(("edges", "is_accelerated"), [(900, False), (1100, True)])
def test_the_size_rule_counts_the_elements_of_the_matrices(edges, is_accelerated, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    with edgefuse.patch():
        NNConv(64, 64, nn.Linear(DIM, 64 * 64))(*arguments(edges=edges, inputs=64))
    assert only_entry().accelerated == is_accelerated


@pytest.mark.parametrize("kind", LAYERS)
def test_the_compiler_and_autocast_get_stock_s_results(kind):
    layer, given = LAYERS[kind](), arguments()
    with torch.autocast("cpu", torch.bfloat16):
        narrow = layer(*given)
    stock = layer(*given)
    with edgefuse.patch():
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(layer(*given), narrow, rtol=0.05, atol=0.05)
        torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(*given), stock)
