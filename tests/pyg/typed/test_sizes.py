"""The size rules of the typed layers, which count relations as well as edges."""

import pytest
import torch
from torch_geometric.nn import FastRGCNConv, HGTConv, RGCNConv

import edgefuse
from edgefuse.pyg.break_even import TINY
from tests.support import only_entry, random_edges

pytestmark = pytest.mark.cpu_kernels


def relational(kind, relations, edges):
    return (
        kind(16, 16, relations),
        torch.randn(20, 16),
        random_edges(20, 20, edges),
        torch.arange(edges) % relations,
    )


def hgt(relations):
    kinds = [("a", f"r{at}", "a") for at in range(relations)]
    return (
        HGTConv(16, 16, (["a"], kinds), 2),
        {"a": torch.randn(20, 16)},
        dict.fromkeys(kinds, random_edges(20, 20, 9)),
    )


@pytest.mark.parametrize(
    ("case", "is_tiny"),
    [
        (lambda: relational(RGCNConv, 2, 100), True),
        (lambda: relational(RGCNConv, 12, 100), False),
        (lambda: relational(FastRGCNConv, 12, 100), True),
        (lambda: relational(FastRGCNConv, 2, 8000), False),
        (lambda: hgt(2), True),
        (lambda: hgt(30), False),
    ],
)
def test_a_small_graph_runs_stock_unless_stock_pays_for_its_relations(case, is_tiny, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer, *arguments = case()
    with edgefuse.patch():
        layer(*arguments)
    assert list(only_entry().fallbacks) == [TINY] * is_tiny
    assert ("by type" in only_entry().method) != is_tiny
