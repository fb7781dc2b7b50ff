import inspect
import json
import sys
import types
import warnings

import pytest
import torch
import torch_geometric
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.nn import APPNP, GATConv, GCNConv, MessagePassing, SAGEConv, to_hetero
from torch_geometric.utils import spmm as imported_early

import edgefuse
from edgefuse.cli.training.model import Net
from edgefuse.pyg import installation
from tests.support import REDUCTIONS, assert_like_stock, csr, only_entry, python, random_edges, torchscript

X, EDGES = torch.randn(20, 6), random_edges(20, 20, 90)
pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")


def is_patched():
    edgefuse.report(reset=True)
    SAGEConv(6, 2)(X, EDGES)
    return bool(edgefuse.report().layers)


def test_patch_and_unpatch_for_models_built_before_and_after():
    before = GCNConv(6, 2)
    edgefuse.patch()
    edgefuse.patch()
    for layer in (before, GCNConv(6, 2)):
        layer(X, edge_index=EDGES)
    assert [entry.accelerated for entry in edgefuse.report().layers] == [True, True]
    edgefuse.unpatch()
    assert not is_patched()


def test_blocks_nest_and_end_on_an_exception():
    with pytest.raises(KeyError), edgefuse.patch():
        with edgefuse.patch(static_graphs=True):
            assert is_patched()
        assert is_patched()
        raise KeyError
    assert not is_patched()


@pytest.mark.parametrize("decorator", [lambda: edgefuse.patch, edgefuse.patch], ids=["bare", "called"])
def test_a_decorator_patches_only_during_the_call(decorator):
    decorated = decorator()(is_patched)
    assert (is_patched(), decorated(), decorated(), is_patched()) == (False, True, True, False)
    assert decorated.__name__ == "is_patched"


def test_a_generator_is_refused_since_its_body_would_run_unpatched():
    with pytest.raises(TypeError, match="with edgefuse.patch"):
        edgefuse.patch(lambda: (yield))
    assert not is_patched()


def test_nothing_is_left_behind(monkeypatch):
    def snapshot():
        homes = [module for name, module in sys.modules.items() if name.startswith("torch_geometric")]
        return [dict(vars(home)) for home in (*homes, MessagePassing, GCNConv, torch.nn.Module)]

    layer, late = GCNConv(6, 2), types.ModuleType("imported_while_patched")
    monkeypatch.setitem(sys.modules, late.__name__, late)
    monkeypatch.setattr(
        installation, "drift", installation.drift.__wrapped__
    )  # as at the first patch of a process
    before = snapshot()
    with edgefuse.patch():
        late.alias = kept = torch_geometric.utils.spmm
        layer(X, EDGES)
    for old, new in zip(before, snapshot(), strict=True):
        assert all(new[name] is old.get(name) for name in new if name != "__warningregistry__")
    assert MessagePassing.propagate.__module__ == MessagePassing.__module__
    assert late.alias is torch_geometric.utils.spmm is not kept
    edgefuse.report(reset=True)
    kept(csr(EDGES, 20), X)
    assert not edgefuse.report().layers


def test_backward_after_the_block_has_ended():
    layer = GCNConv(6, 2)
    with edgefuse.patch():
        out = layer(X, EDGES)
    edgefuse.unpatch()
    weight = layer.lin.weight
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (out, layer(X, EDGES))))


def test_a_pyg_that_has_moved_is_left_alone_with_one_warning(monkeypatch):
    monkeypatch.setattr(installation, "drift", installation.drift.__wrapped__)
    monkeypatch.setattr(GCNConv.forward, "__signature__", inspect.signature(lambda self, x: x), raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        edgefuse.patch()
        edgefuse.patch()
    assert ["GCNConv.forward takes other arguments" in str(warning.message) for warning in caught] == [True]
    assert not is_patched()


class Product(torch.nn.Module):
    def forward(self, matrix, x, reduce):
        return imported_early(matrix, x, reduce)


@pytest.mark.parametrize("reduce", [*REDUCTIONS, "add"])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc], ids=str)
def test_pygs_spmm(layout, reduce):
    x = torch.randint(3, (20, 6)).double().requires_grad_()  # many ties
    matrix = csr(random_edges(20, 9, 90), (20, 9)).double().to_sparse(layout=layout)
    assert assert_like_stock(Product(), (matrix, x, reduce), [x]).name == "torch_geometric.utils.spmm"


def test_pygs_spmm_of_an_edge_index():
    x, matrix = X.clone().requires_grad_(), EdgeIndex(EDGES, sparse_size=(20, 20)).sort_by("row")[0]
    assert_like_stock(Product(), (matrix, x, "mean"), [x])


def test_any_layer_that_calls_spmm_is_accelerated():
    x = X.clone().requires_grad_()
    entry = assert_like_stock(APPNP(K=3, alpha=0.1), (x, csr(EDGES, 20)), [x])
    assert (entry.kind, entry.calls) == ("APPNP", 1)


