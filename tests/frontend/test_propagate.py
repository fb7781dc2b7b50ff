"""Messages against the same code on real gathered tensors."""

import copy
import gc
import pickle

import pytest
import torch
from torch.nn import functional as F

import edgefuse
from edgefuse import Graph, propagate
from edgefuse.frontend.lazy import snapshots
from edgefuse.jit import compiler
from tests.support import (
    BACKEND,
    NAN,
    REDUCTIONS,
    LargestTensor,
    column,
    edges,
    expect,
    only_entry,
    random_edges,
)

S, T, E, W = 30, 20, 900, 12
EDGES = random_edges(S, T, E)
GRAPH = Graph(EDGES, (S, T))
GENERATOR = torch.Generator().manual_seed(0)
VECTOR, MATRIX, TALL, BIAS = (
    torch.randn(shape, generator=GENERATOR).double().requires_grad_()
    for shape in ((W,), (W, W), (W, 2 * W + 1), (W,))
)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return -gradient * scale, (gradient * x).sum(1, keepdim=True)


def heads(x):
    return x.view(-1, 3, W // 3)


def in_place(a, b, e):
    before = a * 2
    a *= b
    return a.relu_() + before


def data_assigned(a, b, e):
    doubled = a * 2
    doubled.data = doubled.data.clamp(-1, 1)
    return doubled * b


def in_place_on_a_slice(a, b, e):
    first = a[:, :3]
    a[:, 1:5] *= 2
    return a + first.sum(1, keepdim=True)


def real_operand_changed_later(a, b, e):
    scale = e + 1
    out = a + scale
    scale.mul_(0)
    return out * b


def real_written_with_lazy(a, b, e):
    out = e * 2
    out += (a * b).sum(1, keepdim=True)
    return out * a


def through_numpy(x):
    return torch.from_numpy((x if x.is_cpu else x.cpu()).detach().numpy()).to(x.device, copy=True)


def hooked(a, b, e):
    product = a * b
    product.register_hook(lambda gradient: gradient * through_numpy(gradient).sign())
    return product + 1


def partly_constant(a, b, e):
    with torch.no_grad():
        gate = (a + b).sigmoid()
    return gate * a + b.detach()


FUSED = {
    "gather": lambda a, b, e: a,
    "embedding": lambda a, b, e: (a * b).sum(-1, keepdim=True).sigmoid() * a,
    "gated": lambda a, b, e: torch.sigmoid(a + b) * a * e,
    "arithmetic": lambda a, b, e: (2 - a) / (b * b + 1.5) - torch.add(a, b, alpha=3) + (-a).abs() ** 3,
    "roots and logs": lambda a, b, e: (
        (a * a + 1).sqrt().log() + (b.exp() + a.square()).rsqrt() + (a * b).abs().log1p()
    ),
    "activations": lambda a, b, e: (
        F.elu(a + b) + F.silu(a - b) + F.softplus(a * b * 9, 2) + F.leaky_relu(a + e, 0.3)
    ),
    "clamps": lambda a, b, e: (
        (a + b).clamp(-1, 0.5) + F.relu6(a * 5 + b) + torch.maximum(a, b) + (a * b).tanh()
    ),
    "masks": lambda a, b, e: torch.where((a > b) & ~(a >= 1), a, b * e).masked_fill(a < -1, 0.5) * (b != 0),
    "parameter": lambda a, b, e: (a - b) * VECTOR + VECTOR.sum(),
    "cosine": lambda a, b, e: F.cosine_similarity(a, b).unsqueeze(1) * a,
    "distance": lambda a, b, e: (a - b) / ((a - b).norm(dim=1, keepdim=True) + 1),
    "heads": lambda a, b, e: ((heads(a) * heads(b)).mean(-1, keepdim=True).tanh() * heads(a)).flatten(1) * b,
    "mean of heads": lambda a, b, e: (heads(a) * heads(b)).mean(1),
    "scalar": lambda a, b, e: (a * b).sum(1),
    "broadcast only": lambda a, b, e: (a[:, :1] * e).expand(-1, W),
    "slices": lambda a, b, e: (a + b)[:, 2:7].relu() * a[:, ::2][:, :5] * b[:, -1, None],
    "chunks": lambda a, b, e: torch.mul(*(a * b).chunk(2, 1)),
    "transposed heads": lambda a, b, e: heads(a).transpose(1, 2).contiguous() * heads(b).mT.contiguous(),
    "reshaped in place": lambda a, b, e: (
        (a * b).sum(-1).unsqueeze_(-1) * heads(a * 2).transpose_(1, 2).reshape(-1, W)
    ),
    "squeezed in place": lambda a, b, e: (a * b).sum(-1, keepdim=True).squeeze_(1)[:, None] * a,
    "concatenation": lambda a, b, e: torch.cat([a, b - a, e], 1),
    "activated concatenation": lambda a, b, e: (torch.cat([heads(a), heads(b)], -1).tanh() * 2).sum(-1),
    "stack": lambda a, b, e: torch.stack([a, b], 1).sigmoid(),
    "linear on a gather": lambda a, b, e: F.linear(a, MATRIX, BIAS).relu() * b,
    "linear on a concatenation": lambda a, b, e: F.linear(torch.cat([b, a - b, e], 1), TALL, BIAS).relu(),
    "linear to a scalar": lambda a, b, e: F.linear((a + b).tanh(), VECTOR[None]).sigmoid() * a,
    "types": lambda a, b, e: (a.float() + b.float()).double() * e,
    "in place": in_place,
    "real operand changed later": real_operand_changed_later,
    "partly constant": partly_constant,
}
UNDER_A_SUM = {
    "two layers": lambda a, b, e: e.detach() * F.linear(F.linear(a + b, MATRIX).relu(), MATRIX, BIAS)
}
PARTLY_REAL = {
    "unknown op": lambda a, b, e: (a + b).sort(1).values * a,
    "layer norm": lambda a, b, e: F.layer_norm(a * b, (W,), VECTOR) + a,
    "across edges": lambda a, b, e: a - (a * b).mean(0) + b.flip(0),
    "product between steps": lambda a, b, e: F.linear((a * b).relu(), MATRIX, BIAS).tanh(),
    "heads in two ways": lambda a, b, e: (heads(a) * heads(b)[..., :1]).view(-1, 2, 6) * b[:, :2, None],
    "flattened": lambda a, b, e: (a * b).view(-1).exp().view(E, W),
    "dropout": lambda a, b, e: F.dropout(a + b, 0.5),
    "dropout on a transpose": lambda a, b, e: F.dropout(heads(a).mT * heads(b).mT).contiguous(),
    "data assigned": data_assigned,
    "in place on a slice": in_place_on_a_slice,
    "real written with lazy": real_written_with_lazy,
    "hook": hooked,
    "custom function": lambda a, b, e: Reverse.apply(a + b, e),
    "in place on a view": lambda a, b, e: heads(a).mul_(heads(b)).flatten(1) + a,
    "numpy and copies": lambda a, b, e: (
        a * through_numpy(b) + copy.deepcopy(b.detach()) + pickle.loads(pickle.dumps(a.data))
    ),
    "edge values alone": lambda a, b, e: e * 2,
}
MESSAGES = FUSED | UNDER_A_SUM | PARTLY_REAL


def inputs(dtype=torch.float64):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((S, W), (T, W), (E, 1))]


