"""Gathered neighbours with their channels first, under the 1x1 convolutions of point-cloud networks."""

import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import edgefuse
from edgefuse.frontend.lazy.reordered import is_deferred_copy
from tests.support import ours_stock_and_exact

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

CLOUDS, POINTS, NEIGHBOURS, WIDTH = 3, 40, 6, 20
BATCH_NORM = "batch norm, which reads its rows twice"

FUSED = {
    "DGCNN": "conv(torch.cat([near - own, own], 3).permute(0, 3, 1, 2).contiguous(), wide).max(-1)[0]",
    "PointNet++": "torch.max(mlp(near.permute(0, 3, 2, 1)), 2)[0]",
    "channels last in memory": "mlp(near.permute(0, 3, 1, 2)).mean(-1, keepdim=True)",
    "a pool": "functional.max_pool2d(mlp(first), kernel_size=[1, 6])",
    "PCT": "functional.adaptive_max_pool1d(mlp1d(near.permute(0, 1, 3, 2).reshape(-1, 20, 6)), 1)",
    "Point Transformer": "mlp1d[1](near.flatten(0, 1).mT.contiguous()).mT.contiguous().tanh().sum(1)",
    "Vision GNN": "conv(torch.cat([first, first - x.mT.unsqueeze(-1)], 1), wide).amax(-1)",
    "ParticleNet": "conv(torch.cat([x_i := x.mT[..., None].repeat(1, 1, 1, 6), first - x_i], 1), wide).mean(-1)",
    "attentive pooling": "(first * conv(first, w).softmax(-1)).sum(3)",
}
LOOK_ALIKES = [
    "conv(first, w, stride=2)",
    "conv(first, w, padding=1)",
    "conv(first, w[:, :10], groups=2)",
    "conv(first, w.expand(-1, -1, 1, 2))",
    "conv(first, w.contiguous(memory_format=torch.channels_last))",
    "conv(first[0], w)",
    "conv(near.permute(0, 2, 1, 3).contiguous(), w[:, :6])",
    "functional.dropout(conv(first, w), 0.5)",
    "functional.group_norm(conv(first, w), 4)",
    "functional.max_pool2d(first, (1, 3))",
    "conv(first, w).view(3, -1, 6).tanh()",
    "first + conv(near.permute(0, 3, 2, 1), w).mT",
    "torch.max(first, first.tanh())",
]
MISTAKES = [
    "conv(first, w[:, :19])",
    "conv(first, w, w[1:, 0, 0, 0])",
    "conv(first, w.double())",
    "functional.batch_norm(first, torch.zeros(6), torch.ones(6))",
    "torch.cat([first, first[:, :, 1:]], 1)",
    "first + x",
    "first.max(4)",
]


def names(dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(CLOUDS, POINTS, WIDTH).to(dtype).requires_grad_()
    w = (torch.randn(WIDTH, WIDTH, 1, 1) / 4).to(dtype).requires_grad_()
    ids = torch.rand(CLOUDS, POINTS, POINTS).argsort()[..., :NEIGHBOURS]
    near = x[torch.arange(CLOUDS).view(-1, 1, 1), ids.contiguous()]
    mlp, mlp1d = (
        nn.Sequential(conv(WIDTH, WIDTH, 1, bias=False), norm(WIDTH), nn.SiLU(True), conv(WIDTH, 24, 1)).to(
            dtype
        )
        for conv, norm in ((nn.Conv2d, nn.BatchNorm2d), (nn.Conv1d, nn.BatchNorm1d))
    )
    wide = torch.cat([w, w.flip(0)], 1)
    own = x.unsqueeze(2).repeat(1, 1, NEIGHBOURS, 1)
    first = near.permute(0, 3, 1, 2).contiguous()
    return locals() | {"torch": torch, "functional": functional, "conv": functional.conv2d}


def assert_equals_stock(text):
    """Returns why any tensor was stored."""
    strides = []

    def results(dtype):
        given = names(dtype)
        out = eval(text, given)
        strides.append([step for size, step in zip(out.shape, out.stride(), strict=True) if size > 1])
        out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype))
        modules = nn.ModuleList([given["mlp"], given["mlp1d"]])
        gradients = [each.grad for each in (given["x"], given["w"], *modules.parameters())]
        statistics = [each for each in modules.buffers() if each.is_floating_point()]
        return [out.detach(), *statistics, *(each for each in gradients if each is not None)]

    triples, layers = ours_stock_and_exact(results)
    for mine, theirs, true in triples:
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert (mine - true).norm() <= 2 * (theirs - true).norm() + 4e-7 * true.norm()
    assert strides[-1] == strides[0]
    assert any(layer.accelerated for layer in layers)
    return {cause.partition(", width")[0] for layer in layers for cause in layer.made_real}


