"""Only the rows that a program reads are computed, and backward leaves out those with no gradient."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import (
    GATConv,
    GATv2Conv,
    GCNConv,
    GINConv,
    GraphConv,
    GraphSAGE,
    SAGEConv,
    TransformerConv,
)

import edgefuse
from edgefuse.backends.cpu import masks
from edgefuse.core import watch
from tests.pyg.test_dropout import needs_twister
from tests.support import NAN

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors, pytest.mark.usefixtures("small_stages")]

SEEDS, FAN_OUT, WIDTH, STEPS = 4, 4, 16, 5
LAYERS = {
    "gcn": lambda: GCNConv(WIDTH, WIDTH),
    "sage": lambda: SAGEConv(WIDTH, WIDTH),
    "sage max": lambda: SAGEConv(WIDTH, WIDTH, "max"),
    "sage normalised": lambda: SAGEConv(WIDTH, WIDTH, normalize=True),
    "graph conv min": lambda: GraphConv(WIDTH, WIDTH, "min"),
    "graph conv": lambda: GraphConv(WIDTH, WIDTH, "mean"),
    "gin": lambda: GINConv(
        nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH)), train_eps=True
    ),
    "gat": lambda: GATConv(WIDTH, WIDTH // 2, heads=2, dropout=0.2),
    "gatv2": lambda: GATv2Conv(WIDTH, WIDTH // 2, heads=2),
    "transformer": lambda: TransformerConv(WIDTH, WIDTH // 2, heads=2),
}


def tree(is_shuffled=False):
    """Three hops from the seeds, as a neighbour sampler lists them. Returns the edges and each node's id."""
    nodes = sum(SEEDS * FAN_OUT**hop for hop in range(4))
    sources = torch.arange(SEEDS, nodes)
    ids = torch.randperm(nodes) if is_shuffled else torch.arange(nodes)
    return ids[torch.stack([sources, (sources - SEEDS) // FAN_OUT])], ids


class Net(nn.Module):
    def __init__(self, layer, norm=nn.Identity):
        super().__init__()
        self.convs = nn.ModuleList(LAYERS[layer]() for _ in range(3))
        self.norms = nn.ModuleList(norm(WIDTH) for _ in range(3))
        self.decoder = nn.Linear(WIDTH, 5)

    def forward(self, x, edge_index):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = functional.dropout(norm(conv(x, edge_index)).relu(), 0.3, self.training)
        return self.decoder(x).log_softmax(-1)


def train(model, step):
    """What `step` returns and the gradients, of each of a few steps; and how many edges the last one's kernels walk."""
    model = copy.deepcopy(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1)
    seen = []
    for _ in range(STEPS):
        edges = []
        optimiser.zero_grad()
        with watch.auditing(lambda task, topology, *_, edges=edges: edges.append(topology.num_edges)):
            seen.append(step(model, optimiser))
        seen.append([each.grad for each in model.parameters()])
    return [seen, torch.rand(1)], sum(edges)


def assert_trains_like_stock(model, step):
    """Returns the share of the edges that kernels still walk, against a run that reads everything."""
    stock, _ = train(model, step)
    with edgefuse.patch(), edgefuse.configure(tune=False):
        ours, edges = train(model, step)
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=2e-5, equal_nan=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("edgefuse.frontend.lazy.demand.Demand.begin_call", lambda _: False)
            return edges / train(model, step)[1]


def supervised(x, edge_index, read):
    def step(model, optimiser):
        out = read(model(x, edge_index))
        loss = functional.nll_loss(out, torch.arange(len(out)) % 5)
        loss.backward()
        optimiser.step()
        return loss

    return step


@pytest.mark.parametrize("layer", LAYERS)
def test_a_sampled_batch_computes_only_what_its_seeds_need(layer):
    edge_index, ids = tree()
    step = supervised(torch.randn(len(ids), WIDTH), edge_index, lambda out: out[:SEEDS])
    assert assert_trains_like_stock(Net(layer), step) < 0.5


@pytest.mark.parametrize("layer", ["gcn", "sage", "sage max", "gat"])
@pytest.mark.parametrize("key", ["mask", "index with repeats", "two gathers"])
def test_any_rows_of_a_whole_graph(key, layer):
    edge_index, ids = tree(is_shuffled=True)
    seeds = ids[:SEEDS]
    mask = torch.zeros(len(ids), dtype=torch.bool).index_fill(0, seeds, True)
    read = {
        "mask": lambda out: out[mask],
        "index with repeats": lambda out: out[seeds.repeat(3)],
        "two gathers": lambda out: out[seeds[:2]] + out[seeds[2:]],
    }[key]
    step = supervised(torch.randn(len(ids), WIDTH), edge_index, read)
    assert assert_trains_like_stock(Net(layer, nn.LayerNorm), step) < 0.85


def test_layers_that_the_program_trims_itself_are_cut_down_further():
    edge_index, ids = tree()
    x = torch.randn(len(ids), WIDTH)
    nodes = [SEEDS * FAN_OUT**hop for hop in range(4)]

    def step(model, optimiser):
        out = model(x, edge_index, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=nodes[1:])
        out[:SEEDS].square().sum().backward()
        with watch.auditing(lambda _, graph, *__: targets.append(graph.num_targets)):
            return model(x, edge_index, None, None, None, None, nodes, nodes[1:])[:SEEDS] + 0

    targets = []
    assert_trains_like_stock(GraphSAGE(WIDTH, WIDTH, 3, dropout=0.3), step)
    assert targets[:3] == [sum(nodes[:3]), sum(nodes[:2]), SEEDS]


def test_batch_norm_still_sees_every_row():
    edge_index, ids = tree()
    step = supervised(torch.randn(len(ids), WIDTH), edge_index, lambda out: out[:SEEDS])
    assert assert_trains_like_stock(Net("sage", nn.BatchNorm1d), step) == 1


def test_rows_that_are_read_after_the_weights_and_inputs_changed_are_those_of_the_call():
    edge_index, ids = tree()
    features = torch.randn(len(ids), WIDTH)

    def step(model, optimiser):
        x, edges = features.clone(), edge_index.clone()
        out = model(x, edges)
        out[:SEEDS].sum().backward()
        optimiser.step()
        x.numpy()[:] = 0
        edges.numpy()[:] = 0
        return out.detach() + 0

    assert_trains_like_stock(Net("sage"), step)


def test_backward_skips_rows_although_forward_is_read_whole():
    edge_index, ids = tree()
    x = torch.randn(len(ids), WIDTH)

    def step(model, optimiser):
        out = model(x, edge_index)
        predictions = out.argmax(1)
        out[ids[:SEEDS]].sum().backward()
        return predictions

    assert assert_trains_like_stock(Net("gcn"), step) < 0.9


@pytest.mark.parametrize("layer", ["sage", "sage max", "sage normalised", "gat"])
def test_a_nan_in_a_row_that_nothing_reads_reaches_the_gradients_as_in_stock(layer):
    edge_index, ids = tree()
    x = torch.randn(len(ids) + 1, WIDTH)
    steps = []

    def step(model, optimiser):
        steps.append(None)
        x[-1, 0] = NAN if len(steps) % STEPS == 0 else 0
        model(x, edge_index)[:SEEDS].sum().backward()

    model = Net(layer)
    assert any(each.isnan().any() for each in train(model, step)[0][0][-1])
    assert_trains_like_stock(model, step)


def test_gradients_of_features_and_edge_weights_and_second_derivatives():
    edge_index, ids = tree(is_shuffled=True)
    x = torch.randn(len(ids), WIDTH, requires_grad=True)
    weight = torch.rand(edge_index.shape[1], requires_grad=True)

    def step(model, optimiser):
        out = model[1](model[0](x, edge_index, weight).tanh(), edge_index, weight)[ids[:SEEDS]]
        first = torch.autograd.grad(out.square().sum(), [x, weight], retain_graph=True)
        (force,) = torch.autograd.grad(
            out.square().sum(), x, retain_graph=True, create_graph=len(calls) % STEPS == STEPS - 1
        )
        calls.append(None)
        (force.square().sum() + out.sum()).backward(inputs=list(model.parameters()))
        return first

    calls = []
    assert_trains_like_stock(nn.ModuleList([LAYERS["graph conv"](), LAYERS["gcn"]()]), step)


def test_a_write_to_the_first_rows_reaches_the_whole_and_the_other_way():
    edge_index, ids = tree()
    x = torch.randn(len(ids), WIDTH)

    def step(model, optimiser):
        with torch.no_grad():
            out = model(x, edge_index)
            first = out[:SEEDS]
            before = first + 0
            out.mul_(2)
            doubled = first + 0
            first.add_(1)
            return before, doubled, out + 0

    assert_trains_like_stock(Net("sage"), step)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_the_report_says_so_and_a_layer_that_is_read_whole_stops_deferring(is_sampled):
    edge_index, ids = tree(is_shuffled=not is_sampled)
    x = torch.randn(len(ids), WIDTH)
    conv = SAGEConv(WIDTH, WIDTH)
    methods = []
    with edgefuse.patch(), torch.no_grad():
        for rows in (SEEDS, SEEDS, None, None):
            conv(x, edge_index)[:rows].sum()
            methods.append("rows that are read" in edgefuse.report().layers[0].method)
    assert methods == [is_sampled, True, True, False]


@pytest.mark.parametrize("read", [lambda z, rows: z[rows], lambda z, rows: (z * z)[rows.sort()[0]]])
def test_picked_rows_do_not_see_a_later_write_through_numpy(read):
    edge_index, ids = tree(is_shuffled=True)
    x = torch.randn(len(ids), WIDTH)
    conv = GCNConv(WIDTH, WIDTH).requires_grad_(False)
    expected = read(conv(x, edge_index), ids[:50])
    with edgefuse.patch():
        z = conv(x, edge_index)
        picked = read(z, ids[:50])
        z.numpy()[:] = 0
    torch.testing.assert_close(picked, expected)


def test_a_layer_with_a_norm_and_a_residual_walks_only_the_edges_into_the_mask():
    edge_index, ids = tree(is_shuffled=True)
    x = torch.randn(len(ids), WIDTH)

    def step(model, optimiser):
        encoder, conv, norm = model
        hidden = encoder(x)
        (hidden + norm(conv(hidden, edge_index)).relu())[ids[:SEEDS]].square().sum().backward()

    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), SAGEConv(WIDTH, WIDTH), nn.LayerNorm(WIDTH)])
    assert assert_trains_like_stock(model, step) < 0.1


@needs_twister
@pytest.mark.parametrize(
    "later", [lambda out: out[:SEEDS], lambda out: out[:, 1:3]], ids=["seeds", "all rows"]
)
def test_dropout_draws_only_the_rows_that_are_read(later, monkeypatch):
    edge_index, ids = tree()
    x = torch.randn(len(ids), WIDTH)
    drawn = []

    def step(model, optimiser):
        drawn.clear()
        out = model(x, edge_index)
        out[:SEEDS].sum().backward()
        counts.append(sum(drawn))
        return torch.rand(1), later(out).detach() + 0

    counts = []
    draw = masks.draw
    monkeypatch.setattr("edgefuse.frontend.lazy.dropout._MIN_ELEMENTS_TO_SKIP", 0)
    monkeypatch.setattr(masks, "draw", lambda count, *rest: drawn.append(count) or draw(count, *rest))
    assert_trains_like_stock(Net("sage"), step)
    assert 0 < min(counts[STEPS:]) < 0.4 * x.numel()