def plain(message, source, target, edge, reduce):
    messages = message(source[EDGES[0]], target[EDGES[1]], edge)
    rows = [messages[EDGES[1] == node] for node in range(T)]
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return torch.stack([getattr(row, name)(0) if len(row) else row.sum(0) for row in rows])


def fused(message, source, target, edge, reduce):
    return propagate(GRAPH, message, source, target, edge, reduce)


def orders(run, message, tensors, reduce, count=1):
    torch.manual_seed(1)
    results, leaves = [run(message, *tensors, reduce)], [*tensors, VECTOR, MATRIX, TALL, BIAS]
    loss = results[0].sin().sum()
    for order in range(count):
        gradients = torch.autograd.grad(loss, leaves, create_graph=order + 1 < count, materialize_grads=True)
        loss = sum(gradient.sin().sum() for gradient in gradients)
        results += [gradient + 0 for gradient in gradients]
    return results


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("name", MESSAGES)
def test_values_and_gradients(name, reduce):
    tensors, tolerance = inputs(), {"rtol": 1e-4, "atol": 1e-4} if name == "types" else {}
    ours, expected = (orders(run, MESSAGES[name], tensors, reduce) for run in (fused, plain))
    torch.testing.assert_close(ours, expected, **tolerance)


@pytest.mark.parametrize("reduce", ["mean", "min"])
@pytest.mark.parametrize(
    "name", ["embedding", "gated", "heads", "slices", "linear on a concatenation", "two layers", "layer norm"]
)
def test_second_derivatives(name, reduce):
    tensors = inputs()
    torch.testing.assert_close(
        *(orders(run, MESSAGES[name], tensors, reduce, 2) for run in (fused, plain)), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("name", FUSED | UNDER_A_SUM)
def test_no_edges_by_features_tensor_either_way(name, monkeypatch):
    tensors = inputs()
    if BACKEND == "triton":  # whose kernels first run on samples of their own
        orders(fused, MESSAGES[name], tensors, "sum")
    assert LargestTensor(monkeypatch).during(lambda: orders(fused, MESSAGES[name], tensors, "sum")) <= 3 * E
    assert only_entry().made_real == {}


@pytest.mark.cpu_tensors  # the line would be that of the mode that places tensors
def test_the_report_names_an_unknown_op_and_its_line(monkeypatch):
    message = PARTLY_REAL["unknown op"]
    assert LargestTensor(monkeypatch).during(lambda: fused(message, *inputs(), "sum")) == E * W
    edgefuse.report(reset=True)
    fused(message, *inputs(), "sum")
    cause = f"aten.sort.default at {__file__}:{message.__code__.co_firstlineno}, width {W}"
    assert only_entry().made_real == {cause: 1}
    assert cause in str(edgefuse.report())


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_dtype_errs_at_most_twice_as_much_as_plain_torch(dtype, reduce):
    tensors = inputs(dtype)
    exact = plain(FUSED["gated"], *(tensor.double() for tensor in tensors), reduce)
    ours, theirs = (run(FUSED["gated"], *tensors, reduce) for run in (fused, plain))
    assert ours.dtype == dtype
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() + 4 * torch.finfo(
        dtype
    ).eps * exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_rounded_maximum_finds_its_edge(dtype):
    source, target, edge = inputs(dtype)
    fused(lambda a, b, e: (a * e).tanh() * 1.1 + b, source, target, edge, "max").sum().backward()
    reached = target.grad[EDGES[1].unique()]
    torch.testing.assert_close(reached, torch.ones_like(reached), rtol=0.02, atol=0)


def test_a_linear_on_a_small_difference_keeps_its_digits():
    x, weight = 1000 + torch.randn(S, W) / 100, torch.randn(W, W)
    exact = plain(
        lambda a, b, e: F.linear(a - b, weight.double()).relu(), x.double(), x[:T].double(), None, "max"
    )
    out = fused(lambda a, b, e: F.linear(a - b, weight).relu(), x, x[:T], None, "max")
    torch.testing.assert_close(out, exact.float(), rtol=1e-5, atol=1e-7)


def test_a_nan_that_no_edge_reads_stays_out_of_the_weights():
    x, weight = torch.randn(3, W).index_fill(0, torch.tensor([2]), NAN), torch.randn(W, W, requires_grad=True)
    propagate(Graph(edges("0>1 1>0"), 3), lambda a, b, e: F.linear(a, weight).tanh(), x).sum().backward()
    assert weight.grad.isfinite().all()


def test_gradients_that_come_back_are_real_and_inputs_may_change():
    source, target, edge = inputs()
    expected = torch.autograd.grad(
        plain(MESSAGES["custom function"], source, target, edge, "sum").sum(), (source, edge)
    )
    x = source * 1
    out = fused(MESSAGES["custom function"], x, target, edge, "sum")
    x.zero_()
    out.sum().backward()
    assert (type(source.grad), type(edge.grad)) == (torch.Tensor, torch.Tensor)
    torch.testing.assert_close((source.grad, edge.grad), expected)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_edge_data_may_change_before_backward(reduce):
    (source, target, _), edge = inputs(), torch.randn(E, W).double()
    losses = [
        run(lambda a, b, e: (a + e).relu(), source, target, edge, reduce).sum() for run in (fused, plain)
    ]
    edge.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(loss, source) for loss in losses))