@pytest.mark.parametrize("layer", [SAGEConv(6, 2), GCNConv(6, 2), GCNConv(6, 2, cached=True)], ids=str)
def test_a_bad_index_in_a_sparse_matrix_raises_where_stock_may_crash(layer):
    matrix = torch.sparse_csr_tensor([0] * 20 + [1], [77], torch.ones(1), (20, 20), check_invariants=False)
    with edgefuse.patch(), pytest.raises(IndexError, match="77"):
        layer(X, matrix)


def test_wrong_arguments_get_stocks_error():
    with (
        edgefuse.patch(),
        pytest.raises(TypeError, match="forward.. got an unexpected keyword argument 'edge_attr'"),
    ):
        GCNConv(6, 2)(X, EDGES, edge_attr=None)


def test_other_devices_run_stock():
    with edgefuse.patch():
        assert SAGEConv(6, 2).to("meta")(X.to("meta"), EDGES.to("meta")).shape == (20, 2)
    assert "x is on meta" in next(iter(only_entry().fallbacks))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, gradients = Net(SAGEConv, 6, 16, 2, dropout=0.5), []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        checkpoint(model, x, EDGES, use_reentrant=reentrant).square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_to_hetero():
    relations = [("a", "to", "b"), ("b", "to", "a")]
    with edgefuse.patch():
        model = to_hetero(torch_geometric.nn.GraphSAGE(6, 4, 2), (["a", "b"], relations))
        assert not edgefuse.report().layers
        arguments = (
            {"a": X, "b": X[:9]},
            dict(zip(relations, (random_edges(20, 9, 50), random_edges(9, 20, 50)), strict=True)),
        )
        ours = model(*arguments)
    torch.testing.assert_close(ours, model(*arguments))
    assert [entry.accelerated for entry in edgefuse.report().layers] == [True] * 4


class Pair(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.conv = kind(6, 3)

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor):
        return self.conv(x, edge_index).relu()


TRACERS = {
    "strict export": lambda model: torch.export.export(model, (X, EDGES), strict=True).module(),
    "script": lambda model: torchscript().script(model),
    "trace": lambda model: torchscript().trace(model, (X, EDGES), check_trace=False),
    "export": lambda model: torch.export.export(model, (X, EDGES)).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GATConv])
def test_tracers_see_stock_code(kind, tracer):
    model, other = Pair(kind).eval(), (torch.randn(20, 6), random_edges(20, 20, 90, seed=5))

    def outcome():
        torch.compiler.reset()
        try:
            return tracer(model)(*other)
        except RuntimeError as error:  # stock cannot script GATConv here, and older compilers refuse more
            assert kind is not SAGEConv
            return type(error)

    stock = outcome()
    with edgefuse.patch():
        ours = outcome()
    assert ours is stock or torch.allclose(ours, model(*other), atol=1e-6)
    assert not any(entry.accelerated for entry in edgefuse.report().layers)


def test_the_report_names_layers_schedules_and_reasons():
    model = Net(GCNConv, 6, 4, 2, dropout=0)
    model.conv2 = SAGEConv(4, 2, aggr="median")
    with edgefuse.patch():
        for _ in range(2):
            model(X, EDGES).sum().backward()
    report = edgefuse.report(reset=True)
    fast, slow = json.loads(json.dumps(report.to_dict()))["layers"]
    assert (fast["name"], fast["kind"], fast["accelerated"], fast["calls"]) == (
        "Net.conv1",
        "GCNConv(6, 4)",
        True,
        2,
    )
    assert [kernel["op"] for kernel in fast["kernels"]] == ["normalised sum", "normalised sum, gradient of x"]
    assert (slow["accelerated"], slow["fallbacks"]) == (
        False,
        {"there is no kernel for MedianAggregation": 2},
    )
    for part in (
        "1 of 2 accelerated",
        fast["kernels"][0]["schedule"],
        "fell back, 2 calls: there is no kernel",
    ):
        assert part in str(report)
    assert edgefuse.report().layers == ()


SCRIPTED_TWICE = """
import contextlib, sys, torch, edgefuse
from torch_geometric.nn import APPNP, GCNConv

x, edge_index = torch.randn(5, 3), torch.randint(5, (2, 9))
for side, layer in zip(sys.argv[1:], (GCNConv(3, 3), APPNP(2, 0.1)), strict=True):
    with edgefuse.patch() if side == "patched" else contextlib.nullcontext():
        torch.testing.assert_close(torch.jit.script(layer)(x, edge_index), layer(x, edge_index))
"""


@pytest.mark.parametrize("sides", [("stock", "patched"), ("patched", "stock")])
@pytest.mark.slow
def test_layers_can_be_scripted_on_both_sides_of_the_patch(sides):
    """In a new process, since TorchScript compiles a function's overloads only once."""
    torchscript()
    run = python("-c", SCRIPTED_TWICE, *sides)
    assert run.returncode == 0, run.stderr
