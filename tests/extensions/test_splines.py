import itertools

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from edgefuse.extensions.splines import spline_basis, spline_weighting

SIZES, IS_OPEN = torch.tensor([5, 4]), torch.tensor([1, 0], dtype=torch.uint8)


def dense_basis(pseudo, size, is_open, degree):
    """SciPy's B-splines on even knots. A closed spline wraps its last few around."""
    intervals = size - degree * is_open
    knots = np.arange(-degree, intervals + degree + 1.0)
    values = BSpline(knots, np.eye(intervals + degree), degree)(pseudo.cpu().numpy() * intervals)
    return (
        torch.zeros(len(pseudo), size)
        .double()
        .index_add(1, torch.arange(intervals + degree) % size, torch.tensor(values))
    )


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_messages_equal_the_dense_tensor_product(degree):
    corners = torch.tensor(list(itertools.product([0.0, 0.5, 1.0], repeat=2)))
    pseudo = torch.cat([torch.rand(20, 2), corners]).double()
    x, weight = torch.randn(29, 3).double(), torch.randn(20, 3, 2).double()
    first, second = dense_basis(pseudo[:, 0], 5, 1, degree), dense_basis(pseudo[:, 1], 4, 0, degree)
    expected = torch.einsum("ea,eb,ei,baio->eo", first, second, x, weight.view(4, 5, 3, 2))
    torch.testing.assert_close(
        spline_weighting(x, weight, *spline_basis(pseudo, SIZES, IS_OPEN, degree)), expected
    )


def test_gradients():
    def messages(pseudo, x, weight):
        return spline_weighting(x, weight, *spline_basis(pseudo, SIZES, IS_OPEN, 2))

    inputs = [torch.rand(shape).double().requires_grad_() for shape in ((4, 2), (4, 2), (20, 2, 1))]
    assert torch.autograd.gradcheck(messages, inputs, nondet_tol=1e-12 if inputs[0].is_cuda else 0)  # atomics


def test_no_edges_and_bad_coordinates():
    basis = spline_basis(torch.empty(0, 2), SIZES, IS_OPEN)
    assert spline_weighting(torch.empty(0, 3), torch.ones(20, 3, 2), *basis).shape == (0, 2)
    with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
        spline_basis(-torch.ones(1, 2), SIZES, IS_OPEN)
    with pytest.raises(ValueError, match="3 coordinates, but the kernel has 2"):
        spline_basis(torch.ones(1, 3), SIZES, IS_OPEN)
