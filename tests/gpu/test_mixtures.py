"""NNConv and GMMConv, with more coefficients than one pass takes as its heads."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GMMConv, NNConv

from tests.support import assert_like_stock, random_edges


@pytest.mark.parametrize(
    "make",
    [
        lambda: NNConv(6, 5, nn.Sequential(nn.Linear(3, 19), nn.Tanh(), nn.Linear(19, 30)), aggr="mean"),
        lambda: GMMConv(6, 7, 3, 11),
        lambda: GMMConv(6, 2, 3, 11),
    ],
    ids=["NNConv", "GMMConv summing first", "GMMConv projecting first"],
)
def test_results_and_gradients_are_stock_s(make):
    x, edge_attr = (torch.rand(shape).double().requires_grad_() for shape in ((12, 6), (60, 3)))
    layer = make().to(x.device, x.dtype)  # GMMConv makes its parameters on the CPU
    entry = assert_like_stock(layer, (x, random_edges(12, 12, 60), edge_attr), [x, edge_attr])
    assert "own code" not in entry.method
