"""The gradient of a max or min goes to the edges that forward chose, in float32, where last bits differ."""

import numpy as np
import pytest
import torch

import edgefuse
from edgefuse import Graph, propagate
from edgefuse.backends import bit_masks
from edgefuse.frontend.lazy import evaluation
from tests.support import BACKEND, BACKENDS, LargestTensor, only_entry, random_edges

N, E = 12, 150
EDGES = random_edges(N, N, E)  # with duplicates, which tie
GRAPH = Graph(EDGES, N)


def heads(x):
    return x.view(len(x), 2, -1)


MESSAGES = {
    "linear, relu": lambda a, b, w: (torch.cat([b, a - b], 1) @ w).relu(),
    "towers": lambda a, b, w: torch.stack([torch.cat([a, b], 1) @ part for part in w.chunk(2, 1)], 1),
    "two linears": lambda a, b, w: (torch.cat([a, b], 1) @ w).tanh() @ w[: a.shape[1]],
    "heads": lambda a, b, w: (heads(a) * heads(b * w[0])).sum(-1, keepdim=True).sigmoid() * heads(a),
    "one number a head": lambda a, b, w: (heads(a) * heads(b * w[0])).sum(-1, keepdim=True).expand(-1, -1, 3),
    "columns out of order": lambda a, b, w: torch.stack([a * w[0], b + a], 2)[:, 1:],
}


def gradients(run, name, width, reduce="max"):
    torch.manual_seed(0)
    x, weight = torch.randn(N, width), torch.randn(2 * width, width) / width**0.5
    leaves = x.requires_grad_(), weight.requires_grad_()
    out = run(lambda a, b, _: MESSAGES[name](a, b, weight), x, reduce)
    return out, *torch.autograd.grad(out, leaves, torch.randn(out.shape))


def fused(message, x, reduce):
    return propagate(GRAPH, message, x, x, reduce=reduce)


def plain(message, x, reduce):
    messages = message(x[EDGES[0]], x[EDGES[1]], None)
    rows = [messages[EDGES[1] == node] for node in range(N)]
    return torch.stack([getattr(row, f"a{reduce}")(0) if len(row) else row.sum(0) for row in rows])


def assert_right(*case):
    torch.testing.assert_close(gradients(fused, *case), gradients(plain, *case), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "reduce"), [(6, "min"), (40, "max")])
@pytest.mark.parametrize("name", MESSAGES)
def test_gradients(name, width, reduce, backend, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", backend)
    assert_right(name, width, reduce)
    assert not any("disagree" in cause for cause in only_entry().made_real)


@pytest.mark.parametrize("schedule", ["panel=4", "panel=24 prefetch=16", "panel=32 order=1 batch=4"])
@pytest.mark.parametrize("name", ["linear, relu", "heads"])
def test_any_schedule_reads_and_writes_whole_words(name, schedule):
    with edgefuse.configure(schedule=schedule):
        assert_right(name, 70)


def test_kernels_that_disagree_give_way_to_stored_messages(monkeypatch):
    run = evaluation.LazyKernel.run

    def one_bit_off(self, program, *arguments):
        out = run(self, program, *arguments)
        return out.nextafter(out * 2) if program.reduce == "max" and len(program.inputs) > 1 else out

    monkeypatch.setattr(evaluation.LazyKernel, "run", one_bit_off)
    assert_right("linear, relu", 12)
    assert any("disagree" in cause for cause in only_entry().made_real)


@pytest.mark.skipif(BACKEND == "triton", reason="the interpreter makes tensors of its own")
def test_the_record_takes_one_bit_a_value(monkeypatch):
    x = torch.randn(N, 64, requires_grad=True)
    largest = LargestTensor(monkeypatch).during(
        lambda: fused(lambda a, b, _: (a - b).tanh(), x, "max").sum().backward()
    )
    assert largest <= max(E * 64 // 16, x.numel())


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize(
    "columns", [np.arange(48), np.arange(16, 46), np.arange(5, 50), np.arange(47, -1, -2)], ids=len
)
def test_selecting_bits(columns, heads):
    values = torch.rand(9, 50) < 0.5
    words = bit_masks.select(bit_masks.pack(values), columns, heads)
    found = bit_masks.unpack(words.unflatten(1, (heads, -1)), len(columns) // heads)
    assert torch.equal(found.flatten(1).bool(), values[:, columns.tolist()])
