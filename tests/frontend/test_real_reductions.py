"""`scatter_reduce` of a real tensor, as in `global_max_pool`."""

import re

import pytest
import torch
from torch_geometric.nn import global_max_pool
from torch_geometric.utils import scatter

import edgefuse
from edgefuse.frontend.lazy import ends, winners
from tests.support import INF, NAN

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

ROWS, GROUPS, WIDTH = 3000, 40, 176

FUSED = [
    "global_max_pool(x, index)",
    "scatter(x, index, 0, GROUPS + 3, 'min')",
    "scatter(x.view(ROWS, 8, -1), index, reduce='max')",
    "zeros.scatter_reduce(-2, spread, x, 'amax', include_self=False)",
    "zeros.scatter_reduce_(dim=0, index=spread, src=x, reduce='amin', include_self=False)",
]
LEFT_TO_TORCH = [
    "zeros.scatter_reduce(0, spread, x, 'amax')",
    "(zeros + 1).scatter_reduce(0, spread, x, 'amax', include_self=False)",
    "(zeros * x[0]).scatter_reduce(0, spread, x, 'amax', include_self=False)",
    "zeros.scatter_reduce(0, (spread + torch.arange(WIDTH)) % GROUPS, x, 'amax', include_self=False)",
    "zeros.scatter_reduce(0, spread[:-5], x, 'amax', include_self=False)",
    "scatter(x.t(), index, 1, reduce='max')",
    "scatter(x.double(), index, reduce='max')",
    "scatter(x[:1000], index[:1000], reduce='max')",
]
MISTAKES = [
    "scatter(x, index, 0, GROUPS - 5, 'max')",
    "scatter(x, index - 1, 0, GROUPS, 'max')",
    "zeros.double().scatter_reduce(0, spread, x, 'amax', include_self=False)",
    "zeros.scatter_reduce(0, spread, x, 'amax', False)",
    "zeros.scatter_reduce(0, spread, x, 'amax', include_self=False, dim=0)",
    "zeros.scatter_reduce(0, spread, x, 'amax', include_self=0)",
    "zeros.requires_grad_().scatter_reduce_(0, spread, x, 'amax', include_self=False)",
]


@pytest.fixture
def fused(monkeypatch):
    torch.compiler.reset()  # which an earlier test has used
    calls, find = [], winners.find_in_stage
    monkeypatch.setattr(winners, "find_in_stage", lambda *args: calls.append(args[-1]) or find(*args))
    return calls


def names():
    """Whole numbers make many ties, and a column of zeros ties with the empty start. One group is empty."""
    torch.manual_seed(0)
    x = torch.randn(ROWS, WIDTH).mul(2).round()
    x[:, 0] = 0
    x[5, 1:4] = torch.tensor([NAN, INF, -INF])
    index = torch.randint(GROUPS, (ROWS,))
    index[index == 7] = 8
    tensors = {"x": x.requires_grad_(), "index": index, "spread": index[:, None].expand(-1, WIDTH)}
    functions = {"scatter": scatter, "global_max_pool": global_max_pool}
    return globals() | functions | tensors | {"zeros": torch.zeros(GROUPS, WIDTH)}


def results(text):
    given = names()
    out = eval(text, given)
    assert type(out) is torch.Tensor
    out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(out.dtype))
    return out, given["x"].grad, given["zeros"].detach()


@pytest.mark.parametrize("text", FUSED + LEFT_TO_TORCH)
def test_results_and_gradients_are_stocks_to_the_bit(text, fused):
    if "spread[:-5]" in text:  # whose backward torch refuses
        text = f"{text}.detach() + x[0]"
    stock = results(text)
    with edgefuse.patch():
        ours = results(text)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)
    assert type(ours[1]) is torch.Tensor
    assert len(fused) == (text in FUSED)


def test_second_derivatives(fused):
    def gradients():
        given = names()
        x = given["x"].detach().nan_to_num(0, 9, -9).requires_grad_()
        energy = global_max_pool(x * x, given["index"]).sin().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return force, torch.autograd.grad(force.square().sum(), x)

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock, rtol=1e-4, atol=1e-3)
    assert fused


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_raises_torchs_error(text, fused):
    with pytest.raises((IndexError, RuntimeError, TypeError)) as stock:
        eval(text, names())
    with edgefuse.patch(), pytest.raises(stock.type, match=re.escape(str(stock.value)[:6])):
        eval(text, names())


def test_without_a_gradient_torch_runs_it(fused):
    with edgefuse.patch(), torch.no_grad():
        eval(FUSED[0], names())
    assert not fused


def test_the_compiler_traces_it_whole():
    stock = results(FUSED[0])[0]
    given = names()
    with edgefuse.patch():
        pool = torch.compile(
            lambda x, index: scatter(x, index, 0, GROUPS, "max"), backend="eager", fullgraph=True
        )
        torch.testing.assert_close(pool(given["x"], given["index"]), stock, equal_nan=True)


@pytest.mark.parametrize("how", ["sum", "mean"])
def test_a_sum_or_mean_that_leaves_the_zeros_out_runs_in_a_stage(how, fused, monkeypatch):
    text = f"zeros.scatter_reduce_(0, index[:, None].repeat(1, WIDTH), x, '{how}', include_self=False)"
    stock = results(text)
    reductions, reduce = [], ends.reduce
    monkeypatch.setattr(ends, "reduce", lambda *args: reductions.append(args[4]) or reduce(*args))
    with edgefuse.patch():
        torch.testing.assert_close(results(text), stock, equal_nan=True)
    assert reductions == ["sum"]
