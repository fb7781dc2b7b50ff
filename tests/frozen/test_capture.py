import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric import nn as g
from torch_geometric.data import Data

import edgefuse
from benchmarks.workloads import edge_mlps, links
from tests.frozen.models import BATCH, EDGES, NODES, WIDTH, Composed, Gated, layer, mixed, ready
from tests.support import csr

W, WEIGHT = WIDTH, torch.linspace(0.1, 2, EDGES.shape[1])
ATTRIBUTES = torch.linspace(-1, 1, 3 * EDGES.shape[1]).view(-1, 3)


def function(body, **modules):
    return lambda: Composed(body, **copy.deepcopy(modules))


def in_place(self, x, edges):
    h = self.conv(x, edges)
    view = h[:, 2:5]
    h += x
    h[:, :3].relu_()
    out = torch.zeros(NODES, 20)
    out[:, 4:7] = view
    out[:, 8:] += functional.elu(h, inplace=True)
    return out


def assigning(self, x, edges):
    h = x * 2
    h[:, :3], h[:, 3] = 0, x[:, 0].sum()
    h[:, 4].zero_()
    h[BATCH == 1] = 7
    h[torch.tensor([5, 0, -1])] = x[:3].tanh()
    h[torch.tensor([8, 9])] = torch.arange(2.0 * W).view(2, W)
    h[BATCH == 9] = x[BATCH == 9]
    return h * ((x > 0) & ~(x > 1) | (x < -1))


def with_edges(conv, edges, *more):
    return function(lambda self, x, _: self.conv(x, edges, *more), conv=conv)


def per_head(self, x, edges):
    stacked = self.lin(torch.stack([x, x.relu()], 1)).flatten(1), self.lin(torch.stack([x, -x])).amax(0)
    return torch.cat([*stacked, self.head(x.view(NODES, 3, 4)).softmax(1).flatten(1)], 1)