def test_layers_share_one_copy_of_wide_edge_data_until_backward():
    (source, target, _), edge = inputs(), torch.randn(E, W).double()
    gc.collect()
    losses = [fused(lambda a, b, e: (a + e).relu(), source, target, edge, "sum").sum() for _ in range(3)]
    assert [copy.nbytes() for copy in snapshots._in_use.values()] == [edge.nbytes]
    sum(losses).backward()
    assert not snapshots._in_use


def test_a_number_that_changes_compiles_nothing_new():
    tensors, counts = inputs(), []
    for temperature in (2.0, 2.5, 3.0):
        fused(lambda a, b, e, t=temperature: ((a + b) / t).exp(), *tensors, "sum").sum().backward()
        counts.append(len(compiler._kernels))
    assert len(set(counts)) == 1


def test_a_long_expression_is_cut():
    def message(a, b, e):
        for _ in range(12):
            a = (a * a + a * b).tanh()
        return a

    tensors = inputs()
    with torch.no_grad():
        torch.testing.assert_close(fused(message, *tensors, "sum"), plain(message, *tensors, "sum"))


def test_batched_gradients_and_transforms():
    source, target, edge = inputs()

    def through(run):
        return lambda source: run(FUSED["embedding"], source, target, edge, "sum")[:2, :2]

    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(through(plain), source)
    torch.testing.assert_close(jacobian(through(fused), source, vectorize=True), expected)
    torch.testing.assert_close(torch.func.jacrev(through(fused))(source), expected)


