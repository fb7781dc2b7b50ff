"""Other people's replacements of torch's and PyG's functions take effect under the patch, and outlive it."""

import functools
import types

import pytest
import torch
import torch_geometric.utils
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch_geometric.data import Data
from torch_geometric.nn import (
    EdgeConv,
    GATConv,
    GATv2Conv,
    GCNConv,
    GENConv,
    Linear,
    MessagePassing,
    SAGEConv,
    Sequential,
    SGConv,
)
from torch_geometric.nn.aggr import base as aggregations
from torch_geometric.nn.conv import gat_conv, gcn_conv

import edgefuse
from edgefuse.distributed import shard
from tests.support import only_entry, outputs_and_gradients, python, random_edges

X, EDGES = torch.randn(20, 6, dtype=torch.float64, requires_grad=True), random_edges(20, 20, 90)
LINEAR, DROPOUT, SCATTER = functional.linear, functional.dropout, aggregations.scatter


@functools.wraps(LINEAR)
def quantised(x, weight, bias=None):
    return LINEAR(x, weight + ((weight * 4).round() / 4 - weight).detach(), bias)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def wrapped(owner, name):
    """A replacement that calls the original, and that must not be applied twice."""
    return owner, name, doubled(getattr(owner, name))


def edge_conv():
    return EdgeConv(nn.Sequential(nn.Linear(12, 9), nn.ReLU()), "sum")


def gat():
    return GATConv(6, 4, 2, dropout=0.5)


OTHER_F = types.SimpleNamespace(dropout=DROPOUT, leaky_relu=lambda x, slope: x.tanh())
REPLACEMENTS = {
    "linear in GCN": (lambda: GCNConv(6, 9), functional, "linear", quantised),
    "linear in SAGE": (lambda: SAGEConv(6, 3), functional, "linear", quantised),
    "linear in GAT": (gat, functional, "linear", quantised),
    "dropout": (gat, functional, "dropout", lambda x, p, training: DROPOUT(x, p, True)),
    "activation": (lambda: GATv2Conv(6, 4), functional, "leaky_relu", lambda x, slope: x.tanh()),
    "one activation by another": (gat, functional, "leaky_relu", functional.elu),
    "the module's F": (gat, gat_conv, "F", OTHER_F),
    "scatter": (lambda: SAGEConv(6, 3), aggregations, "scatter", lambda *given: 2 * SCATTER(*given)),
    "a wrapper round F.relu": (edge_conv, *wrapped(functional, "relu")),
    "a wrapper round F.leaky_relu": (gat, *wrapped(functional, "leaky_relu")),
    "a wrapper round Tensor.relu": (lambda: GENConv(6, 6, norm="layer"), *wrapped(torch.Tensor, "relu")),
    "Tensor.exp in a softmax": (gat, torch.Tensor, "exp", lambda x: torch.exp(2 * x)),
    "Aggregation.reduce": (lambda: GCNConv(6, 9), *wrapped(aggregations.Aggregation, "reduce")),
    "Linear.__call__": (lambda: GCNConv(6, 9), *wrapped(Linear, "__call__")),
    "self loops in gcn_norm": (
        lambda: GCNConv(6, 9),
        *(gcn_conv, "add_remaining_self_loops", torch_geometric.utils.add_self_loops),
    ),
    "a remembered gcn_norm": (lambda: SGConv(6, 9), *wrapped(gcn_conv, "scatter")),
}


def run(layer):
    return outputs_and_gradients(layer, (X, EDGES), [X])


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replaced_function_is_called(name, monkeypatch):
    make, *replacement = REPLACEMENTS[name]
    layer = make().double().eval()
    with edgefuse.patch():
        before = run(layer)
        monkeypatch.setattr(*replacement)
        ours = run(layer)
    torch.testing.assert_close(ours, run(layer))
    assert not torch.allclose(ours[0], before[0])


@pytest.mark.parametrize("name", ["linear in GCN", "activation"])
def test_a_compiled_layer_notices_a_later_replacement(name, monkeypatch):
    make, *replacement = REPLACEMENTS[name]
    layer = make().double().eval()
    torch.compiler.reset()
    compiled = torch.compile(lambda: layer(X, EDGES), backend="eager")
    with edgefuse.patch():
        compiled()
        monkeypatch.setattr(*replacement)
        ours = compiled()
    torch.testing.assert_close(ours, layer(X, EDGES))