POINTERS = torch.tensor([0, 5, 5, NODES])
MODELS = {
    "assignments": function(assigning),
    "linear on each head": function(per_head, lin=nn.Linear(W, 5), head=nn.Linear(4, 2)),
    "joined rows": function(lambda self, x, e: torch.cat([x[:1], torch.ones(2, W), x.relu(), x[3:9]])),
    "last nodes have no edges": with_edges(g.ResGatedGraphConv(W, 4), EDGES % 10),
    "one node has edges": with_edges(g.EdgeConv(nn.Linear(2 * W, 4)), EDGES * 0),
    "no edges": with_edges(g.GINEConv(nn.Linear(W, 4), edge_dim=3), EDGES[:, :0], ATTRIBUTES[:0]),
    "an empty relation": with_edges(g.RGCNConv(W, 4, 3), EDGES, EDGES[0] % 2),
    "gated graph": lambda: layer(g.GatedGraphConv(W, 2)),
    "gcn with weights from x": function(
        lambda self, x, e: self.conv(x, e, (x[e[0]] * x[e[1]]).sum(1).sigmoid()), conv=g.GCNConv(W, 4)
    ),
    "pools by pointers": function(
        lambda self, x, e: torch.cat(
            [pool(x, ptr=POINTERS) for pool in (g.SumAggregation(), g.MeanAggregation(), g.MaxAggregation())],
            1,
        )
    ),
    "gcn with batch norm": lambda: g.GCN(W, 20, 3, 7, norm="batch_norm", jk="cat", dropout=0.5),
    "sage with layer norm": lambda: g.GraphSAGE(W, 8, 2, norm="layer_norm", act="gelu", jk="max"),
    "gin": lambda: g.GIN(W, 8, 2, norm="batch_norm", act="prelu"),
    "gat": lambda: g.GAT(W, 16, 2, 3, heads=4, act="elu"),
    "gatv2": lambda: layer(g.GATv2Conv(W, 5, heads=2, edge_dim=3, residual=True), ATTRIBUTES),
    "gat with edges": lambda: layer(g.GATConv(W, 5, heads=10, concat=False, edge_dim=3), ATTRIBUTES),
    "transformer": lambda: layer(g.TransformerConv(W, 6, heads=2, beta=True)),
    "weighted gcn": lambda: layer(g.GCNConv(W, 70, cached=True), WEIGHT),
    "reversed graphconv": lambda: layer(g.GraphConv(W, 4, "min", flow="target_to_source"), WEIGHT),
    "several aggregations": lambda: layer(g.SAGEConv(W, 4, ["mean", "max", "std"], normalize=True)),
    "sparse matrix": function(
        lambda self, x, e: self.conv(x, csr(e, NODES)) + csr(e, NODES) @ x, conv=g.GCNConv(W, W)
    ),
    "bipartite": function(lambda self, x, e: self.conv((x, x[:9]), e[:, e[1] < 9]), conv=g.SAGEConv(W, 3)),
    "weights from x": function(
        lambda self, x, e: self.conv(x, e, (x[e[0]] * x[e[1]]).sum(1).sigmoid()), conv=g.GraphConv(W, 4)
    ),
    "appnp": lambda: layer(g.APPNP(3, 0.1)),
    "cheb": lambda: layer(g.ChebConv(W, 5, 3)),
    "cheb, wider": lambda: layer(g.ChebConv(W, 2 * W, 3)),
    "tag": lambda: layer(g.TAGConv(W, 5)),
    "agnn": lambda: layer(g.AGNNConv()),
    "edgeconv": lambda: layer(g.EdgeConv(g.MLP([2 * W, 16, 5]))),
    "own layer": lambda: layer(Gated("mean")),
    "by hand": function(
        lambda self, x, e: torch.zeros(NODES, W).index_add(0, e[1], x[e[0]] * WEIGHT[:, None])
    ),
    "our ops": function(
        lambda self, x, e: edgefuse.propagate(edgefuse.Graph(e, NODES), lambda a, b, _: (a - b).abs(), x, x)
    ),
    "pools": function(
        lambda self, x, e: self.head(
            torch.cat(
                [pool(x, BATCH, 4) for pool in (g.global_add_pool, g.global_mean_pool, g.global_max_pool)], 1
            )
        ).softmax(-1),
        head=nn.Linear(3 * W, 10),
    ),
    "one graph": function(
        lambda self, x, e: self.head(g.global_mean_pool(x, None) + x.amax(0)), head=nn.Linear(W, 1)
    ),
    "graph norm": function(lambda self, x, e: self.norm(x, BATCH) + x.softmax(0), norm=g.GraphNorm(W)),
    "in place": function(in_place, conv=g.GCNConv(W, W)),
    "views": function(
        lambda self, x, e: x.view(NODES, 3, 4).transpose(1, 2).softmax(1).flatten(1)[BATCH == 1, ::2]
    ),
    "mixed": mixed,
}


