"""Unusual programs that stock runs, and that must give its result under the patch."""

import contextlib
import functools
import gc
import io

import pytest
import torch
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_geometric.nn import GATConv, GCNConv, GINEConv, MessagePassing, ResGatedGraphConv
from torch_geometric.utils import softmax

import edgefuse
from tests.pyg import catalogue
from tests.support import assert_like_stock, csr, only_entry, random_edges

N, E, W = 20, 300, 12
EDGES = random_edges(N, N, E)


class Sends(MessagePassing):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e):
        return self.function(x_j, x_i, e)


def features(rows=N):
    return torch.randn(rows, W, dtype=torch.float64, requires_grad=True)


def agree(program):
    """`program(patch)` gives the same with the patch and with a block that does nothing."""
    results = []
    for patch in (contextlib.nullcontext, edgefuse.patch):
        torch.manual_seed(0)
        results.append(program(patch))
    torch.testing.assert_close(results[1], results[0])


def long_chain(a, b, e):
    for _ in range(400):
        a = a * 0.999
    return a


def chain_of_concatenations(a, b, e):
    for _ in range(60):
        a = torch.cat([a[:, 1:], b[:, :1]], 1)
    return a.relu()


def grown(a, b, e):
    rows = a.detach() * 2
    rows.resize_(2 * E, W)[E:] = 3
    return rows[:E] * rows[E:] * b


def given_other_memory(a, b, e):
    rows, other = a.detach() * 2, e * 2
    rows.set_(other).mul_(3)
    return (rows + other) * b


def written_as_out(a, b, e):
    rows = a.detach()[:, :0] * 2
    torch.add(e, 1, out=rows)
    return rows * b


def saved_by_hooks_inside(a, b, e):
    with saved_tensors_hooks(to_bytes, from_bytes):
        return (a * b).relu()


def to_bytes(tensor):
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=True)


MESSAGES = {
    "one element": lambda a, b, e: a * (a[0, 0] * 2 + b[3, 1].sum()),
    "a list of elements": lambda a, b, e: b * torch.tensor([a.detach()[0, 0], a.detach()[0, 1]]).sum(),
    "slices of edge data": lambda a, b, e: (a[:, :10] + e[:, 1:11]).relu() * e[:, 2:],
    "many parts": lambda a, b, e: torch.stack([a * step for step in range(40)], -1).mean(-1) * b,
    "shared memory": lambda a, b, e: (a * 2).share_memory_() * b,
    **{
        function.__name__: function
        for function in (long_chain, chain_of_concatenations, grown, given_other_memory, written_as_out)
    },
    "hooks inside": lambda a, b, e: saved_by_hooks_inside(a, b, e) + a,
}


@pytest.mark.parametrize("name", MESSAGES)
def test_messages(name):
    x, is_fused = features(), name not in ("one element", "hooks inside")
    assert_like_stock(Sends(MESSAGES[name]), (x, EDGES, features(E).detach()), [x], accelerated=is_fused)


@pytest.mark.parametrize(
    ("message", "is_fused"),
    [(lambda a, b, e: dropout(e * a, 0.5), False), (lambda a, b, e: dropout(a * e, 0.5), True)],
    ids=["first", "second"],
)
def test_dropout_on_column_major_edge_data_draws_stocks_mask(message, is_fused):
    x, e = features(), torch.randn(W, E, dtype=torch.float64).t()
    assert_like_stock(Sends(message), (x, EDGES, e), [x], accelerated=is_fused)


WRITES = {
    "torch": lambda buffer: buffer[0].zero_(),
    "numpy": lambda buffer: buffer.numpy()[0].fill(3),
    "other rows": lambda buffer: buffer[1].zero_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_edge_data_changed_before_backward(write):
    def program(patch):
        x, buffer = features(), torch.randn(2, E, W, dtype=torch.float64)
        with patch():
            out = GINEConv(nn.Identity())(x, EDGES, buffer[0])
        WRITES[write](buffer)
        return torch.autograd.grad(out.square().sum(), x)

    agree(program)
    assert only_entry().accelerated


class Refills(MessagePassing):
    def forward(self, x, edge_index, rows):
        buffer, outs = edge_index.clone(), []
        for step in range(3):
            buffer.numpy()[rows] = random_edges(N, N, E, step).numpy()[rows]
            outs.append(self.propagate(buffer, x=x))
        return torch.stack(outs)

    def message(self, x_i, x_j):
        return x_j * x_i.sigmoid()


@pytest.mark.parametrize("rows", [0, 1, slice(None)], ids=["sources", "targets", "both"])
def test_an_index_buffer_refilled_within_one_call(rows):
    def program(patch):
        with patch():
            return Refills()(features().detach(), EDGES, rows)

    agree(program)
    assert only_entry().accelerated


LAYERS = [lambda: ResGatedGraphConv(W, W, aggr="max"), lambda: GATConv(W, 4, 3), lambda: GCNConv(W, W)]
HOOKS = [lambda: saved_tensors_hooks(to_bytes, from_bytes), save_on_cpu, allow_mutation_on_saved_tensors]


@pytest.mark.parametrize("hooks", HOOKS, ids=["to a file", "save_on_cpu", "allow_mutation"])
@pytest.mark.parametrize("make", LAYERS, ids=["lazy", "attention", "gcn"])
def test_saved_tensor_hooks(make, hooks):
    def program(patch):
        layer, x = make().double(), features()
        with patch(), hooks():
            return torch.autograd.grad(layer(x, EDGES).square().sum(), [x, *layer.parameters()])

    agree(program)


@pytest.mark.parametrize("written", [lambda a: a, lambda a: a[:, 1:]], ids=["whole", "a view"])
@pytest.mark.parametrize("earlier_writes", [0, 1])
def test_a_message_that_allows_writes_to_saved_tensors(earlier_writes, written):
    def message(a, b, e):
        for _ in range(earlier_writes):
            a.mul_(0.5)
        with allow_mutation_on_saved_tensors():
            product = a * b
            written(a).mul_(2)
            return a + torch.autograd.grad(product.sum(), b)[0]

    def program(patch):
        with patch():
            return Sends(message)(features(), EDGES, features(E))

    agree(program)


@pytest.mark.parametrize("patched", ["forward", "backward", "inside", "inside and backward"])
@pytest.mark.parametrize("graph", [EDGES, csr(EDGES, N).double()], ids=["edge_index", "csr"])
@pytest.mark.parametrize("make", LAYERS[::2], ids=["lazy", "gcn"])
def test_a_checkpoint_recomputes_as_it_first_ran(make, graph, patched):
    def program(patch):
        def where(part):
            return patch() if part in patched else contextlib.nullcontext()

        def block(x):
            with where("inside"):
                x = layer(x, graph)
            return layer(x.tanh(), graph)

        layer, x = make().double(), features()
        with where("forward"):
            out = checkpoint(
                lambda x: checkpoint(block, x.sin(), use_reentrant=False), x, use_reentrant=False
            )
        with where("backward"):
            return torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])

    agree(program)
    assert "__call__" not in vars(MessagePassing)
    assert patched == "backward" or only_entry().accelerated


