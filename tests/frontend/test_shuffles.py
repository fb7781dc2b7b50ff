"""Views that reorder the features of a lazy tensor."""

import pytest
import torch
from torch.nn import functional
from torch_geometric.nn import GCNConv, MessagePassing

import edgefuse
from edgefuse.frontend.lazy.tensor import is_pending
from edgefuse.passes import columns
from tests.support import random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors, pytest.mark.usefixtures("small_stages")]

ROWS, WIDTH = 240, 48


def rotated(a, b):
    (real, imaginary), (cos, sin) = ((each[:, ::2], each[:, 1::2]) for each in (a, b))
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(1)


IN_LONG_RUNS = {
    "mean of heads": lambda a, b: (a + b).view(ROWS, 4, 12).mean(1),
    "mean of layers": lambda a, b: torch.stack([a, b, a * b], 1).mean(1),
    "one row for all heads": lambda a, b: (a.view(ROWS, 3, 16) * b[:, None, 5:21]).flatten(1),
    "heads swapped": lambda a, b: (a * b).view(ROWS, 2, 2, 12).transpose(1, 2).sum(1).flatten(1),
}
FINE = {
    "jumping knowledge": lambda a, b: torch.stack([a, b + 1, a * b - 1], -1).max(-1)[0],
    "every other": lambda a, b: a[:, ::2] * b[:, 1::2],
    "transposed heads": lambda a, b: a.view(ROWS, 4, 12).transpose(1, 2).reshape(ROWS, -1) * b,
    "outer product": lambda a, b: (a[:, :5, None] * b[:, None, :5]).flatten(1),
    "complex product": rotated,
}


class Message(MessagePassing):
    def forward(self, x, edge_index, combine):
        self.combine = combine
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.combine(x_i, x_j)


def after_layers(combine):
    x = torch.randn(ROWS, 8, requires_grad=True)
    edge_index = random_edges(ROWS, ROWS, 900)
    results = (GCNConv(8, WIDTH)(x, edge_index) for _ in range(2))
    return x, combine(*(functional.dropout(each.tanh(), 0.2) for each in results))


def after_gathers(combine):
    x = torch.randn(20, WIDTH, requires_grad=True)
    sources, targets = random_edges(20, 20, ROWS)
    return x, combine(x[sources], x[targets])


def in_messages(combine):
    x = torch.randn(20, WIDTH, requires_grad=True)
    return x, Message()(x, random_edges(20, 20, ROWS), combine)


def step(place, combine):
    torch.manual_seed(0)
    x, out = place(combine)
    (gradient,) = torch.autograd.grad(out, x, torch.randn(out.shape))
    return out, gradient


@pytest.mark.parametrize("place", [after_layers, after_gathers, in_messages])
@pytest.mark.parametrize("name", IN_LONG_RUNS | FINE)
def test_results_and_gradients_are_stock_s(name, place):
    combine = (IN_LONG_RUNS | FINE)[name]
    stock = step(place, combine)
    with edgefuse.patch():
        torch.testing.assert_close(step(place, combine), stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["mean of heads", "mean of layers", "jumping knowledge", "every other"])
def test_the_columns_of_a_layer_s_result_are_never_copied_leaf_by_leaf(name, monkeypatch):
    copied, copy = [], columns._columns_of
    monkeypatch.setattr(columns, "_columns_of", lambda x, at: copied.append(len(x)) or copy(x, at))
    with edgefuse.patch():
        x, out = after_layers((IN_LONG_RUNS | FINE)[name])
        assert is_pending(out)
        out.sin().sum().backward()
    assert x.grad.any() and ROWS not in copied


@pytest.mark.parametrize(("nodes", "is_copied"), [(3, True), (20, False)])
def test_only_a_table_that_is_read_very_often_is_shuffled_in_place_of_its_rows(nodes, is_copied, monkeypatch):
    copied, copy = [], columns._columns_of
    monkeypatch.setattr(columns, "_columns_of", lambda x, at: copied.append(len(x)) or copy(x, at))
    table, index = torch.randn(nodes, WIDTH), torch.arange(ROWS) % nodes
    with edgefuse.patch():
        out = table[index][:, ::2] * 2
        assert is_pending(out)
    assert torch.equal(out, table[index, ::2] * 2)
    assert bool(copied) == is_copied


def test_a_message_that_repeats_an_edge_feature_is_staged_so_that_none_is_copied(monkeypatch):
    monkeypatch.setattr(columns, "_columns_of", None)
    harmonics = torch.randn(ROWS, 1, 9)

    def combine(_, x_j):
        return (x_j[:, :, None] * harmonics).flatten(1)

    stock = step(in_messages, combine)
    with edgefuse.patch():
        torch.testing.assert_close(step(in_messages, combine), stock, rtol=1e-4, atol=1e-4)


def test_a_shuffle_that_would_compile_slowly_is_left_to_torch():
    table, index = torch.randn(ROWS, 4096), torch.arange(ROWS).flip(0)
    with edgefuse.patch():
        out = table[index].view(ROWS, 64, 64).mT.reshape(ROWS, -1)
        assert not is_pending(out)
    assert torch.equal(out, table[index].view(ROWS, 64, 64).mT.flatten(1))


@pytest.mark.parametrize(
    "text",
    [
        "u.mT.relu()",
        "u.mT * v.mT.contiguous()",
        "v.mT.contiguous() * u.mT",
        "u.mT * u.sum(2)[:, None]",
        "u.mT[:, None] + torch.arange(16.0)",
        "u.view(240, 2, 8, 3).permute(0, 3, 1, 2)[..., :1, :] - 1",
        "torch.where(u.mT > 0, torch.tensor(2.0), v.mT)",
        "functional.linear(u.mT, torch.ones(5, 16))",
    ],
)
def test_a_result_lies_in_memory_as_stocks_so_dropout_draws_the_same_mask(text):
    def outcome():
        torch.manual_seed(0)
        table = torch.randn(20, 16, 3, requires_grad=True)
        u, v = (table[index] for index in random_edges(20, 20, ROWS))
        out = eval(text, globals(), {"u": u, "v": v})
        facts = is_pending(out), out.stride()
        out = functional.dropout(out)
        return *facts, out, torch.autograd.grad(out, table, torch.randn(out.shape))

    _, *stock = outcome()
    with edgefuse.patch():
        is_lazy, *ours = outcome()
    assert is_lazy
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("heads", "run"), [(2, 2), (3, 4), (5, 8), (9, 16), (3, 48), (4, 12)])
def test_a_weight_for_each_head_reaches_all_its_features(heads, run):
    def attention():
        torch.manual_seed(0)
        x = torch.randn(20, heads, run, requires_grad=True)
        gates = torch.randn(20, heads, 1, requires_grad=True)
        sources, targets = random_edges(20, 20, ROWS)
        weights = (x[sources] * x[targets]).mean(-1, keepdim=True).sigmoid()
        messages = weights * x[sources] + gates[targets]
        projected = weights.expand_as(messages).flatten(1) @ torch.randn(heads * run, 6)
        outs = [x.index_add(0, targets, each) for each in (messages, messages.tanh() / weights)]
        outs += [projected, messages.flatten(1)[:, 1:]]
        return outs, torch.autograd.grad(outs, (x, gates), [torch.randn(each.shape) for each in outs])

    stock = attention()
    with edgefuse.patch():
        torch.testing.assert_close(attention(), stock, rtol=1e-4, atol=1e-4)
    assert edgefuse.report().layers[0].accelerated
