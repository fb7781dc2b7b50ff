"""HGTConv's fast path against the installed PyG, and against float64."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import HGTConv

import edgefuse
from tests.pyg.typed import comparison
from tests.pyg.typed.comparison import assert_equal_to_stock, assert_fused, assert_ran
from tests.support import INF, NAN, random_edges

pytestmark = pytest.mark.cpu_kernels

NODES = {"paper": 30, "author": 50, "venue": 4, "unlinked": 3}
KINDS = [
    ("paper", "cites", "paper"),
    ("author", "writes", "paper"),
    ("paper", "by", "author"),
    ("venue", "prints", "paper"),
]
EDGES = {kind: random_edges(NODES[kind[0]], NODES[kind[2]], 60, seed) for seed, kind in enumerate(KINDS)}
METHOD = "products by type and fused attention"


def make(widths=16, heads=2):
    layer = HGTConv(widths, 16, (list(NODES), KINDS), heads)
    for parameter in (*layer.p_rel.values(), *layer.skip.values()):
        nn.init.normal_(parameter)
    return layer


def features(widths=None):
    return {kind: torch.randn(count, (widths or {}).get(kind, 16)) for kind, count in NODES.items()}


@pytest.mark.parametrize("heads", [1, 4])
def test_heads(heads):
    assert_fused(make(heads=heads), (features(), EDGES), METHOD)


def test_types_of_other_widths_in_another_order():
    widths = {"paper": 16, "author": 5, "venue": 9, "unlinked": 16}
    assert_fused(make(widths), (dict(reversed(features(widths).items())), EDGES), METHOD)


def test_missing_and_empty_relations_and_types():
    x = features() | {"venue": torch.randn(0, 16)}
    del x["unlinked"]
    assert_fused(make(), (x, {KINDS[1]: EDGES[KINDS[1]], KINDS[3]: EDGES[KINDS[3]][:, :0]}), METHOD)


def test_an_unread_result_leaves_the_same_gradients_missing_or_zero():
    def of_papers(outs, leaves):
        return comparison.first_order(outs[:1], leaves)

    assert_fused(make(), (features(), EDGES), METHOD, of_papers)


def test_second_derivatives():
    assert_fused(make(), (features(), EDGES), METHOD, comparison.second_order)


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("kind", ["author", "unlinked"])
def test_features_that_are_not_finite_run_its_own_code(kind, value):
    x = features()
    x[kind][2, 3] = value
    assert_equal_to_stock(make(), (x, EDGES))
    assert_ran(METHOD, 0)


def test_a_nan_in_the_gradient_spreads_as_in_stock():
    assert_equal_to_stock(make(), (features(), EDGES), comparison.with_bad_gradient(NAN))
    assert_ran(METHOD)


def test_a_node_beyond_its_type_is_read_from_the_next_as_in_stock():
    assert_equal_to_stock(make(), (features(), EDGES | {KINDS[0]: EDGES[KINDS[0]] + 2}))
    assert_ran(METHOD, 0)


def test_relations_out_of_order_run_its_own_code():
    with edgefuse.patch():
        make()(features(), dict(reversed(EDGES.items())))
    assert_ran(METHOD, 0)


def test_a_lazy_layer_takes_the_fast_path_from_its_second_call():
    layer = make(-1)
    x = features()
    with edgefuse.patch():
        layer(x, EDGES)
        assert_ran(METHOD, 0)
        ours = layer(x, EDGES)
        assert_ran(METHOD, 1)
    torch.testing.assert_close(ours, layer(x, EDGES))


@pytest.mark.parametrize("name", ["kqv_lin", "kqv_lin.lins.paper", "k_rel", "out_lin"])
def test_a_hook_on_a_part_takes_effect(name):
    layer = make()
    calls = []
    layer.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    with edgefuse.patch():
        layer(features(), EDGES)
    assert calls == [name]
