"""Autocast's products and other ops in recycled memory, against torch's own."""

from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GCNConv, SAGEConv

import edgefuse
from edgefuse.backends.cpu import memory, products
from edgefuse.jit.target import host
from edgefuse.pyg.blocks.projections import linear
from edgefuse.runtime import pooled
from tests.support import INF, NAN, assert_as_accurate_under_autocast, random_edges

pytestmark = pytest.mark.cpu_tensors
ROWS = 67


@pytest.fixture(autouse=True)
def recycled(monkeypatch):
    """The shape and type of each result that asked for recycled memory, which tensors of any size now do."""
    monkeypatch.setattr(memory, "MIN_RECYCLED_BYTES", 0)
    requests = []
    result = memory.result
    monkeypatch.setattr(memory, "result", lambda *request: requests.append(request) or result(*request))
    return requests


def results(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.autocast("cpu", torch.bfloat16):
        out = function(*leaves)
    seed = torch.linspace(-1, 2, out.numel()).view(out.shape).to(out.dtype)
    return [out, *torch.autograd.grad(out, leaves, seed)]


def assert_like_torch(wrapper, *tensors):
    ours = results(wrapper(linear), *tensors)
    stock = results(wrapper(functional.linear), *tensors)
    torch.testing.assert_close(ours, stock, rtol=2**-6, atol=1e-3, equal_nan=True)


def as_it_is(function):
    return function


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("features", "width"), [(1, 1), (7, 33), (65, 2)])
def test_odd_shapes(features, width, dtype, recycled):
    x = torch.randn(ROWS, features).to(dtype)
    assert_like_torch(as_it_is, x, torch.randn(width, features), torch.randn(width))
    assert ((ROWS, width), torch.bfloat16) in recycled
    assert ((ROWS, features), dtype) in recycled


@pytest.mark.parametrize("shape", [(9, ROWS), (9, ROWS, 2)])
def test_strides_and_batches(shape):
    assert_like_torch(as_it_is, torch.randn(shape).movedim(0, -1), torch.randn(9, 5).t())
    assert_like_torch(as_it_is, torch.randn(shape).movedim(0, -1).contiguous(), torch.randn(9, 5).t())


@pytest.mark.parametrize("value", [NAN, INF, 3.4e38])
@pytest.mark.parametrize("poisoned", [0, 1])
def test_values_that_are_not_finite_in_bfloat16(poisoned, value):
    tensors = [torch.randn(ROWS, 9), torch.randn(5, 9)]
    tensors[poisoned][3, 4] = value
    assert_like_torch(as_it_is, *tensors)


def test_float64_is_not_cast(recycled):
    assert_like_torch(as_it_is, torch.randn(ROWS, 9).double(), torch.randn(5, 9).double())
    assert not recycled


def test_a_wrong_shape_is_torchs_error():
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.randn(ROWS, 9), torch.randn(5, 10))


def test_second_derivatives(recycled):
    def curvature(function):
        return lambda x, weight: torch.autograd.grad(function(x, weight).tanh().sum(), x, create_graph=True)[
            0
        ]

    assert_like_torch(curvature, torch.randn(ROWS, 9), torch.randn(5, 9) / 3)
    assert recycled


def test_under_a_checkpoint():
    def checkpointed(function):
        return lambda *tensors: checkpoint(function, *tensors, use_reentrant=False)

    assert_like_torch(checkpointed, torch.randn(ROWS, 9), torch.randn(5, 9))


def test_without_the_cpus_bfloat16_instructions(recycled, monkeypatch):
    """Torch reaches them through oneDNN, and has plain loops for a CPU that lacks them."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_like_torch(as_it_is, torch.randn(ROWS, 40), torch.randn(33, 40), torch.randn(33))
    assert recycled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [1.0, NAN, INF, 3.4e38])
@pytest.mark.cpu_kernels
def test_a_large_product_is_ours_where_torch_would_emulate_bfloat16(value, dtype, monkeypatch):
    monkeypatch.setitem(vars(host()), "emulates_bfloat16", True)
    multiply = mock.Mock(wraps=products.multiply)
    monkeypatch.setattr(products, "multiply", multiply)
    x = torch.randn(1030, 40).to(dtype)
    x[3, 4] = value
    assert_like_torch(as_it_is, x, torch.randn(65, 40), torch.randn(65))
    assert multiply.call_count == 2  # forward, and the input's gradient


@pytest.mark.parametrize("shape", [(5,), (ROWS, 5), (ROWS, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_add_broadcasts_and_promotes_as_torch_does(shape, dtype):
    tensors = torch.randn(ROWS, 5), torch.randn(shape, dtype=dtype)
    torch.testing.assert_close(results(pooled.add, *tensors), results(torch.add, *tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_relu_has_torchs_bits(dtype, recycled):
    x = torch.randn(ROWS, 5).to(dtype)
    x[0] = torch.tensor([NAN, INF, -INF, 0.0, -0.0])
    ours, stock = results(pooled.relu, x), results(torch.relu, x)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)
    assert recycled == [((ROWS, 5), dtype)] * 2


def test_relu_has_a_second_derivative():
    x = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda each: pooled.relu(each).square(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [8, 16, 40])
@pytest.mark.parametrize("kind", [GCNConv, SAGEConv])
def test_inside_layers(kind, width, dtype, recycled):
    layer = kind(16, width)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x = torch.randn(300, 16).to(dtype)
    entry = assert_as_accurate_under_autocast(layer, x, random_edges(300, 300, 3000))
    if kind is GCNConv and width > 16 and dtype == torch.float32:
        assert entry.method.startswith("aggregates")  # and so it stays in float32
    else:
        assert ((300, width), torch.bfloat16) in recycled


@pytest.mark.parametrize("width", [8, 40])
def test_what_autocast_has_copied_may_change_before_backward(width):
    layer = GCNConv(16, width)
    x = torch.randn(300, 16, requires_grad=True)
    with edgefuse.patch(), torch.autocast("cpu"):
        hidden = x.clone()
        loss = layer(hidden, random_edges(300, 300, 3000)).sum()
    before = torch.autograd.grad(loss, [x, layer.lin.weight], retain_graph=True)
    with torch.no_grad():
        hidden.zero_()
        layer.lin.weight.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, [x, layer.lin.weight]), before)
