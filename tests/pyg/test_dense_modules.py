"""A Linear module on a bag of words, wherever the program calls it, and on any matrix in a graph model."""

import pickle

import pytest
import torch
import torch_geometric.nn
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.data import Batch, Data, HeteroData

import edgefuse
from edgefuse.backends.cpu import products
from edgefuse.pyg import dense_modules
from edgefuse.runtime import matmul, provenance
from tests import machines
from tests.support import (
    INF,
    NAN,
    assert_like_stock,
    doubling,
    doubling_hook,
    only_entry,
    outputs_and_gradients,
    random_edges,
)

pytestmark = [
    pytest.mark.cpu_kernels,
    pytest.mark.skipif(not matmul.has_fast_kernels(), reason="this CPU keeps torch's products"),
]
ROWS, FEATURES, WIDTH = 1030, 701, 47
KINDS = [nn.Linear, torch_geometric.nn.Linear]
WRAPPED = [*KINDS, nn.Sequential, torch_geometric.nn.MLP, nn.GRUCell]


@pytest.fixture(autouse=True)
def _without_compiler():
    torch.compiler.reset()  # which an earlier test has used


def words(share=0.02):
    return torch.rand(ROWS, FEATURES) * (torch.rand(ROWS, FEATURES) < share)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_are_stocks(kind, bias):
    x = words().requires_grad_()
    entry = assert_like_stock(kind(FEATURES, WIDTH, bias=bias), (x,), [x], rtol=1e-5, atol=1e-5)
    assert entry.name == "Linear"


def test_every_call_gives_the_same_bits_and_may_be_changed_in_place():
    model, x = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(inplace=True)), words()
    with edgefuse.patch():
        first, second = (outputs_and_gradients(model, (x,)) for _ in range(2))
        with torch.inference_mode():
            assert torch.equal(model(x), first[0])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert only_entry().calls == 3


@pytest.mark.parametrize("value", [NAN, INF])
def test_zero_times_a_weight_that_is_not_finite_is_nan(value):
    layer = nn.Linear(FEATURES, WIDTH)
    layer.weight.data[3, 5] = value
    assert_like_stock(layer, (words(),), rtol=1e-5, atol=1e-5)


def test_second_derivatives():
    layer, x = nn.Linear(FEATURES, WIDTH), words().requires_grad_()

    def penalty_gradient():
        (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), layer.weight)

    stock = penalty_gradient()
    with edgefuse.patch():
        torch.testing.assert_close(penalty_gradient(), stock)
    assert only_entry().accelerated


INPUTS_OF_OTHER_MODELS = {
    "dense": lambda: torch.randn(ROWS, FEATURES),
    "after a ReLU": lambda: torch.randn(ROWS, FEATURES).relu(),
    "an activation with history": lambda: words().requires_grad_() * 2,
    "a batch of sequences": lambda: words().view(2, -1, FEATURES),
    "few rows": lambda: words()[:500],
    "a sparse matrix": lambda: words().to_sparse(),
}


@pytest.mark.parametrize("name", INPUTS_OF_OTHER_MODELS)
def test_other_inputs_keep_torchs_bits(name):
    layer, x = nn.Linear(FEATURES, WIDTH), INPUTS_OF_OTHER_MODELS[name]()
    stock = layer(x)
    with edgefuse.patch():
        assert torch.equal(layer(x), stock)
    assert not edgefuse.report().layers