@pytest.mark.parametrize("name", FUSED)
def test_only_the_input_of_a_batch_norm_is_stored(name, small_stages):
    assert assert_equals_stock(FUSED[name]) <= {BATCH_NORM}


@pytest.mark.parametrize("text", LOOK_ALIKES)
def test_a_look_alike_keeps_its_meaning(text, small_stages):
    assert_equals_stock(text)


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_raises_torchs_error(text, small_stages):
    with pytest.raises((IndexError, RuntimeError)) as stock:
        eval(text, names())
    with edgefuse.patch(), pytest.raises(stock.type, match=re.escape(str(stock.value)[:20])):
        eval(text, names())


def test_a_deferred_copy_and_its_source_do_not_see_each_others_writes(small_stages):
    def outcome():
        with torch.no_grad():
            given = names()
            near, first = given["near"], given["first"]
            view = first.view(CLOUDS, WIDTH, -1)
            earlier = first * 2
            near.neg_()
            first.relu_()
            return is_deferred_copy(first), near, earlier, view, pickle.loads(pickle.dumps(first))

    _, *stock = outcome()
    with edgefuse.patch():
        was_deferred, *ours = outcome()
        assert was_deferred
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def test_a_hook_on_an_activation_gets_stocks_gradient_in_stocks_layout(small_stages):
    def seen_by_hook():
        given = names()
        seen = []
        hidden = functional.conv2d(given["near"].permute(0, 3, 2, 1), given["w"])
        hidden.register_hook(lambda gradient: seen.append(gradient.view(CLOUDS, -1)))
        given["mlp"](hidden).max(2)[0].square().sum().backward()
        return seen

    stock = seen_by_hook()
    with edgefuse.patch():
        torch.testing.assert_close(seen_by_hook(), stock, rtol=1e-4, atol=1e-5)


def test_a_pool_gives_its_gradient_to_the_same_nan_as_stock(small_stages):
    def gradient():
        x = torch.ones(POINTS, WIDTH).index_fill(0, torch.tensor([1, 3]), torch.nan).requires_grad_()
        ids = torch.arange(CLOUDS * POINTS * NEIGHBOURS).view(-1, NEIGHBOURS) % POINTS
        functional.max_pool1d(x[ids].mT.contiguous(), NEIGHBOURS).sum().backward()
        return x.grad

    stock = gradient()
    with edgefuse.patch():
        assert torch.equal(gradient(), stock)


def test_a_convolution_of_repeated_and_gathered_rows_moves_to_the_points(small_stages):
    """A product on the edges would be stored for the batch norm."""
    edges = "(near - own).permute(0, 3, 1, 2).contiguous()"
    assert assert_equals_stock(f"mlp[:3]({edges}).amax(-1)") == set()


def test_a_result_that_torch_computed_is_no_view_and_so_may_be_written(small_stages):
    def outcome():
        given = names()
        return functional.conv2d(given["first"], given["w"][:2]).softmax(-1).mul_(2)

    stock = outcome()
    with edgefuse.patch():
        torch.testing.assert_close(outcome(), stock)
