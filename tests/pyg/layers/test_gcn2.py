"""GCN2Conv's fast path against the installed PyG."""

import pytest
import torch
from torch_geometric.nn import GCN2Conv

import edgefuse
from tests.pyg.layers.test_sums import EDGES, FORMS, E, N, features
from tests.support import INF, NAN, assert_like_stock, outputs_and_gradients

OPTIONS = {
    "plain": {},
    "identity mapping": {"theta": 0.5, "layer": 2},
    "two weights": {"theta": 0.5, "layer": 1, "shared_weights": False},
    "cached": {"cached": True},
    "no loops": {"add_self_loops": False},
    "raw": {"normalize": False},
    "mean": {"aggr": "mean"},
}
pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")


def assert_fast(layer, arguments, leaves, **tolerance):
    entry = assert_like_stock(layer, arguments, leaves, **tolerance)
    assert entry.method.startswith("aggregates and mixes")
    return entry


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_on_every_form_of_graph(name, form):
    x, x_0, graph = features(N, 6), features(N, 6), FORMS[form](torch.rand(E).double() + 0.1)
    assert_fast(GCN2Conv(6, 0.3, **OPTIONS[name]).double(), (x, x_0, graph), [x, x_0])


@pytest.mark.parametrize("learned", [False, True])
def test_edge_weights_and_more_initial_rows(learned):
    x, x_0, weight = (
        features(N, 6),
        features(N + 5, 6),
        (torch.rand(E).double() + 0.1).requires_grad_(learned),
    )
    assert_fast(GCN2Conv(6, 0.3, 0.5, 1).double(), (x, x_0, EDGES, weight), [x, x_0, weight])


def test_the_mix_is_the_epilogue_of_one_kernel():
    with torch.no_grad(), edgefuse.patch():
        GCN2Conv(6, 0.3).double()(features(N, 6), features(N, 6), EDGES)
    assert [kernel.op for kernel in edgefuse.report().layers[0].kernels] == ["normalised sum"]


@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("poison", [NAN, INF])
def test_values_that_are_not_finite_spread_as_in_stock(alpha, poison):
    x, x_0 = features(N, 6), features(N, 6)
    x.data[3, 0] = x_0.data[7, 1] = poison
    assert_fast(GCN2Conv(6, alpha, 0.5, 1).double(), (x, x_0, EDGES), [x, x_0])


def test_autocast_gives_stocks_types():
    x = torch.randn(N, 6, requires_grad=True)
    with torch.autocast("cpu"):
        assert_fast(GCN2Conv(6, 0.3, 0.5, 1), (x, x, EDGES), [x], rtol=0.05, atol=0.1)


def test_initial_features_that_broadcast_run_its_own_code():
    layer, arguments = GCN2Conv(6, 0.3).double(), (features(N, 6), features(1, 6), EDGES)
    stock = outputs_and_gradients(layer, arguments)
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, arguments), stock)
    assert edgefuse.report().layers[0].method.startswith("its own code")