CHANGES = {
    "a hook": lambda layer: layer.register_forward_hook(doubling_hook),
    "a global hook": lambda _: nn.modules.module.register_module_forward_hook(doubling_hook),
    "F.linear": lambda _: doubling(functional, "linear"),
    "its forward": lambda layer: doubling(layer, "forward"),
    "the class's forward": lambda _: doubling(nn.Linear, "forward"),
    "the call of all modules": lambda _: doubling(nn.Module, "__call__"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_whatever_the_program_put_on_the_way_runs(name):
    layer, x = nn.Linear(FEATURES, WIDTH), words()
    stock = layer(x)
    with edgefuse.patch(), CHANGES[name](layer):
        assert torch.equal(layer(x), stock * 2)


def test_modes_autocast_and_tracers_see_torchs_product():
    layer, x = nn.Linear(FEATURES, WIDTH), words()
    stock = layer(x)
    with edgefuse.patch():
        with FlopCounterMode(display=False) as counter:
            layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
        model = nn.Sequential(layer)
        copies = [
            torch.jit.trace(model, x),
            torch.jit.script(model),
            torch.export.export(model, (x,)).module(),
        ]
        assert all(torch.equal(each(x), stock) for each in copies)
    assert counter.get_total_flops() == 2 * ROWS * FEATURES * WIDTH


def test_fx_sees_the_module_and_a_pickle_holds_nothing_of_ours():
    model = nn.Sequential(nn.Linear(FEATURES, WIDTH))
    with edgefuse.patch():
        assert [node.op for node in torch.fx.symbolic_trace(model).graph.nodes][1] == "call_module"
        assert b"edgefuse" not in pickle.dumps(model)


def test_a_checkpoint_may_be_recomputed_after_the_patch_has_ended():
    layer, x = nn.Linear(FEATURES, WIDTH), words().requires_grad_()
    stock = torch.autograd.grad(layer(x).sin().sum(), layer.weight)
    with edgefuse.patch():
        out = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), layer.weight), stock)


def test_a_lazy_module_and_a_wrong_width_behave_as_in_stock():
    with edgefuse.patch():
        for layer in (nn.LazyLinear(WIDTH), torch_geometric.nn.Linear(-1, WIDTH)):
            x = words()
            torch.testing.assert_close(layer(x), layer(x))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            nn.Linear(FEATURES + 1, WIDTH)(words())
    assert only_entry().calls == 2


def test_a_wrapper_that_someone_kept_runs_stock_after_the_patch():
    layer, x = nn.Linear(FEATURES, WIDTH), words()
    with edgefuse.patch():
        kept = nn.Linear.__call__
    assert torch.equal(kept(layer, x), layer(x))
    assert not edgefuse.report().layers


def test_the_compiler_never_meets_the_wrapper():
    with edgefuse.patch():
        assert all("__call__" in vars(kind) for kind in WRAPPED)
        torch.compile(nn.Linear(2, 2), backend="eager")(torch.ones(2))
        assert not any("__call__" in vars(kind) for kind in WRAPPED)
    with edgefuse.patch():
        assert not any("__call__" in vars(kind) for kind in WRAPPED)


def test_the_profile_names_the_module():
    machines.install()
    model, x = nn.Sequential(nn.Linear(FEATURES, WIDTH)), words()
    with edgefuse.patch(), edgefuse.profile() as profile:
        model(x).sum().backward()
    assert {op.module for op in profile.ops if op.op.startswith("edgefuse")} == {"Sequential.0"}


class Updating(torch_geometric.nn.MessagePassing):
    def __init__(self, kind=nn.Linear):
        super().__init__("mean")
        self.update_nodes = kind(2 * 96, 96)

    def forward(self, x, edge_index):
        return self.update_nodes(torch.cat([x, self.propagate(edge_index, x=x)], 1)).tanh()


@pytest.fixture
def our_products(monkeypatch):
    """The rows of each product that our kernel makes, on a CPU where it is the faster."""
    rows, multiply = [], products.multiply
    monkeypatch.setattr(matmul, "outruns_torch", lambda: True)
    monkeypatch.setattr(products, "multiply", lambda *args: rows.append(len(args[0][0])) or multiply(*args))
    return rows