def assert_as_stock(plan, model, x, *more):
    """The oracle is stock PyG."""
    with torch.no_grad():
        expected = model(x.clone(), *more)
    torch.testing.assert_close(plan(x), expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_gives_the_models_result_and_any_of_its_rows(name):
    model, x = ready(MODELS[name]()), torch.randn(NODES, W)
    plan = edgefuse.freeze(model, torch.randn(NODES, W), EDGES)
    assert not edgefuse.report().layers
    assert_as_stock(plan, model, x, EDGES)
    whole = plan(x)
    nodes = torch.tensor([len(whole) - 1, 0, len(whole) // 2, 0])
    plan(x * torch.nan, nodes=torch.arange(len(whole)))  # so that no right value is left in the arena
    assert torch.equal(plan(x, nodes=nodes), whole[nodes])


def test_activations_match_torchs_over_their_range():
    activations = [
        *(
            nn.ReLU(),
            nn.LeakyReLU(0.1),
            nn.ELU(0.7),
            nn.SELU(),
            nn.CELU(2),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.SiLU(),
        ),
        *(nn.Mish(), nn.Softplus(2), nn.Sigmoid(), nn.Tanh(), nn.ReLU6(), nn.Hardswish(), nn.Hardsigmoid()),
        *(nn.GLU(), nn.Hardshrink(), nn.Softshrink(), nn.RReLU().eval()),
        *(nn.LogSigmoid(), nn.Softsign(), nn.Threshold(1, -2), lambda x: torch.where(x >= 1, x**2, 1 - x)),
        *(
            lambda x: x.abs() ** -0.5,
            lambda x: torch.maximum(x, x.t()[0, :, None]),
            lambda x: x * (x < 0).float(),
        ),
    ]
    x = torch.cat([torch.linspace(-8, 8, 395), torch.tensor([-200, -30, 1, 30, 200])]).view(-1, 4)

    def model(x):
        return torch.cat([activation(x) for activation in activations], 1)

    plan = edgefuse.freeze(model, x)
    x[7, 1] = torch.nan
    torch.testing.assert_close(plan(x), model(x.double()).float(), rtol=1e-5, atol=1e-6, equal_nan=True)


def test_batch_norm_folds_and_neighbouring_steps_share_a_stage():
    model = ready(nn.Sequential(nn.Linear(W, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3)))
    assert [type(step).__name__ for step in edgefuse.freeze(model, torch.randn(NODES, W))._graph.steps] == [
        "MatMul",
        "RowKernel",
        "MatMul",
    ]
    text = str(edgefuse.freeze(g.GCN(W, 32, 5, 4).eval(), torch.randn(NODES, W), EDGES))
    assert text.count("Stage") == 6 and "in cache" in text and "GCN.convs.3: normalised sum" in text
    assert f"Arena: {2 * NODES * 128 / 1e3:.1f} kB" in text  # five values take turns in two places


def test_mostly_zero_features_are_skipped_and_any_others_still_work():
    x = torch.rand(NODES, 333) * (torch.rand(NODES, 333) < 0.02)
    model = ready(g.GraphSAGE(333, 70, 2, 3))
    plan = edgefuse.freeze(model, x, EDGES)
    assert str(plan).count("skipping zeros") == 1
    for other in (x, torch.randn_like(x), torch.zeros_like(x)):
        assert_as_stock(plan, model, other, EDGES)
        assert torch.equal(plan(other, nodes=[5, 3]), plan(other)[[5, 3]])


def test_a_long_pool_keeps_its_digits_and_a_graph_needs_no_edges():
    x = torch.full((300_000, 1), 0.1)
    assert edgefuse.freeze(lambda x: x.mean(0), x)(x).item() == pytest.approx(0.1, rel=1e-5)
    model, x = ready(g.GraphSAGE(W, 4, 2)), torch.randn(1, W)
    assert_as_stock(edgefuse.freeze(model, x, EDGES[:, :0]), model, x, EDGES[:, :0])


def test_the_plan_owns_its_weights_and_graph_and_takes_a_data_object():
    conv, data = ready(g.GCNConv(W, 3)), Data(torch.randn(NODES, W), EDGES.clone())
    with torch.inference_mode():
        plan = edgefuse.freeze(lambda data: conv(data.x, data.edge_index), data)
    before = plan(data.x)
    torch.testing.assert_close(before, conv(data.x, EDGES).detach())
    conv.lin.weight.data.zero_(), conv.bias.data.zero_(), data.edge_index.zero_()
    assert torch.equal(plan(data.x), before) and not plan(data.x.requires_grad_()).requires_grad


def swallowing(x):
    try:
        return x.cumsum(1)
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.cumsum(1), r"cumsum in Sequential.1 \(Composed\): a plan has no such op"),
        (swallowing, "cumsum in Sequential.1"),
        (lambda x: x if x.sum() > 0 else -x, "in Sequential.1 .* reads the values"),
        (lambda x: x * x.max().item(), "item in Sequential.1"),
        (lambda x: torch.tensor(x.tolist()) + x, "tolist in Sequential.1"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy in Sequential.1"),
        (lambda x: x[x[:, 0] > 0], "index in Sequential.1 .* must be constant"),
        (lambda x: x @ x.t(), "mm in Sequential.1 .* does not depend on x"),
        (lambda x: functional.dropout(x), "draws random numbers"),
        (lambda x: x + torch.randn(W), "randn in Sequential.1"),
        (lambda x: x.double().float(), "torch.float64"),
        (lambda x: x.max(1)[1].float(), "further result of max"),
        (lambda x: x.view(-1, 4).relu(), "mixes rows and features"),
        (lambda x: x / torch.tensor([x.max(), 99.0]).max(), "tensor in Sequential.1 .* reads the values"),
        (lambda x: x / torch.Tensor([x.max(), 99.0]).max(), "reads the values"),
        (lambda x: x / x.new_tensor(data=[[x.max()], [99.0]]).max(), "reads the values"),
        (lambda x: -x if torch.as_tensor([x.max() > 99]).any() else x * 1, "reads the values"),
        (lambda x: x[x[:, 0] > 99].sum() + x, "must be constant"),
        (lambda x: functional.rrelu(x, training=True), "draws random numbers"),
        (lambda x: nn.LazyLinear(3)(x), "no weights yet"),
        (lambda x: torch.ones_like(x), "does not depend on x"),
        (lambda x: (x, "logits"), "must be tensors in tuples, lists or dictionaries, but holds a str"),
    ],
)
def test_anything_else_is_refused_by_name(body, message):
    inner = Composed(None)
    inner.forward = body
    with pytest.raises(ValueError, match=message):
        edgefuse.freeze(nn.Sequential(nn.Linear(W, W), inner).eval(), torch.randn(NODES, W))
    assert not torch._C._len_torch_dispatch_stack()


def test_a_model_that_keeps_state_fails_the_check():
    with pytest.raises(ValueError, match="on other features, the plan differs from the model"):
        edgefuse.freeze(g.SGConv(W, 3, cached=True).eval(), torch.randn(NODES, W), EDGES)


def test_bad_arguments_name_the_cause():
    model, x = g.GCN(W, 4, 2), torch.randn(NODES, W)
    with pytest.raises(ValueError, match="GCN is in training mode"):
        edgefuse.freeze(model, x, EDGES)
    for given, message in (
        (x.double(), "float64"),
        (x.numpy(), "ndarray"),
        (x[:0], "a row for each"),
        (x / 0, "finite"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            edgefuse.freeze(model.eval(), given, EDGES)


def test_what_could_be_misread_is_refused():
    conv, x = g.GCN2Conv(W, 0.1).eval(), torch.randn(NODES, W)
    with pytest.raises(ValueError, match="another argument is x or a view"):
        edgefuse.freeze(conv, x, x_0=x[:], edge_index=EDGES)
    plan = edgefuse.freeze(conv, x, x.clone(), EDGES)
    for nodes in (torch.ones(NODES, dtype=torch.uint8), slice(3), {1}):
        with pytest.raises(TypeError, match="ids, or a bool mask"):
            plan(x, nodes=nodes)
    with pytest.raises(TypeError, match=r"pass data\.x"):
        plan(Data(x, EDGES))


@pytest.mark.parametrize("width", [1, 4])
def test_an_epilogue_reads_one_column_of_a_wider_value(width):
    conv, x = g.GCNConv(W, width).eval(), torch.randn(NODES, W)

    def model(x):
        return conv(x, EDGES) * x[:, 2:3]

    torch.testing.assert_close(edgefuse.freeze(model, x)(x), model(x).detach())


def test_long_chains_of_concatenations_and_column_writes():
    def model(x):
        for _ in range(100):
            x = torch.cat([x[:, 1:], x[:, :1]], 1)
        for _ in range(600):
            x[:, 1] = x[:, 0] * 0.5
        return x

    x = torch.randn(NODES, W)
    assert torch.equal(edgefuse.freeze(model, x)(x), model(x))


WHOLE_STEPS = {
    "links": lambda: (links.LinkPredictor(W, 8, links.MLPDecoder), EDGES, EDGES.flip(1)[:, :99]),
    "mesh by indexing": lambda: (edge_mlps.IndexedMeshBlock(W), EDGES, ATTRIBUTES.repeat(1, W // 3)),
    "mesh as a layer": lambda: (edge_mlps.MeshLayer(W), EDGES, ATTRIBUTES.repeat(1, W // 3)),
    "gates": lambda: (edge_mlps.GatedNet(W, 8, 4, 3), EDGES),
    "equivariant": lambda: (edge_mlps.EGNNLayer(W), torch.randn(NODES, 3), EDGES),
}


@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_what_stages_fuse_in_training_can_be_frozen(name, small_stages):
    model, *more = WHOLE_STEPS[name]()
    plan = edgefuse.freeze(model.eval(), torch.randn(NODES, W), *more)
    x = torch.randn(NODES, W)
    torch.testing.assert_close(plan(x), model(x, *more), rtol=1e-4, atol=1e-4)
