from pathlib import Path

import pytest
import torch
from torch_geometric.nn import conv

import edgefuse
from edgefuse.runtime import matmul
from tests.pyg import catalogue
from tests.support import outputs_and_gradients

TABLE = (Path(__file__).parents[2] / "docs/layers.md").read_text().splitlines()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES)
def test_each_layer_equals_stock_and_is_as_the_docs_say(name):
    stock, ours, report, fused = catalogue.measure(name)
    torch.testing.assert_close(ours, stock)
    assert catalogue.row(name, report, fused) in TABLE


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES | catalogue.RECIPES)
def test_each_layer_in_float32_through_our_matrix_product(name, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(matmul, "_MIN_ROWS", 1)
    case, x = catalogue.Case(name), torch.randn(catalogue.N, catalogue.W, requires_grad=True)
    stock = outputs_and_gradients(case, (x,), [x])
    with edgefuse.patch():
        ours = outputs_and_gradients(case, (x,), [x])
    # Some gradients are zero but for rounding, such as that of a bias before a softmax.
    floor = 1e-6 * max(float(each.detach().abs().max()) for each in stock if each is not None)
    for mine, theirs in zip(ours, stock, strict=True):
        largest = 0 if theirs is None else float(theirs.detach().abs().max())
        torch.testing.assert_close(mine, theirs, rtol=0, atol=5e-5 * largest + floor)
    if name in catalogue.RECIPES and name != "EdgeConv, LayerNorm":
        assert all(layer.accelerated for layer in edgefuse.report().layers)


def test_the_catalogue_is_complete():
    assert {*catalogue.CASES, *catalogue.NEED_EXTENSIONS} == set(conv.classes) - {"MessagePassing"}
    assert sum(line.endswith("| yes |") for line in TABLE) >= 35