def nodes_and_edges():
    return torch.randn(ROWS, 96, requires_grad=True), random_edges(ROWS, ROWS, 5000)


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_s_update_of_its_nodes_is_ours(kind, our_products):
    x, edge_index = nodes_and_edges()
    assert_like_stock(Updating(kind), (x, edge_index), [x], rtol=1e-4, atol=1e-4)
    assert our_products == [ROWS] * 4  # forward and backward, twice


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [(ROWS,), (2, ROWS // 2)])
def test_a_linear_after_a_layer_is_ours(kind, batch, our_products, monkeypatch):
    monkeypatch.setattr(dense_modules, "_MIN_BATCH_ELEMENTS", ROWS * 96)
    layer = torch_geometric.nn.Sequential(
        "x, edges",
        [(torch_geometric.nn.LGConv(), "x, edges -> x"), nn.Tanh(), nn.Unflatten(0, batch), kind(96, 400)],
    )
    x, edge_index = nodes_and_edges()
    assert_like_stock(layer, (x, edge_index), [x], rtol=1e-4, atol=1e-3)
    assert our_products == [ROWS] * 4  # forward and backward, twice


def typed(x):
    graph = HeteroData()
    graph["paper"].x = x
    return graph


FEATURES_OF_GRAPHS = {
    "x": lambda x: Data(x=x).x,
    "edge_attr, by its key": lambda x: Data(edge_attr=x)["edge_attr"],
    "pos of a batch": lambda x: Batch.from_data_list([Data(pos=part) for part in x.chunk(2)]).pos,
    "x_dict": lambda x: typed(x).x_dict["paper"],
    "x after dropout": lambda x: functional.dropout(Data(x=x).x, 0.1),
}


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("name", FEATURES_OF_GRAPHS)
def test_an_encoder_of_a_graph_s_features_is_ours_from_its_first_call(name, our_products):
    encoder, x = nn.Linear(96, 400), torch.randn(ROWS, 96)

    def results():
        return outputs_and_gradients(encoder, lambda: (FEATURES_OF_GRAPHS[name](x),))

    stock = results()
    with edgefuse.patch():
        first = results()
        with torch.no_grad():
            torch.manual_seed(1)
            assert torch.equal(encoder(FEATURES_OF_GRAPHS[name](x)), first[0])
    torch.testing.assert_close(first, stock, rtol=1e-4, atol=1e-3)
    assert our_products == [ROWS] * 2


def test_features_are_marked_only_while_they_and_the_patch_last():
    graphs = [Data(x=torch.randn(ROWS, 96)) for _ in range(2)]
    with edgefuse.patch():
        assert {id(graph.x) for graph in graphs} == provenance.features.keys()
        assert b"edgefuse" not in pickle.dumps(graphs)
        del graphs[1]
        assert len(provenance.features) == 1
    assert graphs[0].x is not None
    assert not provenance.features


@pytest.mark.cpu_tensors
def test_a_large_batch_of_another_model_keeps_torchs_bits(our_products):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    x = torch.randn(64, 512, 64, requires_grad=True)
    stock = outputs_and_gradients(model, (x,), [x])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(model, (x,), [x]), stock, rtol=0, atol=0)
    assert not our_products


@pytest.mark.cpu_tensors
def test_a_large_linear_after_other_ops_keeps_torchs_bits(our_products):
    layer, x = nn.Linear(96, 400), nodes_and_edges()[0].tanh()
    with edgefuse.patch():
        ours = layer(x)
    assert torch.equal(ours, layer(x))
    assert not our_products


@pytest.mark.cpu_tensors
def test_forces_through_a_layer_s_update_are_ours_in_both_backward_passes(our_products):
    layer, (x, edge_index) = Updating(), nodes_and_edges()

    def gradients():
        (force,) = torch.autograd.grad(layer(x, edge_index).sum(), x, create_graph=True)
        return force, torch.autograd.grad(force.square().mean(), [x, *layer.parameters()])

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock)
    assert our_products == [ROWS] * 4


@pytest.mark.cpu_tensors
@pytest.mark.parametrize("reason", ["torch is as fast", "a hook", "outside a layer"])
def test_a_dense_product_otherwise_stays_torch_s(reason, our_products, monkeypatch):
    layer, (x, edge_index) = Updating(), nodes_and_edges()
    monkeypatch.setattr(matmul, "outruns_torch", lambda: reason != "torch is as fast")
    if reason == "a hook":
        layer.update_nodes.register_forward_hook(doubling_hook)
    with edgefuse.patch():
        layer.update_nodes(x.repeat(1, 2)) if reason == "outside a layer" else layer(x, edge_index)
    assert not our_products
