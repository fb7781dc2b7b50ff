"""HeteroLinear and HeteroDictLinear under the patch."""

import pytest
import torch
import torch_geometric
from torch.fx import GraphModule
from torch_geometric.nn import HeteroConv, HeteroDictLinear, HeteroLinear

import edgefuse
from tests.pyg.typed import comparison
from tests.pyg.typed.comparison import assert_equal_to_stock, assert_fused, assert_ran
from tests.support import INF, NAN, torchscript

pytestmark = pytest.mark.cpu_kernels

TYPES = torch.tensor([4, 0, 0, 3, 1])[torch.arange(300) * 7 % 11 % 5]  # type 2 has no row
METHOD = "one product by type"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_rows_of_each_type(is_sorted, bias):
    types = TYPES.sort().values if is_sorted else TYPES
    assert_fused(HeteroLinear(12, 20, 5, is_sorted, bias=bias), (torch.randn(300, 12), types), METHOD)


def test_the_bias_is_added_once_to_a_deep_product():
    assert_fused(HeteroLinear(300, 150, 5), (torch.randn(300, 300), TYPES), METHOD)


def test_second_derivatives():
    assert_fused(HeteroLinear(12, 20, 5), (torch.randn(300, 12), TYPES), METHOD, comparison.second_order)


@pytest.mark.parametrize("value", [NAN, INF])
def test_nan_and_infinity(value):
    x = torch.randn(300, 12)
    assert_equal_to_stock(HeteroLinear(12, 20, 5), (x, TYPES), comparison.with_bad_gradient(value))
    assert_ran(METHOD)
    x[5, 5] = value
    assert_equal_to_stock(HeteroLinear(12, 20, 5), (x, TYPES))


def test_what_the_product_lacks_runs_stock(monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", False)  # which refuses int32
    x = torch.randn(300, 12)
    assert_equal_to_stock(HeteroLinear(12, 20, 5), (x, TYPES), dtype=torch.float64)
    assert_equal_to_stock(HeteroLinear(12, 20, 5), (x, TYPES.int()))
    comparison.assert_same_error(HeteroLinear(11, 20, 5), (x, TYPES))
    with edgefuse.patch():
        HeteroLinear(12, 20, 5, is_sorted=True)(x, TYPES)
        HeteroLinear(-1, 20, 5)(x, type_vec=TYPES)
        with torch.autocast("cpu"):
            HeteroLinear(12, 20, 5)(x, TYPES)
    assert_ran(METHOD, 0)


def test_hooks_and_replaced_methods_take_effect(monkeypatch):
    hooked = HeteroLinear(12, 20, 5)
    hooked.register_forward_hook(lambda *_: "hooked")
    with edgefuse.patch():
        assert hooked(torch.randn(300, 12), TYPES) == "hooked"
        monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", False)
        monkeypatch.setattr(HeteroLinear, "forward_naive", lambda self, x, _: x.new_zeros(len(x), 20))
        assert not HeteroLinear(12, 20, 5, bias=False)(torch.randn(300, 12), TYPES).any()


def test_a_matrix_for_each_type():
    def of_first(outs, leaves):
        return comparison.first_order(outs[:1], leaves)

    module = HeteroDictLinear({"a": 200, "b": 7, "c": 3}, 20)
    x = {"b": torch.randn(5, 7), "a": (torch.rand(600, 200) < 0.02).float(), "other": torch.randn(2, 2)}
    assert_fused(module, (x,), "a product for each type", of_first)


def test_torchscript_sees_stock():
    module = HeteroLinear(12, 20, 5)
    arguments = (torch.randn(300, 12), TYPES)
    with edgefuse.patch():
        scripted = torchscript().script(module)
        out = scripted(*arguments)
    torch.testing.assert_close(out, module(*arguments))
    assert_ran(METHOD, 0)


def test_unpatch_removes_the_hooks():
    kinds = (HeteroLinear, HeteroDictLinear, HeteroConv, GraphModule)
    with edgefuse.patch():
        assert all("__call__" in vars(kind) for kind in kinds)
    assert not any("__call__" in vars(kind) for kind in kinds)