def test_a_checkpointed_message_that_overwrites_a_saved_tensor_gets_the_true_gradient():
    """Stock's is false: `exp` keeps its result for backward, and a checkpoint does not notice the write."""
    x, e = features(), features(E)
    (expected,) = torch.autograd.grad(Sends(lambda a, b, e: a.exp() + a)(x, EDGES, e).sum(), x)
    with edgefuse.patch():
        out = checkpoint(Sends(lambda a, b, e: a.exp().add_(a)), x, EDGES, e, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], expected)
    assert only_entry().accelerated


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    ["EdgeConv", "PNAConv", "GINEConv", "GENConv", "CGConv", "ResGatedGraphConv", "FiLMConv", "FeaStConv"],
)
def test_inference_mode_fuses_as_no_grad_does(name):
    case, x, seen = catalogue.Case(name).eval(), torch.randn(catalogue.N, catalogue.W), []
    expected = case(x).detach()
    for mode in (torch.no_grad, torch.inference_mode):
        with edgefuse.patch(), mode():
            torch.testing.assert_close(case(x), expected, rtol=1e-4, atol=1e-3)
        (entry,) = edgefuse.report(reset=True).layers
        seen.append((entry.accelerated, entry.made_real))
    assert seen[0][0] and seen[1] == seen[0]


def test_second_derivatives_of_edge_data_are_plain_tensors():
    def program(patch):
        x, e = features(), features(E)
        with patch():
            out = Sends(lambda a, b, e: (a * e).tanh() * b)(x, EDGES, e)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), [x, e])
        assert [type(each) for each in second] == [torch.Tensor] * 2
        del out, first
        gc.collect()
        assert not e._backward_hooks
        return second

    agree(program)
    assert only_entry().accelerated


def test_a_softmax_of_column_major_edge_data_keeps_its_layout():
    layer = Sends(lambda a, b, e: dropout(softmax(e, EDGES[1], num_nodes=N), 0.5) * a)
    x, e = features(), torch.randn(W, E, dtype=torch.float64).t()
    assert_like_stock(layer, (x, EDGES, e), [x], accelerated=False)


class CheckpointsItsSteps(MessagePassing):
    def __init__(self, step):
        super().__init__("max")
        self.step = step

    def forward(self, x, edge_index):
        if self.step == "propagate":
            return checkpoint(lambda x: self.propagate(edge_index, x=x), x, use_reentrant=False)
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return x_j * x_i.sigmoid()

    def aggregate(self, inputs, index, dim_size):
        reduce = functools.partial(super().aggregate, index=index, dim_size=dim_size)
        return checkpoint(reduce, inputs, use_reentrant=False) if self.step == "aggregate" else reduce(inputs)


@pytest.mark.parametrize("step", ["propagate", "aggregate"])
def test_a_checkpoint_within_a_layer(step):
    def program(patch):
        x = features()
        with patch():
            return torch.autograd.grad(CheckpointsItsSteps(step)(x, EDGES).square().sum(), x)

    agree(program)


@pytest.mark.parametrize("make", LAYERS[::2], ids=["lazy", "gcn"])
def test_a_selective_checkpoint(make):
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, products)

    def program(patch):
        layer, x = make().double(), features().detach()
        with patch():
            outs = [checkpoint(layer, x, EDGES, use_reentrant=False, context_fn=contexts) for _ in range(3)]
            return torch.autograd.grad(sum(outs).square().sum(), list(layer.parameters()))

    agree(program)
    assert "selective checkpoint" in str(edgefuse.report())


def test_a_weight_that_stock_does_not_save_may_change_before_backward():
    def program(patch):
        layer, weights = GCNConv(W, 2 * W).double(), torch.rand(E, dtype=torch.float64, requires_grad=True)
        with patch():
            out = layer(features().detach(), EDGES, weights)
        nn.init.zeros_(layer.lin.weight)
        return torch.autograd.grad(out.square().sum(), [weights, layer.lin.weight])

    agree(program)
    assert "aggregates" in only_entry().method
