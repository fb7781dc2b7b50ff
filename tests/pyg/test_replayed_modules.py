"""A Sequential, an MLP or a GRUCell that a layer's own code calls on its nodes, or that follows a graph op."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MLP, GatedGraphConv, LGConv, MessagePassing

import edgefuse
from edgefuse.ir.break_even import replaying_pays
from edgefuse.pyg import dense_modules
from edgefuse.runtime import stage_graphs
from tests import machines
from tests.support import (
    NAN,
    doubling,
    doubling_hook,
    ours_stock_and_exact,
    outputs_and_gradients,
    random_edges,
)

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, WIDTH = 1030, 20


def two_linears(*rest):
    return nn.Sequential(nn.Linear(WIDTH, 33), nn.SiLU(), nn.Linear(33, WIDTH), *rest)


MODULES = {
    "two Linears": two_linears,
    "a layer norm": lambda: two_linears(nn.LayerNorm(WIDTH), nn.Tanh()),
    "a batch norm": lambda: two_linears(nn.BatchNorm1d(WIDTH, affine=False)),
    "a module without a step": lambda: two_linears(nn.Dropout(0.3, inplace=True), nn.Linear(WIDTH, 3)),
    "PyG's MLP": lambda: MLP([WIDTH, 33, WIDTH], act="tanh", norm=None),
    "a GRUCell": lambda: nn.GRUCell(WIDTH, WIDTH),
    "a GRUCell without biases": lambda: nn.GRUCell(WIDTH, WIDTH, bias=False),
}
each_module = pytest.mark.parametrize("name", MODULES)
each_kind = pytest.mark.parametrize("name", ["a layer norm", "a GRUCell"])


class Updating(MessagePassing):
    def __init__(self, module, change=lambda x: x):
        super().__init__("mean")
        self.module = module
        self.change = change

    def forward(self, x, edge_index):
        received = self.change(self.propagate(edge_index, x=x))
        return (
            self.module(received, self.change(x))
            if type(self.module) is nn.GRUCell
            else self.module(received)
        )


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The graphs of forward, which at this size would not pay."""
    torch.compiler.reset()  # which an earlier test has used
    monkeypatch.setattr(dense_modules, "replaying_pays", lambda *_: True)
    monkeypatch.setattr(dense_modules, "_MIN_BATCH_ELEMENTS", 0)
    graphs, run = [], stage_graphs.run

    def recording(graph, *arguments):
        graphs.extend([graph] * graph.is_public)
        return run(graph, *arguments)

    monkeypatch.setattr(stage_graphs, "run", recording)
    return graphs


