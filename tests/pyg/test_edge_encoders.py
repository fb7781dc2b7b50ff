"""A Linear or a network that a layer's own code calls on its edge features."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import MLP, MessagePassing, TransformerConv
from torch_geometric.utils import add_self_loops

import edgefuse
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.ir import break_even
from tests.support import doubling_hook, only_entry, ours_stock_and_exact, outputs_and_gradients, random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors, pytest.mark.usefixtures("small_stages")]

NODES, EDGES, FEATURES, WIDTH = 300, 9000, 30, 64
GRAPH = random_edges(NODES, NODES, EDGES)

ENCODERS = {
    "a Linear": lambda: nn.Linear(FEATURES, WIDTH),
    "a filter network": lambda: nn.Sequential(nn.Linear(FEATURES, 8), nn.SiLU(), nn.Linear(8, WIDTH)),
    "one that no stage graph has": lambda: nn.Sequential(
        nn.Linear(FEATURES, 8), nn.Softplus(), nn.Linear(8, WIDTH)
    ),
    "PyG's MLP": lambda: MLP([FEATURES, 8, WIDTH], act="tanh", norm=None),
}


class Filtered(MessagePassing):
    def __init__(self, encoder):
        super().__init__("mean")
        self.encoder = encoder

    def forward(self, x, edge_index, edge_attr):
        self.filters = self.encoder(edge_attr)
        return self.propagate(edge_index, x=x, filters=self.filters * edge_attr[:, :1].cos())

    def message(self, x_j, filters):
        return x_j * filters


class WithLoops(Filtered):
    def forward(self, x, edge_index, edge_attr):
        edge_index, edge_attr = add_self_loops(edge_index, edge_attr)
        return self.propagate(edge_index, x=x, edge_attr=edge_attr)

    def message(self, x_j, edge_attr):
        self.filters = self.encoder(edge_attr)
        return (x_j + self.filters).tanh()


def case(encoder=ENCODERS["a Linear"], kind=Filtered, dtype=torch.float32):
    torch.manual_seed(0)
    x, edge_attr = (
        torch.randn(shape).to(dtype).requires_grad_() for shape in ((NODES, WIDTH), (EDGES, FEATURES))
    )
    return kind(encoder()).to(dtype), x, edge_attr


def assert_as_exact_as_stock(results):
    triples, layers = ours_stock_and_exact(results)
    for mine, theirs, true in triples:
        assert (type(mine), mine.shape) == (torch.Tensor, theirs.shape)
        assert (mine - true).norm() <= 2 * (theirs - true).norm() + 3e-7 * true.norm()
    return layers


@pytest.mark.parametrize("kind", [Filtered, WithLoops])
@pytest.mark.parametrize("name", ENCODERS)
def test_the_encoded_features_are_never_stored_and_the_gradients_are_stocks(name, kind):
    def results(dtype):
        layer, x, edge_attr = case(ENCODERS[name], kind, dtype)
        out = layer(x, GRAPH, edge_attr)
        assert (type(layer.filters) is Lazy) == deferral.is_patched
        return torch.autograd.grad(out.square().sum(), [x, edge_attr, *layer.parameters()])

    (entry,) = assert_as_exact_as_stock(results)
    assert (entry.method, entry.made_real) == ("its own code, with its messages fused", {})


def test_a_time_encoder_is_lazy_under_the_usual_size_rule(monkeypatch):
    for rule in ("STAGE", "STAGE_FROM_TABLE"):
        monkeypatch.setattr(deferral, rule, getattr(break_even, rule))
    layer, x = Filtered(nn.Linear(1, WIDTH)), torch.randn(NODES, WIDTH)
    arguments = (x, GRAPH.repeat(1, 4), torch.rand(4 * EDGES, 1))
    with edgefuse.patch():
        ours = layer(*arguments)
    assert type(layer.filters) is Lazy
    torch.testing.assert_close(ours, layer(*arguments))


def test_forces_come_through_the_encoder():
    def results(dtype):
        layer, x, edge_attr = case(ENCODERS["a filter network"], dtype=dtype)
        energy = layer(x, GRAPH, edge_attr).square().sum()
        (force,) = torch.autograd.grad(energy, edge_attr, create_graph=True)
        return force, *torch.autograd.grad(force.square().sum(), [x, *layer.parameters()])

    assert_as_exact_as_stock(results)


def test_the_encoded_features_keep_their_values_when_the_inputs_change():
    layer, x, edge_attr = case()
    stock = layer.encoder(edge_attr).detach()
    with edgefuse.patch():
        layer(x, GRAPH, edge_attr)
        edge_attr.detach().numpy()[:] = 0
        layer.encoder.weight.data.zero_()
        torch.testing.assert_close(layer.filters, stock)
        layer(x, GRAPH, edge_attr)
        torch.testing.assert_close(layer.filters, layer.encoder.bias.expand(EDGES, -1))


def hooked():
    linear = nn.Linear(FEATURES, WIDTH)
    linear.register_forward_hook(doubling_hook)
    return linear


def test_a_hook_on_the_encoder_runs():
    def results(dtype):
        layer, x, edge_attr = case(hooked, dtype=dtype)
        return outputs_and_gradients(layer, (x, GRAPH, edge_attr), [x, edge_attr])[1:-1]

    assert_as_exact_as_stock(results)


def test_a_linear_that_does_not_widen_gives_an_ordinary_tensor():
    layer, x = Filtered(nn.Linear(WIDTH, WIDTH)), torch.randn(NODES, WIDTH)
    with edgefuse.patch():
        layer(x, GRAPH, torch.randn(EDGES, WIDTH))
    assert type(layer.filters) is torch.Tensor
    assert only_entry().accelerated


def test_a_fast_path_within_the_layer_gets_an_ordinary_tensor():
    class Wrapping(MessagePassing):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, edge_index, edge_attr):
            return self.inner(x, edge_index, edge_attr)

    def attention():
        layer = TransformerConv(WIDTH, WIDTH // 4, 4, edge_dim=FEATURES)
        layer.lin_edge = nn.Sequential(layer.lin_edge, nn.Tanh())
        return layer

    def results(dtype):
        layer, x, edge_attr = case(attention, Wrapping, dtype)
        return torch.autograd.grad(layer(x, GRAPH, edge_attr).square().sum(), [x, edge_attr])

    assert "fused attention, 4 x 16" in [entry.method for entry in assert_as_exact_as_stock(results)]
