"""Parameters with equal gradients must not share their memory, which clipping or a second backward would spoil."""

import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GINConv, MessagePassing, SAGEConv
from torch_geometric.utils import scatter

import edgefuse
from tests.support import random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, WIDTH = 90, 8


class Offset(MessagePassing):
    def forward(self, x, edge_index, offset):
        return self.propagate(edge_index, x=x) + offset


class OnEdges(MessagePassing):
    def forward(self, x, edge_index, one, other):
        return self.propagate(edge_index, x=x, one=one, other=other)

    def message(self, x_j, one, other):
        return (x_j + one + other).tanh()


# a and b have a row for each node or edge, u and v are vectors, and p and q are weights.
SUMS = [
    "z[i] * 2 + a + b",
    "(z[i] + a) * 1 + (z[j] + b).clone()",
    "torch.cat([z[i] + a + b, z[j]], 1)",
    "a[i] + b[i]",
    "functional.embedding(i, a, 0) + functional.embedding(i, b, 0)",
    "functional.embedding(i, a, sparse=True) * 2 + functional.embedding(i, b, sparse=True) * 2",
    "z[i] + u + v",
    "(z[i] * z[j]) @ p + (z[i] * z[j]) @ q",
    "functional.linear(z[i] * z[j], p, u) + functional.linear(z[i] * z[j], q, v)",
    "functional.layer_norm(z[i], u.shape, w, u) + functional.layer_norm(z[j], u.shape, w, v)",
    "scatter(z[i] + a + b, j, 0, len(z))",
    "a.index_add(0, j, z[i]) + b.index_add(0, i, z[j])",
    "sage(z, edges) + a + b",
    "(sage(z, edges) + a + b)[:10]",
    "offset(z, edges, a) + offset(z, edges, b)",
    "offset(z, edges, a) * 1 + offset(z, edges, b)",
    "gin((z, a), edges) + gin((z, b), edges)",
    "on_edges(z, edges, a, b)",
]


def _triple(leaf):
    leaf.grad.mul_(3)


def gradients(text, after_backward):
    torch.manual_seed(0)
    shapes = (
        dict.fromkeys("zab", (NODES, WIDTH))
        | dict.fromkeys("uvw", WIDTH)
        | dict.fromkeys("pq", (WIDTH, WIDTH))
    )
    leaves = {name: (torch.randn(shape) / 3).requires_grad_() for name, shape in shapes.items()}
    edges = random_edges(NODES, NODES, NODES)
    layers = {
        "sage": SAGEConv(WIDTH, WIDTH),
        "gin": GINConv(nn.Identity()),
        "offset": Offset(),
        "on_edges": OnEdges(),
    }
    names = {"torch": torch, "functional": functional, "scatter": scatter, "i": edges[0], "j": edges[1]}
    if after_backward == "hooks":
        for leaf in leaves.values():
            leaf.register_post_accumulate_grad_hook(_triple)
    for _ in range(3):
        eval(text, names | leaves | layers | {"edges": edges}).sin().sum().backward()
        for factor, leaf in enumerate(leaves.values(), 2):
            if after_backward == "scaling" and leaf.grad is not None:
                leaf.grad.div_(factor)
    return [leaf.grad if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves.values()]


@pytest.mark.parametrize("after_backward", ["accumulating", "scaling", "hooks"])
@pytest.mark.parametrize("text", SUMS)
def test_each_gradient_is_changed_alone(text, after_backward, small_stages):
    expected = gradients(text, after_backward)
    with edgefuse.patch():
        torch.testing.assert_close(gradients(text, after_backward), expected, rtol=1e-4, atol=1e-3)
    assert any(layer.accelerated for layer in edgefuse.report().layers)


def test_a_gradient_that_nobody_shares_is_neither_copied_nor_kept(small_stages):
    table = torch.randn(NODES, WIDTH, requires_grad=True)
    addresses = []
    table.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    with edgefuse.patch():
        table[torch.randint(NODES, (300,))].tanh().sum().backward()
    assert edgefuse.report().layers
    assert addresses == [table.grad.data_ptr()]
    memory = weakref.ref(table.grad.untyped_storage())
    table.grad = None
    assert memory() is None
