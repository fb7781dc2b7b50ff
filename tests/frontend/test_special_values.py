"""Elementwise messages and their gradients at kinks, zeros, infinities and NaN, against torch's own."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from edgefuse import Graph, propagate
from tests.support import NAN, only_entry

INF = float("inf")
VALUES = [-INF, -1e30, -90.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 20.0, 90.0, 1e30, INF, NAN]
NAMES = "abs sqrt rsqrt reciprocal exp expm1 log log1p tanh sigmoid sign relu"
FUNCTIONS = {
    **{name: getattr(torch, name) for name in NAMES.split()},
    **{name: getattr(F, name) for name in ("hardtanh", "leaky_relu", "elu", "selu", "silu", "softplus")},
    **{f"pow {power}": partial(torch.pow, exponent=power) for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2)},
    "clamp": partial(torch.clamp, min=-0.5, max=1),
}


def value_and_gradient(function):
    # A multiple of 32 elements, so that torch's scalar loop, which treats NaN otherwise, takes none of them.
    x = torch.tensor(VALUES).repeat(16, 1).T.contiguous().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out.sum(), x)[0]


def over_self_loops(function, x):
    loops = Graph(torch.arange(len(x)).repeat(2, 1), len(x))
    return propagate(loops, lambda source, target, edge: function(source), x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values_give_what_torch_gives(name):
    ours = value_and_gradient(partial(over_self_loops, FUNCTIONS[name]))
    assert only_entry().made_real == {}
    torch.testing.assert_close(ours, value_and_gradient(FUNCTIONS[name]), equal_nan=True)
