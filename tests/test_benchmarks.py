"""The ablation suite names thresholds of the source as text, which no rename would otherwise catch."""

import pytest
import torch
from torch_geometric.nn import GCNConv

import edgefuse
from benchmarks import ablation


@pytest.mark.parametrize("name", ablation._OPTIMISATIONS)
def test_each_optimisation_can_be_turned_off(name):
    with ablation._OPTIMISATIONS[name]():
        pass


def ran_on_a_large_result(switch):
    """Whether the layer's result was lazy, and whether our kernel drew the dropout mask for it."""
    torch.compiler.reset()  # a program that has compiled gets no lazy tensors
    with edgefuse.patch(), ablation._OPTIMISATIONS[switch]():
        edgefuse.report(reset=True)
        out = GCNConv(8, 128)(torch.randn(17_000, 8), torch.randint(17_000, (2, 50_000)))
        torch.nn.functional.dropout(out)
        return type(out) is not torch.Tensor, any(each.kind == "dropout" for each in edgefuse.report().layers)


def test_the_switches_reach_lazy_tensors():
    assert ran_on_a_large_result("nothing, as a control") == (True, True)
    assert ran_on_a_large_result("dropout kernel") == (True, False)
    assert ran_on_a_large_result("stages between the layers") == (False, True)
