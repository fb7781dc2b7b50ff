import pytest
import torch
from torch_geometric.nn import conv

import edgefuse
from edgefuse.runtime import matmul
from tests.pyg import catalogue, layers_page
from tests.pyg.typical_layers import SETUPS
from tests.support import outputs_and_gradients

STALE = "docs/layers.md is out of date; rewrite it with `python -m tests.pyg.layers_page`"


def assert_close_in_float32(ours, stock, exact=None):
    """Given the `exact` results, ours may also be twice as far from those as stock's are."""
    # Some gradients are zero but for rounding, such as that of a bias before a softmax.
    floor = 1e-6 * max(float(each.detach().abs().max()) for each in stock if each is not None)
    for mine, theirs, true in zip(ours, stock, exact or stock, strict=True):
        largest = 0 if theirs is None else float(theirs.detach().abs().max())
        error = 0 if theirs is None else float((theirs - true).detach().abs().max())
        torch.testing.assert_close(mine, theirs, rtol=0, atol=5e-5 * largest + floor + 3 * error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: setup.name)
def test_each_typical_layer_equals_stock_and_is_as_the_docs_say(setup):
    exact, ours = layers_page.run_both(setup, torch.float64)
    torch.testing.assert_close(ours.tensors, exact.tensors)
    stock, ours = layers_page.run_both(setup)
    assert_close_in_float32(ours.tensors, stock.tensors, exact.tensors)
    section, row = layers_page.describe(setup, stock, ours)
    assert row in layers_page.rows_on_page()[section], STALE


def test_the_docs_list_and_count_every_typical_layer():
    rows = layers_page.rows_on_page()
    assert sum(map(len, rows.values())) == len(SETUPS), STALE
    for page in (layers_page.PAGE, layers_page.README):
        assert layers_page.summary(rows) in page.read_text(encoding="utf-8"), STALE


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES)
def test_each_small_layer_equals_stock_on_the_expected_path(name):
    stock, ours, report, fused = catalogue.measure(name)
    torch.testing.assert_close(ours, stock)
    assert catalogue.path_taken(report) == catalogue.expected_path(name)
    assert fused == (name not in catalogue.NOT_FUSED)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", catalogue.CASES | catalogue.RECIPES)
@pytest.mark.slow
def test_each_layer_in_float32_through_our_matrix_product(name, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(matmul, "MIN_ROWS", 1)
    case, x = catalogue.Case(name), torch.randn(catalogue.N, catalogue.W, requires_grad=True)
    stock = outputs_and_gradients(case, (x,), [x])
    with edgefuse.patch():
        ours = outputs_and_gradients(case, (x,), [x])
    assert_close_in_float32(ours, stock)
    if name in catalogue.RECIPES and name != "EdgeConv, LayerNorm":
        assert all(layer.accelerated for layer in edgefuse.report().layers)


def test_the_catalogue_is_complete():
    assert {*catalogue.CASES, *catalogue.NEED_EXTENSIONS} == set(conv.classes) - {"MessagePassing"}
    assert {setup.name for setup in SETUPS} == set(catalogue.CASES)
    assert len(catalogue.CASES) - len(catalogue.NOT_FUSED) >= 35