def test_a_wrapper_is_applied_once_in_a_plan_and_in_a_job(monkeypatch):
    monkeypatch.setattr(*wrapped(functional, "relu"))
    model, x = (
        Sequential("x, edges", [(GCNConv(6, 4), "x, edges -> x"), nn.ReLU()]).eval(),
        X.detach().float(),
    )
    expected = model(x, EDGES).detach()
    torch.testing.assert_close(edgefuse.freeze(model, x, EDGES)(x), expected)
    with shard(Data(x, EDGES), model, torch.optim.SGD(model.parameters(), lr=0.0)) as job:
        torch.testing.assert_close(job.evaluate(lambda data: model(data.x, data.edge_index)), expected)


class Quantising(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.leaky_relu:
            return args[0].tanh()
        return (quantised if function is LINEAR else function)(*args, **kwargs or {})


def test_a_function_mode_sees_stocks_calls():
    layer = gat().double().eval()
    with Quantising():
        stock = run(layer)
        with edgefuse.patch():
            torch.testing.assert_close(run(layer), stock)


@pytest.mark.parametrize("name", ["__call__", "_index_select_safe"])
def test_a_wrapper_made_during_a_patch_outlives_it_and_the_next(name):
    layer, original = GATConv(6, 4).double(), vars(MessagePassing).get(name)
    with edgefuse.patch():
        ours = getattr(MessagePassing, name)
        setattr(MessagePassing, name, theirs := doubled(ours))
    try:
        assert vars(MessagePassing)[name] is theirs
        stock = run(layer)
        assert not edgefuse.report().layers
        with edgefuse.patch():
            torch.testing.assert_close(run(layer), stock)
        assert only_entry().accelerated
        assert vars(MessagePassing)[name] is theirs
    finally:
        setattr(MessagePassing, name, ours)  # as they would undo it
        with edgefuse.patch():
            pass
    assert vars(MessagePassing).get(name) is original


@pytest.mark.parametrize("owner", [MessagePassing, torch.nn.Module])
def test_a_wrapper_made_before_the_patch_is_called(owner, monkeypatch):
    layer = GCNConv(6, 4).double()
    monkeypatch.setattr(owner, "__call__", doubled(torch.nn.Module.__call__))
    stock = run(layer)
    with edgefuse.patch():
        torch.testing.assert_close(run(layer), stock)


def test_a_replaced_spmm_is_left_in_place(monkeypatch):
    monkeypatch.setattr(torch_geometric.utils, "spmm", theirs := doubled(torch_geometric.utils.spmm))
    with edgefuse.patch():
        assert torch_geometric.utils.spmm is theirs


def test_a_hook_on_dropout_outlives_the_patch(monkeypatch):
    with edgefuse.patch():
        monkeypatch.setitem(vars(torch._VF), "dropout", doubled(torch._VF.dropout))
    assert functional.dropout(torch.ones(1 << 15), 0.5).max() == 4
    assert not edgefuse.report().layers
    monkeypatch.undo()
    with edgefuse.patch():
        pass
    assert "dropout" not in vars(torch._VF)


def test_a_saved_function_whose_name_now_holds_another_of_torchs(monkeypatch):
    relu, x, loops = (
        torch.nn.functional.relu,
        torch.randn(9, 20),
        edgefuse.Graph(torch.arange(9).repeat(2, 1)),
    )
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.silu)
    out = edgefuse.propagate(loops, lambda rows, *_: relu(rows) + 2 * torch.nn.functional.relu(rows), x)
    torch.testing.assert_close(out, x.relu() + 2 * x * x.sigmoid())


def test_a_wrapper_from_before_our_import_runs_once_after_gc_freeze():
    script = """
import gc, torch
relu = torch.nn.functional.relu
torch.nn.functional.relu = lambda x, inplace=False: relu(x, inplace) * 2
gc.freeze()
import edgefuse
loops = edgefuse.Graph(torch.arange(9).repeat(2, 1))
print(edgefuse.propagate(loops, lambda rows, *_: torch.nn.functional.relu(rows), torch.ones(9, 20)).max().item())
"""
    run = python("-c", script)
    assert run.stdout.strip() == "2.0", run.stderr
