import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GCN

import edgefuse
from tests.support import random_edges


@pytest.fixture
def graph():
    return torch.randn(3000, 64), random_edges(3000, 3000, 150_000)


@pytest.mark.parametrize("patched", [False, True])
def test_a_rematerialised_model_trains_alike_and_keeps_its_names(patched, graph):
    plain = nn.ModuleDict({"net": GCN(64, 32, 3, dropout=0.3, norm="batch_norm")})
    model = edgefuse.rematerialise(copy.deepcopy(plain), "net", "net.convs.1", "net.norms.0", "net")
    if patched:
        edgefuse.patch()
    for each in (plain, model):
        torch.manual_seed(1)
        each.net(graph[0], edge_index=graph[1]).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (model, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    methods = {
        entry.name: entry.method for entry in edgefuse.report().layers if entry.kind.startswith("GCNConv")
    }
    assert all("aggregates at width" in method for method in methods.values()) and len(methods) == 3 * patched

    twin = pickle.loads(pickle.dumps(model)).double().eval()
    twin.load_state_dict(plain.state_dict())
    assert not twin.net._rematerialised.training and twin.net.convs[1].out_channels == 32
    torch.testing.assert_close(
        twin.net(graph[0].double(), graph[1]), plain.double().eval().net(graph[0].double(), graph[1])
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "name the layers"),
        (("conv.0",), "did you mean 'convs.0'"),
        (("convs",), "never called"),
        ((["a"],), "of its own"),
    ],
)
def test_a_bad_name_changes_nothing(names, message):
    model = GCN(4, 4, 2)
    with pytest.raises((ValueError, TypeError), match=message):
        edgefuse.rematerialise(model, *names[:1] and ("convs.1", *names))
    assert type(model.convs[1]).__name__ == "GCNConv"


class Noisy(nn.Linear):
    def __init__(self, draw=None):
        super().__init__(8, 8)
        self.draw, self.generator = draw, torch.Generator().manual_seed(2)
        self.register_buffer("calls", torch.zeros((1 << 20) + 1))

    def forward(self, x):
        self.calls += 1
        scale = torch.rand(8, generator=self.generator) * np.random.rand() * random.random()
        return (super().forward(x) * (self.draw() if self.draw else scale)).tanh()


@pytest.mark.parametrize(
    "build", [Noisy, lambda: nn.Sequential(nn.LazyLinear(8), nn.Dropout(), nn.LazyBatchNorm1d(), nn.Tanh())]
)
def test_the_second_run_sees_the_weights_mode_and_draws_of_the_first(build):
    def outcome(*names):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        model, x = nn.Sequential(build()), torch.randn(50, 8)
        model = edgefuse.rematerialise(model, *names) if names else model
        model(x).square().sum().backward()
        doubled = {name: 2 * weight for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, doubled, (x,)).square().sum()
        model.eval()
        loss.backward()
        return [p.grad for p in model.parameters()], model.state_dict(), np.random.rand(), random.random()

    torch.testing.assert_close(outcome("0"), outcome(), rtol=0, atol=0)


def test_a_second_run_that_differs_is_an_error():
    model = edgefuse.rematerialise(nn.Sequential(Noisy(np.random.default_rng(0).random)), "0")
    with pytest.raises(RuntimeError, match="Noisy gave another result on its second run"):
        model(torch.randn(50, 8)).sum().backward()


def test_walks_over_the_model_find_the_layer_itself():
    model, seen = nn.Sequential(nn.Sequential(nn.ReLU(), nn.Tanh()), nn.BatchNorm1d(3)), []
    before = list(model.named_modules())
    edgefuse.rematerialise(model, "0", "1").apply(seen.append)
    assert list(model.named_modules()) == before and set(seen) == set(model.modules())
    assert len(model[0]) == 2 and model[1]