def case(module, dtype=torch.float32, **options):
    torch.manual_seed(0)
    layer = Updating(module(), **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(NODES, WIDTH).to(dtype).requires_grad_()
    return layer.to(dtype), x, random_edges(NODES, NODES, 5000)


def assert_as_exact_as_stock(results):
    for mine, theirs, true in ours_stock_and_exact(results)[0]:
        assert (mine.shape, mine.stride()) == (theirs.shape, theirs.stride())
        # A bias before a batch norm has a gradient of zero, but for rounding.
        assert (mine - true).norm() <= 3 * (theirs - true).norm() + 3e-7 * true.norm() + 1e-4 * (
            true.norm() < 1e-9
        )


def first_derivatives(module, **options):
    def results(dtype):
        layer, x, edge_index = case(module, dtype, **options)
        return outputs_and_gradients(layer, (x, edge_index), [x])

    return results


@each_module
def test_results_gradients_and_random_draws_are_stocks(name, replays):
    assert_as_exact_as_stock(first_derivatives(MODULES[name]))
    assert len(replays) == 1


@pytest.mark.parametrize("name", ["a layer norm", "a module without a step", "PyG's MLP"])
def test_a_batch_of_matrices_replays_as_one(name, replays):
    assert_as_exact_as_stock(first_derivatives(MODULES[name], change=lambda x: x.view(2, 5, -1, WIDTH)))
    assert len(replays) == 1


def test_a_batch_norm_takes_dimension_1_of_a_batch_for_its_features(replays):
    def as_batch(x):
        return x[:1020].view(-1, WIDTH, WIDTH).repeat(2, 1, 1)

    assert_as_exact_as_stock(first_derivatives(MODULES["a batch norm"], change=as_batch))
    assert not replays


@each_kind
def test_second_derivatives(name, replays):
    def results(dtype):
        layer, x, edge_index = case(MODULES[name], dtype)
        (force,) = torch.autograd.grad(layer(x, edge_index).square().sum(), x, create_graph=True)
        return [force, *torch.autograd.grad(force.square().mean(), [x, *layer.parameters()])]

    assert_as_exact_as_stock(results)
    assert len(replays) == 1


@each_kind
@pytest.mark.parametrize(
    "change",
    [lambda x: x.t().contiguous().t(), lambda x: x[:1].expand_as(x), lambda x: x.repeat(1, 2)[:, 3:23]],
    ids=["transposed", "one row", "columns"],
)
def test_inputs_may_lie_in_memory_in_any_way(name, change):
    assert_as_exact_as_stock(first_derivatives(MODULES[name], change=change))


@each_kind
def test_a_nan_stays_in_its_row(name, replays):
    layer, x, edge_index = case(MODULES[name])
    x.data[5, 3] = NAN
    stock = layer(x, edge_index)
    with edgefuse.patch(), torch.inference_mode():
        torch.testing.assert_close(layer(x, edge_index), stock, equal_nan=True)
    assert replays


@each_kind
def test_frozen_weights_get_no_gradient(name, replays):
    def frozen():
        module = MODULES[name]()
        next(module.parameters()).requires_grad_(False)
        return module

    assert_as_exact_as_stock(first_derivatives(frozen))
    assert replays


def test_a_batch_norm_keeps_stocks_statistics(replays):
    stock, x, edge_index = case(MODULES["a batch norm"])
    ours = copy.deepcopy(stock)
    stock(x, edge_index)
    with edgefuse.patch():
        ours(x, edge_index)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert replays


def test_the_result_may_be_changed_in_place_and_the_input_may_not(replays):
    inputs = []
    layer, x, edge_index = case(two_linears, change=lambda x: inputs.append(x + 0) or inputs[-1])
    expected = torch.autograd.grad(layer(x, edge_index).relu_().sum(), x)
    with edgefuse.patch():
        torch.testing.assert_close(torch.autograd.grad(layer(x, edge_index).relu_().sum(), x), expected)
        out = layer(x, edge_index)
        inputs[-1].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
    assert len(replays) == 2


def test_the_state_of_a_frozen_cell_may_be_changed_before_backward(replays):
    inputs = []
    layer, x, edge_index = case(MODULES["a GRUCell"], change=lambda x: inputs.append(x + 0) or inputs[-1])
    layer.requires_grad_(False)

    def gradient():
        out = layer(x, edge_index)
        inputs[-1].zero_()
        return torch.autograd.grad(out.sum(), x)

    expected = gradient()
    with edgefuse.patch():
        torch.testing.assert_close(gradient(), expected)
    assert replays


CHANGES = {
    "a hook": lambda module: module.register_forward_hook(doubling_hook),
    "a hook inside": lambda module: [*module.modules()][-1].register_forward_hook(doubling_hook),
    "a global hook": lambda _: nn.modules.module.register_module_forward_hook(doubling_hook),
    "its forward": lambda module: doubling(module, "forward"),
    "the class's forward": lambda module: doubling(type(module), "forward"),
    "the call of all modules": lambda _: doubling(nn.Module, "__call__"),
    "F.layer_norm": lambda _: doubling(functional, "layer_norm"),
    "autocast": lambda _: torch.autocast("cpu", torch.bfloat16),
}


@each_kind
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_the_program_put_on_the_way_runs(name, change):
    layer, x, edge_index = case(MODULES[name])
    with CHANGES[change](layer.module):
        stock = layer(x, edge_index)
        with edgefuse.patch():
            ours = layer(x, edge_index)
    torch.testing.assert_close(ours, stock, **({"rtol": 0, "atol": 0.03} if change == "autocast" else {}))


def called(module, x):
    return module(x, x) if type(module) is nn.GRUCell else module(x)


def after_many_ops(x, edge_index):
    x = LGConv()(x, edge_index)
    for _ in range(40):
        x = x.neg()
    return x


AFTER_GRAPH_OPS = {
    "a fast path": lambda x, edge_index: x + functional.dropout(LGConv()(x, edge_index).relu()),
    "a layer's own code": lambda x, edge_index: Updating(nn.Identity())(x, edge_index).tanh(),
}
ELSEWHERE = {
    "a leaf": lambda x, _: x,
    "a transformer's ops": lambda x, _: functional.dropout(functional.layer_norm(x, (WIDTH,)) + x),
    "no history": lambda x, edge_index: LGConv()(x, edge_index).detach(),
    "long after a layer": after_many_ops,
}


@each_module
@pytest.mark.parametrize("before", AFTER_GRAPH_OPS)
def test_it_replays_on_what_follows_from_a_graph_op(name, before, replays):
    def results(dtype):
        layer, x, edge_index = case(MODULES[name], dtype)
        out = called(layer.module, AFTER_GRAPH_OPS[before](x, edge_index))
        return [out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])]

    assert_as_exact_as_stock(results)
    assert len(replays) == 1