@pytest.mark.parametrize(("text", "wanted"), [("", [0, 0, 0]), ("1>2", [0, 0, -4]), ("0>2 1>2", [0, 0, 0])])
def test_few_edges_and_the_true_gradient_of_a_zero_maximum(text, wanted):
    x = column(0, -2, 1, grad=True)
    out = propagate(Graph(edges(text), 3), lambda a, b, e: 2 * a, x, reduce="max")
    expect(out, wanted)
    expect(torch.autograd.grad(out.sum(), x)[0].sum(), [2 if text else 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, torch.ones(S, 2)), "message must be a function"),
        ((lambda a, b, e: a, torch.ones(T, 2)), "the graph has 30 source nodes"),
        ((lambda a, b, e: a, torch.ones(S, 2), None, torch.ones(3)), "the graph has 900 edges"),
        ((lambda a, b, e: a.sum(0), torch.ones(S, 2)), "the result of message has shape .2."),
        ((lambda a, b, e: None, torch.ones(S, 2)), "the result of message must be a torch tensor"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        propagate(Graph(EDGES, (S, T)), *arguments)


CONFORMING = {
    "expand_as": lambda real, like: real.expand_as(like),
    "view_as": lambda real, like: real.view_as(like),
    "reshape_as": lambda real, like: real.reshape_as(like),
    "type_as": lambda real, like: real.type_as(like),
    "to": lambda real, like: real.to(like),
    "broadcast_tensors": lambda real, like: torch.broadcast_tensors(real, like)[0],
}


@pytest.mark.parametrize("name", CONFORMING)
def test_a_real_tensor_that_conforms_to_a_lazy_one_may_change_in_place(name):
    (source, target, _), weight = inputs(), torch.randn(E, W).double().requires_grad_()

    def message(a, b, e):
        real = CONFORMING[name](weight * 2, a)
        real[:, 0].zero_()
        return real * a

    outs = [run(message, source, target, weight, "sum").square().sum() for run in (fused, plain)]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, (source, weight))) for out in outs))
