"""Layers whose messages reach a compiled extension, which reads their memory itself."""

import ctypes

import pytest
import torch
from torch_geometric.nn import MessagePassing

import edgefuse
from tests.support import only_entry, random_edges

N = 30
EDGES = random_edges(N, N, 2000)
SORTED = EDGES[:, EDGES[1].argsort()]


class Reduced(MessagePassing):
    def __init__(self, how):
        super().__init__(None)
        self.how = how

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return (x_i - x_j).tanh()

    def aggregate(self, inputs, index):
        return self.how(inputs, index)


def features():
    return torch.randn(N, 12, dtype=torch.float64, requires_grad=True)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(out.data_ptr(), torch._C.TensorBase.data_ptr(x), out.nbytes)
        return 2 * out

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _clear(x):
    ctypes.memset(torch._C.TensorBase.data_ptr(x), 0, x[:9].nbytes)


# Registered as torch-scatter's are: one kernel, above autograd, for every kind of tensor.
_library = torch.library.Library("edgefuse_test", "FRAGMENT")
for _schema, _kernel in (("doubled(Tensor x) -> Tensor", _Doubled.apply), ("clear(Tensor x) -> ()", _clear)):
    _library.impl(_library.define(_schema), _kernel, "CompositeImplicitAutograd")
OPS = torch.ops.edgefuse_test


def summed(messages, index):
    return messages.new_zeros(N, 12).index_add(0, index, messages)


@pytest.mark.parametrize("op", [OPS.doubled, OPS.doubled.default], ids=["packet", "overload"])
def test_an_op_with_its_own_autograd_gets_a_real_tensor(op):
    x, layer = features(), Reduced(lambda messages, index: summed(op(messages) * messages, index))
    expected = torch.autograd.grad(layer(x, EDGES).square().sum(), x)
    with edgefuse.patch():
        torch.testing.assert_close(torch.autograd.grad(layer(x, EDGES).square().sum(), x), expected)
    assert any("edgefuse_test.doubled" in cause for cause in only_entry().made_real)


def test_its_writes_are_kept():
    x, layer = features(), Reduced(lambda messages, index: OPS.clear(messages) or summed(messages, index))
    with torch.no_grad():
        expected = layer(x, EDGES)
        with edgefuse.patch():
            torch.testing.assert_close(layer(x, EDGES), expected)
    assert only_entry().made_real


def pointers(index):
    return torch.searchsorted(index.contiguous(), torch.arange(N + 1))


WITH_TORCH_SCATTER = {
    **{
        how: lambda lib, messages, index, how=how: lib.scatter(messages, index, 0, dim_size=N, reduce=how)
        for how in ("sum", "mean", "max", "min")
    },
    "softmax": lambda lib, messages, index: summed(lib.scatter_softmax(messages, index, 0) * messages, index),
    "std": lambda lib, messages, index: lib.scatter_std(messages, index, 0, dim_size=N),
    "segment": lambda lib, messages, index: lib.segment_csr(messages, pointers(index), reduce="max"),
    "gather": lambda lib, messages, index: summed(
        lib.gather_csr(summed(messages, index), pointers(index)) * messages, index
    ),
}


@pytest.mark.parametrize("how", WITH_TORCH_SCATTER)
def test_an_own_layer_that_calls_torch_scatter(how):
    library, x = pytest.importorskip("torch_scatter"), features()
    layer = Reduced(lambda messages, index: WITH_TORCH_SCATTER[how](library, messages, index))
    expected = torch.autograd.grad(layer(x, SORTED).square().sum(), x)
    with edgefuse.patch():
        torch.testing.assert_close(torch.autograd.grad(layer(x, SORTED).square().sum(), x), expected)
    assert bool(only_entry().made_real) == (how in ("max", "min", "softmax", "segment"))
