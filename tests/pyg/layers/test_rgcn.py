"""The fast paths of RGCNConv and FastRGCNConv against the installed PyG, and against float64."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import torch_geometric
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import FastRGCNConv, RGCNConv
from torch_geometric.nn.conv import rgcn_conv

import edgefuse
from tests.pyg.typed import comparison
from tests.pyg.typed.comparison import assert_equal_to_stock, assert_fused, assert_ran, results
from tests.support import INF, NAN, assert_as_accurate_under_autocast, random_edges, torchscript

pytestmark = pytest.mark.cpu_kernels

N = 40
E = 500
R = 5
EDGES = random_edges(N, N, E)
TYPES = torch.tensor([0, 1, 1, 4, 3])[torch.arange(E) * 7 % 11 % 5]  # relation 2 has no edge
METHOD = "one product by type"
KINDS = pytest.mark.parametrize("kind", [RGCNConv, FastRGCNConv])
WEIGHTS = {"full": {}, "bases": {"num_bases": 3}, "blocks": {"num_blocks": 2}}


def make(kind, inputs=12, outputs=20, **options):
    layer = kind(inputs, outputs, R, **options)
    if layer.bias is not None:
        nn.init.normal_(layer.bias)
    return layer


@KINDS
@pytest.mark.parametrize("aggr", ["mean", "add"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_each_kind_of_weight(kind, weights, aggr):
    assert_fused(make(kind, aggr=aggr, **WEIGHTS[weights]), (torch.randn(N, 12), EDGES, TYPES), METHOD)


@pytest.mark.parametrize(
    "options",
    [
        {"aggr": "max"},
        {"aggr": "min", "num_blocks": 2},
        {"root_weight": False},
        {"root_weight": False, "bias": False},
        {"flow": "target_to_source"},
        {"is_sorted": True},
    ],
    ids=str,
)
def test_options(options):
    assert_fused(make(RGCNConv, **options), (torch.randn(N, 12), EDGES, TYPES), METHOD)


@pytest.mark.parametrize(("inputs", "outputs", "blocks"), [(1, 1, None), (300, 150, None), (15, 10, 5)])
def test_widths(inputs, outputs, blocks):
    layer = make(RGCNConv, inputs, outputs, num_blocks=blocks)
    assert_fused(layer, (torch.randn(N, 2 * inputs)[:, ::2], EDGES, TYPES), METHOD)


@KINDS
def test_bipartite(kind):
    features = (torch.randn(N, 12), torch.randn(9, 7))
    assert_fused(make(kind, (12, 7)), (features, random_edges(N, 9, E), TYPES), METHOD)


@KINDS
@pytest.mark.parametrize("weights", ["full", "bases"])
@pytest.mark.parametrize("x", [None, torch.arange(N).flip(0) // 2, (None, torch.arange(N) % 7)], ids=type)
def test_node_ids_in_place_of_features(kind, weights, x):
    assert_fused(make(kind, N, **WEIGHTS[weights]), (x, EDGES, TYPES), METHOD)


def test_long_relations_and_threads_change_no_bit():
    edge_type = (torch.arange(30_000) % 16 - 11).clamp(min=0)
    arguments = (torch.randn(4000, 12), torch.randint(4000, (2, 30_000)), edge_type)
    layer = make(RGCNConv, root_weight=False, bias=False)
    assert_fused(layer, arguments, METHOD)
    runs = []
    with edgefuse.patch():
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            runs.append(results(layer, arguments))
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


class Twice(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, edge_type):
        return self.conv(self.conv(x, edge_index, edge_type).tanh(), edge_index, edge_type)


@KINDS
@pytest.mark.parametrize("weights", WEIGHTS)
def test_second_derivatives_of_a_layer_that_is_used_twice(kind, weights):
    model = Twice(make(kind, 12, 12, **WEIGHTS[weights]))
    assert_fused(model, (torch.randn(N, 12), EDGES, TYPES), METHOD, comparison.second_order)


def test_second_derivatives_with_frozen_weights_or_without_features():
    frozen = make(RGCNConv).requires_grad_(False)
    assert_fused(frozen, (torch.randn(N, 12), EDGES, TYPES), METHOD, comparison.second_order)
    assert_fused(make(RGCNConv, N, num_bases=3), (None, EDGES, TYPES), METHOD, comparison.second_order)


@KINDS
@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("place", ["x", "an unused relation", "the gradient", "the gradient of ids"])
def test_nan_and_infinity_spread_as_in_stock(kind, value, place):
    has_ids = place == "the gradient of ids"
    layer = make(kind, N, num_bases=3) if has_ids else make(kind)
    x = torch.randn(N, 12)
    x[3, 2] = value if place == "x" else 0
    layer.weight.data[2, 1, 1] = value if place == "an unused relation" else 0
    differentiate = comparison.with_bad_gradient(value) if "gradient" in place else comparison.first_order
    assert_equal_to_stock(layer, (None if has_ids else x, EDGES, TYPES), differentiate)
    assert_ran(METHOD, int("gradient" in place))


@KINDS
@pytest.mark.parametrize("bad", [-1, R])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_type_out_of_range_is_an_error_or_not_as_in_stock(kind, weights, bad):
    arguments = (torch.randn(N, 12), EDGES, torch.where(torch.arange(E) == 7, bad, TYPES))
    layer = make(kind, aggr="add", **WEIGHTS[weights])
    is_ignored = weights == "blocks" and kind is RGCNConv
    is_wrapped = bad < 0 and kind is FastRGCNConv
    (assert_equal_to_stock if is_ignored or is_wrapped else comparison.assert_same_error)(layer, arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.randn(N - 2, 12), EDGES, TYPES),
        (torch.randn(N, 11), EDGES, TYPES),
        (torch.randn(N, 12), EDGES, TYPES[1:]),
        (torch.randn(N, 12), EDGES, None),
        (torch.arange(N), EDGES, TYPES),
    ],
    ids=["node", "width", "length", "no types", "id"],
)
def test_bad_arguments_get_stocks_error(arguments):
    comparison.assert_same_error(make(RGCNConv), arguments)


def test_no_edges_and_negative_ids_run_its_own_code():
    assert_equal_to_stock(make(RGCNConv), (torch.randn(N, 12), EDGES[:, :0], TYPES[:0]))
    assert_equal_to_stock(make(RGCNConv, N), (torch.arange(N) - 3, EDGES, TYPES))


def test_edges_and_features_may_change_in_place():
    layer = make(RGCNConv, root_weight=False)
    gradients = []
    for context in (contextlib.nullcontext, edgefuse.patch):
        edge_type = TYPES.clone()
        x = torch.linspace(-1, 1, N * 12).view(N, 12)
        with context():
            first = layer(x, EDGES, edge_type)
            edge_type.numpy()[:100] = 2
            second = layer(x, EDGES, edge_type)
            x.zero_()
            gradients.append(torch.autograd.grad((first * second).sum(), layer.weight))
    torch.testing.assert_close(*gradients)
    assert_ran(METHOD)


@pytest.fixture
def with_pyg_lib(monkeypatch):
    """The real one if it is installed, and otherwise its product in plain torch."""

    def segment_matmul(x, pointers, weight):
        return torch.cat(
            [part @ each for part, each in zip(x.split(pointers.diff().tolist()), weight, strict=True)]
        )

    if not torch_geometric.typing.WITH_SEGMM:
        monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
        monkeypatch.setattr(
            rgcn_conv, "pyg_lib", SimpleNamespace(ops=SimpleNamespace(segment_matmul=segment_matmul))
        )


@pytest.mark.usefixtures("with_pyg_lib")
@pytest.mark.parametrize(("relations", "choice"), [(R, None), (R, True), (400, None), (400, False)])
def test_with_pyg_lib_the_mean_may_be_over_all_relations(relations, choice, monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", choice)
    assert_fused(RGCNConv(12, 20, relations), (torch.randn(N, 12), EDGES, TYPES), METHOD)
    assert comparison.entries()[0].method.endswith("pyg-lib") == (relations > R if choice is None else choice)


def test_autocast_keeps_stocks_types_and_accuracy():
    entry = assert_as_accurate_under_autocast(make(RGCNConv, num_bases=3), torch.randn(N, 12), EDGES, TYPES)
    assert entry.method.startswith(METHOD)


@KINDS
def test_float64_and_the_reference_back_end_run_its_own_code(kind, monkeypatch):
    arguments = (torch.randn(N, 12), EDGES, TYPES)
    assert_equal_to_stock(make(kind), arguments, dtype=torch.float64)
    assert_ran(METHOD, 0)
    monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")
    assert_equal_to_stock(make(kind), arguments)
    assert_ran(METHOD, 0)


def test_checkpoints_batched_gradients_and_inference_mode():
    layer = make(RGCNConv)
    x = torch.randn(N, 12, requires_grad=True)
    seeds = torch.randn(3, N, 20)

    def run():
        with torch.inference_mode():
            inferred = layer(x, EDGES, TYPES)
        recomputed = checkpoint(layer, x, EDGES, TYPES, use_reentrant=False)
        batched = torch.autograd.grad(layer(x, EDGES, TYPES), [x, layer.weight], seeds, is_grads_batched=True)
        return inferred, batched, torch.autograd.grad(recomputed, [x, layer.weight], seeds[0])

    torch.testing.assert_close(edgefuse.patch(run)(), run())
    assert_ran(METHOD)


def test_a_layer_that_has_run_can_be_scripted():
    layer = make(RGCNConv)
    arguments = (torch.randn(N, 12), EDGES, TYPES)
    with edgefuse.patch():
        out = layer(*arguments)
    assert_ran(METHOD)
    torch.testing.assert_close(torchscript().script(layer)(*arguments), out)


def test_it_compiles_as_stock():
    layer = make(FastRGCNConv)
    arguments = (torch.randn(N, 12), EDGES, TYPES)
    with edgefuse.patch():
        out = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="eager")(*arguments)
    torch.compiler.reset()
    torch.testing.assert_close(out, layer(*arguments))
