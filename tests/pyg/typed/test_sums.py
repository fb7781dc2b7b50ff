"""`to_hetero` and HeteroConv, whose relations into one type of node are computed together."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch_geometric.nn import GATConv, GraphConv, HeteroConv, Linear, MeanAggregation, SAGEConv, to_hetero

import edgefuse
from edgefuse.backends.cpu import products, typed_products
from edgefuse.ir.break_even import BreakEven
from edgefuse.pyg.typed import terms
from edgefuse.runtime import matmul
from tests.pyg.typed import comparison
from tests.pyg.typed.comparison import assert_equal_to_stock, assert_fused, assert_ran
from tests.support import INF, NAN, random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.filterwarnings("ignore:There exist node types")]

NODES = {"a": 60, "b": 25, "c": 9}
KINDS = [
    (source, f"r{at}", target)
    for at, (source, target) in enumerate(["aa", "ba", "ca", "ba", "aa", "ab", "cb"])
]
KINDS.append(("a", "only", "c"))
JOINED = len(KINDS) - 1
COUNTS = [400, 30, 0, 30, 30, 30, 400, 30]
EDGES = {
    kind: random_edges(NODES[kind[0]], NODES[kind[2]], count, seed)
    for seed, (kind, count) in enumerate(zip(KINDS, COUNTS, strict=True))
}
METHOD = "one sum for the"


def features(widths=(12, 12, 12)):
    return {
        kind: torch.randn(count, width) for (kind, count), width in zip(NODES.items(), widths, strict=True)
    }


class Net(nn.Module):
    def __init__(self, *convs):
        super().__init__()
        self.convs = nn.ModuleList(convs)

    def forward(self, x, edge_index):
        for conv in self.convs:
            x = conv(x, edge_index).tanh()
        return x


def converted(*convs, aggr="sum"):
    return to_hetero(Net(*convs), (list(NODES), KINDS), aggr)


def wrapped(conv, aggr="sum"):
    return HeteroConv({kind: copy.deepcopy(conv) for kind in KINDS}, aggr).apply(reset)


def reset(module):
    getattr(module, "reset_parameters", int)()


WRAPPERS = pytest.mark.parametrize("wrap", [converted, wrapped])


@pytest.fixture(params=["small", "mixed", "large"])
def sizes(request, monkeypatch):
    """In the mixed case, the relations of 400 edges count as large."""
    steps = {"small": 1 << 30, "mixed": 2000, "large": 0}[request.param]
    monkeypatch.setattr(terms, "PLAIN_SUM", BreakEven(0, steps))


@pytest.mark.usefixtures("sizes")
@WRAPPERS
@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_sums_and_means_over_relations(wrap, aggr):
    assert_fused(wrap(SAGEConv(12, 20), aggr=aggr), (features(), EDGES), METHOD, count=JOINED)


@pytest.mark.usefixtures("sizes")
@pytest.mark.parametrize(
    "conv",
    [SAGEConv(12, 5, root_weight=False), SAGEConv(12, 20, "max", bias=False), GraphConv(12, 20)],
    ids=["no root", "max", "GraphConv"],
)
def test_layers(conv):
    assert_fused(converted(conv), (features(), EDGES), METHOD, count=JOINED)


@pytest.mark.usefixtures("sizes")
def test_lazy_layers_on_types_of_different_widths():
    x = features((40, 12, 3))
    models = []
    for context in (contextlib.nullcontext, edgefuse.patch):
        torch.manual_seed(0)
        with context():
            models.append(converted(SAGEConv((-1, -1), 12), SAGEConv((-1, -1), 20)))
            models[-1](x, EDGES)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert_fused(models[1], (x, EDGES), METHOD, count=2 * JOINED)


def test_a_hundred_relations_take_one_product(monkeypatch):
    kinds = [("a", f"r{at}", "a") for at in range(100)]
    model = HeteroConv({kind: SAGEConv(12, 20) for kind in kinds})
    edges = {kind: random_edges(60, 60, 20, seed) for seed, kind in enumerate(kinds)}
    multiply = typed_products.multiply
    calls = []
    monkeypatch.setattr(typed_products, "multiply", lambda *given: calls.append(1) or multiply(*given))
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    x = features()
    with edgefuse.patch():
        out = model(x, edge_index_dict=edges)
    torch.testing.assert_close(out, model(x, edges))
    assert len(calls) == 1
    assert_ran(METHOD, 100)


@pytest.mark.usefixtures("sizes")
@WRAPPERS
def test_each_type_has_a_backward_of_its_own_and_no_two_gradients_share_memory(wrap):
    def one_by_one(outs, leaves):
        for out in outs[:2]:
            out.backward(comparison.seed_for(out))
        return [None if each.grad is None else each.grad.mul_(2) for each in leaves]

    assert_fused(wrap(SAGEConv(12, 20)), (features(), EDGES), METHOD, one_by_one, JOINED)


class TestRelationsFromOneType:
    """Two of them lead from the wide type "a" to different types, and project it before they sum it."""

    FROM_A = (("a", "r0", "a"), ("a", "r5", "b"), ("b", "r1", "a"))

    @pytest.fixture(autouse=True)
    def _large(self, monkeypatch):
        monkeypatch.setattr(terms, "PLAIN_SUM", BreakEven(0, 0))
        monkeypatch.setattr(matmul, "MIN_ROWS", 32)
        monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 0)
        self.model = HeteroConv(
            {
                kind: SAGEConv((200 if kind[0] == "a" else 4, 200 if kind[2] == "a" else 4), 4)
                for kind in self.FROM_A
            }
        )
        self.given = (
            features((200, 4, 4)),
            {kind: random_edges(NODES[kind[0]], NODES[kind[2]], 900) for kind in self.FROM_A},
        )

    def test_share_one_pass(self, monkeypatch):
        multiply = products.multiply
        shares = []
        monkeypatch.setattr(
            products, "multiply", lambda *given: shares.append(len(given[1])) or multiply(*given)
        )
        with edgefuse.patch(), torch.no_grad():
            self.model(*self.given)
        assert shares == [2, 1]  # and then the root
        assert_ran("one product with the other relations", 1)

    @pytest.mark.parametrize("order", [comparison.first_order, comparison.second_order])
    def test_are_as_accurate_as_stock(self, order):
        assert_fused(self.model, self.given, "one ", order, 3)

    def test_leave_the_weights_of_an_unread_type_unreached(self):
        reached = []
        self.model.convs[self.FROM_A[0]].lin_l.weight.register_hook(reached.append)
        with edgefuse.patch():
            out = self.model(*self.given)
            self.given[0]["a"].zero_()  # which stock does not save for the type that is read
            out["b"].sum().backward()
        assert not reached
        assert self.model.convs[self.FROM_A[1]].lin_l.weight.grad.any()

    def test_spread_a_nan_as_stock_does(self):
        self.given[0]["a"][3, 0] = NAN
        assert_equal_to_stock(self.model, self.given)


@pytest.mark.usefixtures("sizes")
def test_second_derivatives():
    assert_fused(converted(SAGEConv(12, 20)), (features(), EDGES), METHOD, comparison.second_order, JOINED)


@pytest.mark.usefixtures("sizes")
@pytest.mark.parametrize("value", [NAN, INF])
def test_features_that_are_not_finite_spread_as_in_stock(value):
    x = features()
    x["a"][3, 2] = value
    assert_equal_to_stock(wrapped(SAGEConv(12, 20)), (x, EDGES))


def test_a_nan_in_the_gradient_spreads_as_in_stock():
    assert_equal_to_stock(wrapped(SAGEConv(12, 20)), (features(), EDGES), comparison.with_bad_gradient(NAN))
    assert_ran(METHOD, JOINED)


@WRAPPERS
@pytest.mark.parametrize("node", [-1, NODES["b"]])
def test_a_bad_node_gets_stocks_error(wrap, node):
    edges = copy.deepcopy(EDGES)
    edges[KINDS[1]][0, 4] = node
    comparison.assert_same_error(wrap(SAGEConv(12, 20)), (features(), edges))


def test_other_layers_keep_their_calls_and_their_random_draws():
    convs = {kind: SAGEConv(12, 20) for kind in KINDS}
    convs |= {kind: GATConv((12, 12), 20, add_self_loops=False, dropout=0.5) for kind in KINDS[3:5]}
    convs[KINDS[5]] = SAGEConv(12, 20, normalize=True)
    model = HeteroConv(convs, "mean")
    x = features()
    torch.manual_seed(1)
    stock = model(x, EDGES)
    torch.manual_seed(1)
    with edgefuse.patch():
        torch.testing.assert_close(model(x, EDGES), stock)
    assert_ran(METHOD, 3)


@WRAPPERS
@pytest.mark.parametrize("place", ["model", "layer", "Linear", "message"])
def test_hooks_take_effect(wrap, place):
    model = wrap(SAGEConv(12, 20))
    layer = next(each for each in model.modules() if isinstance(each, SAGEConv))
    register = {
        "model": model.register_forward_hook,
        "layer": layer.register_forward_hook,
        "Linear": layer.lin_r.register_forward_hook,
        "message": layer.register_message_forward_hook,
    }[place]
    register(lambda _, __, out: {key: 2 * each for key, each in out.items()} if place == "model" else 2 * out)
    x = features()
    with edgefuse.patch():
        ours = model(x, EDGES)
    torch.testing.assert_close(ours, model(x, EDGES))
    assert_ran(METHOD, 0 if place == "model" else JOINED - 1)


@pytest.mark.parametrize(
    ("owner", "name"), [(Linear, "forward"), (MeanAggregation, "forward"), (SAGEConv, "message")]
)
@pytest.mark.parametrize("is_of_class", [False, True])
def test_replaced_methods_take_effect(owner, name, is_of_class, monkeypatch):
    model = wrapped(SAGEConv(12, 20))
    holder = owner if is_of_class else next(each for each in model.modules() if type(each) is owner)
    stock = getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *args, **kwargs: 2 * stock(*args, **kwargs))
    x = features()
    with edgefuse.patch():
        ours = model(x, EDGES)
    torch.testing.assert_close(ours, model(x, EDGES))
    assert_ran(METHOD, 0 if is_of_class else JOINED - 1)


@pytest.mark.parametrize("aggr", ["max", "cat", None])
def test_other_groupings_run_layer_by_layer(aggr):
    assert_equal_to_stock(wrapped(SAGEConv(12, 20), aggr), (features(), EDGES))
    assert_ran(METHOD, 0)


def test_the_module_stays_as_it_is_and_its_edits_take_effect():
    model = converted(SAGEConv(12, 20))
    x = features()
    with edgefuse.patch():
        model(x, EDGES)
        assert b"edgefuse" not in pickle.dumps(model)
        model.convs[0]["a__r0__a"] = SAGEConv(12, 20)
        for node in model.graph.nodes:
            node.target = "relu" if node.target == "tanh" else node.target
        before = model(x, EDGES)
        model.recompile()
        after = model(x, EDGES)
    torch.testing.assert_close(after, model(x, EDGES))
    torch.testing.assert_close(before["a"].relu(), after["a"].tanh())


@pytest.mark.parametrize("is_converted", [False, True])
def test_it_compiles_layer_by_layer(is_converted):
    kinds = [KINDS[0], KINDS[4]]
    model = HeteroConv({kind: SAGEConv(12, 20) for kind in kinds})
    model = to_hetero(Net(SAGEConv(12, 20)), (["a"], kinds)) if is_converted else model
    x = features()
    with edgefuse.patch():
        out = torch.compile(model, fullgraph=True, backend="eager")(x, EDGES)
    torch.compiler.reset()
    torch.testing.assert_close(out, model(x, EDGES))


@pytest.mark.usefixtures("small_stages")
def test_only_the_rows_and_the_types_that_are_read(monkeypatch):
    monkeypatch.setattr(terms, "PLAIN_SUM", BreakEven(0, 0))
    model = converted(SAGEConv(12, 12), SAGEConv(12, 20))
    x = features()

    def step():
        out = model(x, EDGES)["a"][torch.arange(52, 60)]
        return out + 0, torch.autograd.grad(out.square().sum(), list(model.parameters()), allow_unused=True)

    stock = step()
    with edgefuse.patch():
        for _ in range(3):
            torch.testing.assert_close(step(), stock)
    last = [entry for entry in comparison.entries() if "convs.1" in entry.name]
    assert [entry.method.endswith("for the rows that are read") for entry in last] == [True] * len(KINDS)
