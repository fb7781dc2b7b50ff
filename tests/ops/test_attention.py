"""sddmm, edge_softmax and attention."""

import pytest
import torch
from hypothesis import given, strategies
from torch.nn.functional import scaled_dot_product_attention

from edgefuse import Graph, attention, configure, edge_softmax, sddmm
from tests.support import BACKENDS, INF, NAN, edges, expect, graphs, random_edges

HALVES = [torch.bfloat16, torch.float16]
ROW_SHAPES = strategies.sampled_from([(5,), (1, 2), (4, 16), (3, 7), (11, 1), (2, 150)])


@pytest.fixture(params=BACKENDS, autouse=True)
def _backend(request, monkeypatch, _clean_state):
    monkeypatch.setenv("EDGEFUSE_BACKEND", request.param)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_same_with_gradients(out, expected, inputs, **tolerance):
    seed = torch.randn_like(out)
    torch.testing.assert_close(out, expected.to(out.dtype), **tolerance)
    ours, exact = (torch.autograd.grad(y, inputs, seed.to(y.dtype)) for y in (out, expected))
    torch.testing.assert_close(ours, exact, **tolerance)


def softmax_by_row(edge_index, scores):
    out = scores.double() * 0
    for target in edge_index[1].unique():
        out = out.index_put((edge_index[1] == target,), scores[edge_index[1] == target].double().softmax(0))
    return out


def plain_attention(edge_index, query, key, value, bias=0):
    source, target = edge_index
    scores = (query.double()[target] * key.double()[source]).sum(-1) / query.shape[-1] ** 0.5 + bias
    messages = softmax_by_row(edge_index, scores)[..., None] * value.double()[source]
    return messages.new_zeros(len(query), *value.shape[1:]).index_add(0, target, messages)


@pytest.mark.parametrize("op", ["dot", "add", "sub", "mul"])
@given(case=graphs(), row=ROW_SHAPES)
def test_sddmm(op, case, row):
    edge_index, sources, targets = case
    source, target = leaves((sources, *row), (targets, *row))
    expected = getattr(torch, "mul" if op == "dot" else op)(source[edge_index[0]], target[edge_index[1]])
    out = sddmm(Graph(edge_index, (sources, targets)), source, target, op)
    assert_same_with_gradients(out, expected.sum(-1) if op == "dot" else expected, [source, target])


def test_sddmm_keeps_the_callers_order():
    rows = torch.tensor([[1.0, 2], [3, 4]])
    expect(sddmm(Graph(edges("1>1 0>1 0>1")), rows, rows), [25, 11, 11])
    expect(sddmm(Graph(edges("1>0 0>1")), rows[:, 0], rows[:, 1], "sub"), [1, -3])


@given(case=graphs(), row=strategies.sampled_from([(), (4,), (2, 3)]))
def test_edge_softmax(case, row):
    edge_index, sources, targets = case
    (scores,) = leaves((edge_index.shape[1], *row))
    out = edge_softmax(Graph(edge_index, (sources, targets)), scores)
    assert_same_with_gradients(out, softmax_by_row(edge_index, scores), [scores])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize(
    ("scores", "weights"),
    [
        ([900, 901], [0.2689, 0.7311]),
        ([-INF, 2], [0, 1]),
        ([-INF, -INF], [NAN, NAN]),
        ([INF, 1], [NAN, NAN]),
        ([NAN, 1], [NAN, NAN]),
        ([torch.finfo().min] * 2, [0.5, 0.5]),
        ([-1e9, -1e9], [0.5, 0.5]),
    ],
)
def test_softmax_extremes(scores, weights, order):
    graph, scores = Graph(edges("0>0 1>0"), 2), torch.tensor(scores, dtype=torch.float32)[order]
    weights = [weights[index] for index in order]
    expect(edge_softmax(graph, scores), weights)
    value, zeros = torch.eye(2).requires_grad_(), torch.zeros(2, 2)
    out = attention(graph, zeros, zeros, value, scores)
    expect(out, [*weights, 0, 0])
    expect(torch.autograd.grad(out[:, 0].sum(), value)[0][:, 0], weights)


@given(case=graphs(), row=ROW_SHAPES, biased=strategies.booleans())
def test_attention(case, row, biased):
    edge_index, sources, targets = case
    inputs = leaves(
        (targets, *row), (sources, *row), (sources, *row), *[(edge_index.shape[1], *row[:-1])] * biased
    )
    out = attention(Graph(edge_index, (sources, targets)), *inputs)
    assert_same_with_gradients(out, plain_attention(edge_index, *inputs), inputs)