@each_kind
@pytest.mark.parametrize("before", ELSEWHERE)
def test_elsewhere_it_keeps_torchs_bits(name, before, replays):
    layer, x, edge_index = case(MODULES[name])
    with edgefuse.patch():
        x = ELSEWHERE[before](x, edge_index)
        ours = called(layer.module, x)
    assert torch.equal(ours, called(layer.module, x))
    assert not replays


@each_kind
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_a_checkpoint(name, use_reentrant):
    def results(dtype):
        layer, x, edge_index = case(MODULES[name], dtype)
        checkpoint(layer, x, edge_index, use_reentrant=use_reentrant).square().sum().backward()
        return [each.grad for each in (x, *layer.parameters())]

    assert_as_exact_as_stock(results)


@each_kind
def test_a_wrong_width_raises_torchs_error(name):
    layer, x, edge_index = case(MODULES[name], change=lambda x: x[:, 1:])
    with pytest.raises(RuntimeError) as stock:
        layer(x, edge_index)
    with edgefuse.patch(), pytest.raises(RuntimeError) as ours:
        layer(x, edge_index)
    assert str(ours.value) == str(stock.value)


def test_gated_graph_conv_replays_each_step_also_on_a_lazy_aggregate(replays, small_stages):
    def results(dtype):
        _, x, edge_index = case(nn.Identity, dtype)
        return outputs_and_gradients(GatedGraphConv(WIDTH, 3).to(dtype), (x, edge_index), [x])

    assert_as_exact_as_stock(results)
    assert len(replays) == 3


def test_the_profile_names_the_module():
    machines.install()
    layer, x, edge_index = case(two_linears)
    with edgefuse.patch(), edgefuse.profile() as profile:
        layer(x, edge_index).sum().backward()
    assert "Updating.module" in {op.module for op in profile.ops if op.op.startswith("edgefuse")}


def test_it_pays_for_large_results_or_where_our_products_are_the_faster():
    weights = [(128, 256), (128, 128)]
    assert [replaying_pays(rows, weights, outruns_torch=False) for rows in (4000, 9000)] == [False, True]
    assert [replaying_pays(rows, weights, outruns_torch=True) for rows in (500, 4000)] == [False, True]
    assert not replaying_pays(100_000, [(1024, 1024)], outruns_torch=True)
