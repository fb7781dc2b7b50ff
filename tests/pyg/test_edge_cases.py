"""Stock PyG's answers at the edges, quirks included. Each is asserted of stock too, so drift shows."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import GATConv, GCNConv, GINConv, GraphConv, SAGEConv

import edgefuse
from tests.support import INF, NAN, column, csr, edges, expect

TWO_INTO_ONE, BOTH_WAYS = edges("0>2 1>2"), edges("0>1 1>0")


@pytest.fixture(params=["stock", "patched"], autouse=True)
def mode(request, _clean_state):
    """Under the patch a fast path must have run, unless the test is marked with the reason."""
    with edgefuse.patch() if request.param == "patched" else contextlib.nullcontext():
        yield request.param
    if request.param == "patched":
        marker = request.node.get_closest_marker("steps_aside")
        reasons = [reason for layer in edgefuse.report().layers for reason in layer.fallbacks]
        if marker is None:
            assert edgefuse.report().layers
            assert reasons == []
        else:
            assert any(marker.args[0] in reason for reason in reasons), reasons


def unit(layer):
    for parameter in layer.parameters():
        torch.nn.init.ones_(parameter)
    return layer


def sage(aggr="sum", kind=SAGEConv, **options):
    return unit(kind(1, 1, aggr, root_weight=False, bias=False, **options))


def gcn(**options):
    return unit(GCNConv(1, 1, bias=False, **options))


def weighted(aggr):
    return gcn(normalize=False, aggr=aggr)


def gradient(layer, x, graph):
    return torch.autograd.grad(layer(x, graph).sum(), x)[0]


@pytest.mark.parametrize(
    "graph",
    [TWO_INTO_ONE, pytest.param(csr(TWO_INTO_ONE, 3), marks=pytest.mark.cpu_tensors)],
    ids=["edge_index", "csr"],
)
def test_empty_rows(graph):
    expect(sage("max")(column(-3, -7, 5), graph), [0, 0, -3])
    expect(sage("min")(column(-3, -7, 5), graph), [0, 0, -7])


@pytest.mark.cpu_tensors
def test_tied_maxima():
    expect(gradient(sage("max"), column(4, 4, 1, grad=True), TWO_INTO_ONE), [0.5, 0.5, 0])
    expect(gradient(sage("max"), column(4, 4, 1, grad=True), csr(TWO_INTO_ONE, 3)), [1, 0, 0])
    unsorted = torch.sparse_csr_tensor([0, 0, 0, 2], [1, 0], torch.ones(2), (3, 3), check_invariants=False)
    expect(gradient(sage("max"), column(4, 4, 1, grad=True), unsorted), [0, 1, 0])


@pytest.mark.cpu_tensors
def test_a_sparse_maximum_is_decided_before_rounding():
    x, matrix = (
        column(1.5, 1.4921875, 0).bfloat16().requires_grad_(),
        csr(TWO_INTO_ONE, 3, torch.tensor([1, 1.0078125])),
    )
    expect(gradient(sage("max").bfloat16(), x, matrix.bfloat16()), [0, 1.0078125, 0])


@pytest.mark.cpu_tensors
def test_a_maximum_of_zero_ties_with_the_start():
    expect(gradient(sage("max"), column(0, -2, 1, grad=True), TWO_INTO_ONE), [0.5, 0, 0])
    expect(gradient(sage("max"), column(0, -2, 1, grad=True), csr(TWO_INTO_ONE, 3)), [1, 0, 0])


def test_duplicates():
    graph, x, weight = edges("0>2 0>2 1>2"), column(3, 9, 0), torch.tensor([2.0, 2, 1])
    expect(torch.cat([sage(aggr)(x, graph)[2] for aggr in ("sum", "mean")]), [15, 5])
    expect(
        torch.cat([weighted(aggr)(x, graph, weight)[2] for aggr in ("sum", "mean", "max", "min")]),
        [21, 7, 9, 6],
    )


@pytest.mark.cpu_tensors
def test_weighted_mean():
    for weight, mean in (([3, 0.5], 5.5), ([3.0, 0], 3)):
        expect(weighted("mean")(column(2, 10, 0), TWO_INTO_ONE, torch.tensor(weight))[2], [mean])
        expect(weighted("mean")(column(2, 10, 0), csr(TWO_INTO_ONE, 3, torch.tensor(weight)))[2], [mean])


@pytest.mark.cpu_tensors
def test_where_weights_live():
    x, matrix = column(2, 10, 0), csr(TWO_INTO_ONE, 3, torch.tensor([3, 0.5]))
    for layer in (sage(), GINConv(torch.nn.Identity())):
        expect(layer(x, TWO_INTO_ONE)[2], [12])
        expect(layer(x, matrix)[2], [11])
    expect(weighted("sum")(x, matrix, torch.tensor([7.0, 7]))[2], [11])
    assert torch.equal(gcn()(x, matrix, torch.tensor([7.0, 7])), gcn()(x, matrix))


@pytest.mark.cpu_tensors
def test_a_loop_that_is_already_there():
    graph = edges("0>0 0>1 1>0")
    expect(gcn()(column(1, 5), graph), [3, 3])
    expect(gcn()(column(1, 5), csr(graph, 2)), [2.7079, 2.9082])
    last_kept = gcn()(column(1, 5), edges("0>0 0>0 0>1 1>0"), torch.tensor([9.0, 1, 1, 1]))
    expect(last_kept, [3, 3])


@pytest.mark.cpu_tensors
def test_improved():
    expect(gcn(improved=True)(column(1, 5), BOTH_WAYS, torch.ones(2)), [2.3333, 3.6667])
    expect(gcn(improved=True)(column(1, 5), csr(BOTH_WAYS, 2)), [2.3333, 3.6667])
    expect(gcn(improved=True)(column(1, 5), BOTH_WAYS), [3, 3])
    expect(gcn()(column(1, 5), BOTH_WAYS, torch.ones(2)), [3, 3])


def test_negative_and_zero_degrees():
    expect(gcn()(column(1, 5), BOTH_WAYS, torch.tensor([-3.0, 1])), [NAN, NAN])
    expect(gcn()(column(1, 5), BOTH_WAYS, torch.tensor([-1.0, 1])), [0.5, 0])


def test_unsorted_edges():
    weight = torch.tensor([3, 0.5], requires_grad=True)
    weighted("sum")(column(2, 10, 0), edges("1>2 0>2"), weight).sum().backward()
    expect(weight.grad, [10, 2])


def test_no_edges_and_no_nodes():
    layer, x = sage("mean"), column(1, 2, grad=True)
    out = layer(x, edges())
    out.sum().backward()
    expect(torch.cat([out, x.grad, layer.lin_l.weight.grad]), [0] * 5)
    expect(gcn()(x, edges()), [1, 2])
    for layer in (GCNConv(3, 5), GCNConv(5, 3), SAGEConv(5, 3), GraphConv(3, 5, "max")):
        assert layer(torch.ones(0, layer.in_channels), edges()).shape == (0, layer.out_channels)


def test_bipartite():
    expect(sage()((column(1, 2, 4), None), edges("2>0 1>0"), size=(3, 2)), [6, 0])
    expect(sage()((column(1, 2, 4), None), EdgeIndex(edges("2>0 1>0"), sparse_size=(3, 2))), [6, 0])


def test_strides():
    wide = torch.arange(12.0).view(3, 4).requires_grad_()
    out = GINConv(torch.nn.Identity(), eps=-1)(wide[:, ::2], torch.tensor([[0, 2], [1, 2], [2, 0]]).t())
    out.sum().backward()
    expect(out, [8, 10, 0, 0, 4, 8])
    expect(wide.grad, [1, 0] * 6)


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_nan_and_infinity(aggr):
    for x in (column(NAN, 2, 0, grad=True), column(2, NAN, 0, grad=True)):
        expect(sage(aggr)(x, TWO_INTO_ONE), [0, 0, NAN])
        expect(gradient(sage(aggr), x, TWO_INTO_ONE), [NAN, NAN, 0])
    expect(sage(aggr)(column(-INF, 0), edges("0>1")), [0, -INF])
    expect(weighted(aggr)(column(INF, 0), edges("0>1"), torch.zeros(1)), [0, NAN])


@pytest.mark.steps_aside("NaN and infinity")
@pytest.mark.cpu_tensors
def test_nan_in_a_sparse_maximum():
    expect(gradient(sage("max"), column(2, NAN, 0, grad=True), csr(TWO_INTO_ONE, 3)), [0, 1, 0])


@pytest.mark.steps_aside("node")
@pytest.mark.parametrize(("text", "value"), [("-1>0", "-1"), ("0>-1", "-1"), ("3>0", "3"), ("0>3", "3")])
@pytest.mark.parametrize("make", [gcn, sage])
@pytest.mark.cpu_tensors
def test_bad_indices(make, text, value):
    with pytest.raises((IndexError, RuntimeError, ValueError), match=value):
        make()(column(1, 2, 3), edges(text))


@pytest.mark.steps_aside("float32")
def test_float_indices():
    with pytest.raises(ValueError, match="float32"):
        sage()(column(1, 2, 3), TWO_INTO_ONE.float())


def test_int32_ids_whose_product_overflows():
    out = sage()(torch.arange(60_001.0).view(-1, 1), edges("60000>60000 1>2").int())
    assert (out[2], out[60_000], out.count_nonzero()) == (1, 60_000, 2)


def test_half_precision(mode):
    graph = torch.stack([torch.arange(1000), torch.zeros(1000, dtype=torch.long)])
    if mode == "stock" and graph.is_cuda:
        pytest.skip("stock adds in half precision there")
    expect(sage().bfloat16()(torch.ones(1000, 1, dtype=torch.bfloat16), graph)[0], [1000])


@pytest.mark.parametrize(("aggr", "wanted"), [("sum", [4, 4, 0]), ("mean", [1, 1, 0]), ("max", [0, 2, 0])])
def test_second_derivative(aggr, wanted):
    x = column(2, 3, 0, grad=True)
    (first,) = torch.autograd.grad(sage(aggr)(x, TWO_INTO_ONE).square().sum(), x, create_graph=True)
    expect(torch.autograd.grad(first.sum(), x)[0], wanted)


@pytest.mark.steps_aside("torch.func")
def test_jvp_and_vmap():
    layer, x = sage(), column(2, 3, 0)
    expect(torch.func.jvp(lambda x: layer(x, TWO_INTO_ONE), (x,), (torch.ones(3, 1),))[1], [0, 0, 2])
    expect(torch.vmap(lambda x: layer(x, TWO_INTO_ONE))(torch.stack([x, -x])), [0, 0, 5, 0, 0, -5])


@pytest.mark.parametrize(
    "write",
    [lambda t: t.data, pytest.param(lambda t: t.numpy(), marks=pytest.mark.cpu_tensors)],
    ids=["data", "numpy"],
)
def test_changed_in_place(write):
    fresh, cached, x, weight, graph = gcn(), gcn(cached=True), column(1, 5), torch.ones(2), BOTH_WAYS.clone()
    expect(torch.cat([layer(x, graph, weight) for layer in (fresh, cached)]), [3, 3, 3, 3])
    write(weight)[:] = 3
    expect(torch.cat([layer(x, graph, weight) for layer in (fresh, cached)]), [4, 2, 3, 3])
    expect(fresh(x, graph), [3, 3])
    write(graph)[:] = 0
    expect(torch.cat([layer(x, graph) for layer in (fresh, cached)]), [1, 5, 3, 3])


@pytest.mark.parametrize("weight", [None, [3.0, 3]])
def test_inference_mode_then_training(weight):
    layers, arguments = [gcn(), gcn(aggr="mean")], (BOTH_WAYS, weight and torch.tensor(weight))
    with torch.inference_mode():
        evaluated = [layer(column(1, 5), *arguments) for layer in layers]
    for layer, before, slope in zip(layers, evaluated, (1, 0.5), strict=True):
        x = column(1, 5, grad=True)
        out = layer(x, *arguments)
        out.sum().backward()
        assert torch.equal(out, before)
        expect(x.grad, [slope, slope])


@pytest.mark.cpu_tensors
def test_copies_hold_nothing_of_ours():
    layer, x = gcn(cached=True), column(1, 5)
    names = set(vars(layer))
    layer(x, BOTH_WAYS)
    pickled, saved = pickle.dumps(layer), io.BytesIO()
    torch.save(layer.state_dict(), saved)
    assert b"edgefuse" not in pickled + saved.getvalue()
    assert set(vars(layer)) == names
    for twin in (copy.deepcopy(layer), pickle.loads(pickled)):
        expect(twin(x, edges()), [3, 3])
    edgefuse.unpatch()
    expect(layer(x, edges()), [3, 3])


def test_an_explainers_mask():
    layer, graph, mask = sage(), edges("1>2 0>2"), torch.nn.Parameter(torch.tensor([0.25, 1]))
    set_masks(layer, mask, graph, apply_sigmoid=False)
    out = layer(column(2, 8, 0), graph)
    expect(out[2], [4])
    expect(torch.autograd.grad(out.sum(), mask)[0], [8, 2])
    clear_masks(layer)
    expect(layer(column(2, 8, 0), graph)[2], [10])
    assert all(entry.accelerated for entry in edgefuse.report().layers)


@pytest.mark.steps_aside("hooks")
@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_message_forward_hook,
        lambda layer: layer.register_aggregate_forward_hook,
        lambda layer: layer.register_propagate_forward_hook,
    ],
)
def test_hooks(register):
    layer = sage()
    register(layer)(lambda module, inputs, out: out * 2)
    expect(layer(column(2, 8, 0), TWO_INTO_ONE)[2], [20])


@pytest.mark.parametrize("where", ["", "aggr_module"])
def test_module_hooks(where):
    layer = sage()
    layer.get_submodule(where).register_forward_hook(lambda module, inputs, out: out * 2)
    expect(layer(column(2, 8, 0), TWO_INTO_ONE)[2], [20])


def test_a_hook_on_the_projection_sees_what_it_would():
    layer, seen = SAGEConv(9, 1, "sum"), []
    layer.lin_l.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    layer(torch.ones(3, 9), TWO_INTO_ONE)
    expect(seen[0], [0] * 18 + [2] * 9)


class Doubled(SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def test_a_subclass():
    expect(sage(kind=Doubled)(column(2, 8, 0), TWO_INTO_ONE)[2], [20])


@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_method(on_class, monkeypatch):
    layer = sage()
    monkeypatch.setattr(
        *((SAGEConv, "message", Doubled.message) if on_class else (layer, "message", lambda x_j: 2 * x_j))
    )
    expect(layer(column(2, 8, 0), TWO_INTO_ONE)[2], [20])


def test_batches_and_flow():
    expect(sage()(torch.arange(6.0).view(2, 3, 1), TWO_INTO_ONE), [0, 0, 1, 0, 0, 7])
    expect(sage(flow="target_to_source")(column(1, 5), edges("0>1")), [5, 0])


def test_attention_with_no_edges():
    expect(unit(GATConv(1, 1, bias=False))(column(1, 2), edges()), [1, 2])


def test_returned_attention_lists_the_loops_last():
    layer = GATConv(1, 1, bias=False)
    torch.nn.init.zeros_(layer.lin.weight)
    _, (graph, weights) = layer(column(1, 2, 3), edges("1>1 2>0 0>1"), return_attention_weights=True)
    assert torch.equal(graph, edges("2>0 0>1 0>0 1>1 2>2"))
    expect(weights, [0.5, 0.5, 0.5, 0.5, 1])