def test_attention_is_torchs_with_the_graph_as_its_mask():
    mask = (torch.rand(20, 30) < 0.3).index_fill(1, torch.tensor([0]), True)
    query, key, value, bias = leaves((20, 3, 8), (30, 3, 8), (30, 3, 5), (int(mask.sum()),))
    dense_bias = torch.full((20, 30), -INF, dtype=torch.float64).masked_scatter(mask, bias)
    dense = scaled_dot_product_attention(
        *(t.transpose(0, 1) for t in (query, key, value)), dense_bias, scale=0.3
    )
    out = attention(Graph(mask.nonzero().t().flip(0), (30, 20)), query, key, value, bias, scale=0.3)
    assert_same_with_gradients(out, dense.transpose(0, 1), [query, key, value, bias])


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_each_dtype_is_within_rounding_of_exact(dtype):
    edge_index = random_edges(40, 40, 600)
    graph, tolerance = Graph(edge_index, 40), {"rtol": 2 * torch.finfo(dtype).eps, "atol": 2e-5}
    query, key, value, scores = leaves(*[(40, 4, 12)] * 3, (600, 4), dtype=dtype)
    out = attention(graph, query, key, value)
    assert_same_with_gradients(
        out, plain_attention(edge_index, query, key, value), [query, key, value], **tolerance
    )
    dots = (key.double()[edge_index[0]] * query.double()[edge_index[1]]).sum(-1)
    assert_same_with_gradients(sddmm(graph, key, query), dots, [key, query], **tolerance)
    tolerance["atol"] = 2 * torch.finfo(dtype).eps
    assert_same_with_gradients(
        edge_softmax(graph, scores), softmax_by_row(edge_index, scores), [scores], **tolerance
    )


def test_second_derivatives():
    graph, inputs = Graph(edges("0>2 1>2 3>0 1>0 2>2 3>2"), 4), leaves(*[(4, 2, 2)] * 3, (6, 2))
    assert torch.autograd.gradgradcheck(lambda *inputs: attention(graph, *inputs), inputs)
    assert torch.autograd.gradgradcheck(lambda scores: edge_softmax(graph, scores), inputs[3:])
    assert torch.autograd.gradgradcheck(lambda a, b: sddmm(graph, a, b), inputs[:2])


def test_transforms_and_strided_heads():
    edge_index, packed = random_edges(6, 6, 20), torch.randn(2, 3, 6, 4).double().transpose(0, 2)
    graph, (query, key, value) = Graph(edge_index, 6), packed.unbind(1)
    torch.testing.assert_close(
        attention(graph, query, key, value), plain_attention(edge_index, query, key, value)
    )
    ours = torch.func.jvp(lambda query: attention(graph, query, key, value), (query,), (key,))
    torch.testing.assert_close(
        ours, torch.func.jvp(lambda q: plain_attention(edge_index, q, key, value), (query,), (key,))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.cpu_kernels
def test_bits_do_not_depend_on_the_schedule(dtype):
    graph, inputs, runs = (
        Graph(random_edges(500, 500, 9000), 500),
        leaves(*[(500, 3, 20)] * 3, dtype=dtype),
        [],
    )
    for threads, schedule in enumerate(
        ["panel=64 tile=0", "panel=40 tile=64 prefetch=0", "panel=8 tile=100"], 1
    ):
        torch.set_num_threads(threads)
        with configure(schedule=schedule):
            out = attention(graph, *inputs)
            runs.append([out, *torch.autograd.grad(out, inputs, inputs[0].detach())])
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_backward_saves_nothing_for_each_edge():
    saved, inputs = [], leaves(*[(10, 2, 4)] * 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        out = attention(Graph(random_edges(10, 10, 1000), 10), *inputs)
    out.relu_().sum().backward()  # and the result is the caller's to change
    assert 0 < max(saved) <= 10 * 2 * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: sddmm(g, x, x, "div"), "op is 'div'"),
        (lambda g, x: sddmm(g, x[:2], x), "source has shape .2, 2, 4., but the graph has 3 source nodes"),
        (lambda g, x: sddmm(g, x, x[:, 0]), "same heads and width"),
        (lambda g, x: edge_softmax(g, x), "the graph has 2 edges"),
        (lambda g, x: attention(g, x, x[:, :1], x), "equal heads"),
        (lambda g, x: attention(g, x, x, x.long()), "value is torch.int64"),
        (lambda g, x: attention(g, x, x, x, torch.ones(3)), r"bias has shape \[3\], but needs \[2, 2\]"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Graph(edges("0>2 1>2")), torch.ones(3, 2, 4))
