"""Gathers, scatters, products and norms fuse in any function, with stock's results."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import scatter

import edgefuse
from edgefuse.backends.cpu import memory
from edgefuse.backends.cpu.stage_runner import StageRunner
from edgefuse.frontend.lazy.tensor import Lazy
from edgefuse.jit import compiler
from edgefuse.jit.target import host
from edgefuse.runtime import matmul
from tests.support import random_edges, stages_at_any_size

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, EDGES, WIDTH = 60, 700, 20


def mlp(inputs, norm):
    return nn.Sequential(nn.Linear(inputs, 33), nn.ReLU(), nn.Dropout(0.2), nn.Linear(33, WIDTH), norm(WIDTH))


def summed(messages, targets):
    return messages.new_zeros(NODES, WIDTH).index_add(0, targets, messages)


def forces(model, z, sources, targets):
    energy = summed(model["smooth"](z[sources] - z[targets]), targets).square().sum()
    return torch.autograd.grad(energy, z, create_graph=True)[0]


def look_ups(model, z, sources, targets):
    heads, tails = (functional.normalize(model["table"](end), dim=-1) for end in (sources, targets))
    return -(heads + z.index_select(0, sources) - tails).norm(p=1, dim=-1)


def edge_mlp(name, reduce):
    def run(model, z, sources, targets):
        return scatter(model[name](torch.cat([z[sources], z[targets]], 1)), targets, 0, NODES, reduce)

    return run


PROGRAMS = {
    "dot decoder": lambda model, z, sources, targets: (z[sources] * z[targets]).sum(-1),
    "look-ups": look_ups,
    "MLP with layer norm": edge_mlp("layer norm", "sum"),
    "MLP with batch norm": edge_mlp("batch norm", "mean"),
    "MLP under a max": edge_mlp("layer norm", "max"),
    "pooling": lambda model, z, sources, targets: global_mean_pool(z[sources].tanh(), targets.sort()[0]),
    "batched": lambda model, z, sources, targets: scatter(
        z.view(2, NODES, -1)[:, sources].relu(), targets, 1, NODES
    ),
    "cross-entropy": lambda model, z, sources, targets: functional.cross_entropy(z[sources], targets % WIDTH),
    "forces": forces,
}
KEEP_NO_EDGE_TENSOR = [
    "dot decoder",
    "look-ups",
    "MLP with layer norm",
    "MLP under a max",
    "pooling",
    "batched",
]


def run(name, edges=EDGES, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "layer norm": mlp(2 * WIDTH, nn.LayerNorm),
            "batch norm": mlp(2 * WIDTH, nn.BatchNorm1d),
            "smooth": nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()),
            "table": nn.Embedding(NODES, WIDTH),
        }
    ).to(dtype)
    z = torch.randn(NODES, WIDTH).to(dtype).requires_grad_()
    out = PROGRAMS[name](model, z, *random_edges(NODES, NODES, edges))
    out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype))
    gradients = [each.grad for each in (z, *model.parameters()) if each.grad is not None]
    return [out.detach() + 0, *gradients, *model.buffers(), torch.rand(1)]


@pytest.fixture
def stage_rows(monkeypatch):
    """The number of rows of each stage that runs."""
    counts, run_stage = [], StageRunner.run
    monkeypatch.setattr(StageRunner, "run", lambda *args: (counts.append(args[1]), run_stage(*args)))
    return counts


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_equal_stock_with_the_same_bits_on_any_number_of_threads(
    name, small_stages, stage_rows, monkeypatch
):
    monkeypatch.setattr(matmul, "MIN_MULTIPLY_ADDS", 0)  # so that the nodes' products are ours too
    monkeypatch.setattr(matmul, "MIN_ROWS", 1)
    stock = run(name)
    exact = run(name, dtype=torch.float64)
    with edgefuse.patch():
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run(name))
    assert max(stage_rows) >= EDGES
    floor = 1e-6 * max(float(each.abs().max()) for each in stock)  # some gradients are zero but for rounding
    for ours, theirs, true in zip(results[0], stock, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max() + floor
    assert torch.equal(results[0][0], results[1][0])


@pytest.mark.parametrize("is_emulated", [False, True])
def test_a_linear_under_autocast_joins_a_stage_where_torch_would_emulate_it(
    is_emulated, small_stages, monkeypatch
):
    monkeypatch.setitem(vars(host()), "emulates_bfloat16", is_emulated)
    conv, lin = GCNConv(WIDTH, WIDTH), nn.Linear(WIDTH, 7)
    x, edge_index = torch.randn(NODES, WIDTH), random_edges(NODES, NODES, EDGES)
    exact = lin(conv(x, edge_index).relu())
    with torch.autocast("cpu", torch.bfloat16):
        stock = lin(conv(x, edge_index).relu())
        with edgefuse.patch():
            ours = lin(conv(x, edge_index).relu())
    assert isinstance(ours, Lazy) == is_emulated
    assert ours.dtype == stock.dtype
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()
    gradients = [
        torch.autograd.grad(out.float().square().sum(), lin.weight)[0] for out in (ours, stock, exact)
    ]
    assert (gradients[0] - gradients[2]).norm() <= 2 * (gradients[1] - gradients[2]).norm()


@pytest.mark.parametrize("name", KEEP_NO_EDGE_TENSOR)
def test_no_tensor_has_a_wide_row_for_each_edge(name, small_stages, monkeypatch):
    shapes, allocate = [], memory.result
    monkeypatch.setattr(
        memory, "result", lambda shape, dtype: (shapes.append(shape), allocate(shape, dtype))[1]
    )
    with edgefuse.patch():
        run(name)
    assert shapes
    assert [shape for shape in shapes if len(shape) > 1 and shape[0] >= EDGES and shape[1] > 3] == []
    assert not any(layer.made_real for layer in edgefuse.report().layers)


def test_the_gradient_of_one_part_of_a_concatenation_is_stored_without_the_others(small_stages, monkeypatch):
    blocks = nn.ModuleList(mlp(3 * WIDTH, nn.LayerNorm) for _ in range(3))
    leaves = [torch.randn(rows, WIDTH, requires_grad=True) for rows in (NODES, EDGES)]
    sources, targets = random_edges(NODES, NODES, EDGES)

    def gradients():
        torch.manual_seed(0)
        x, edge_attr = (leaf * 2 for leaf in leaves)
        for block in blocks:
            update = block(torch.cat([x[sources], x[targets], edge_attr], 1))
            x, edge_attr = x + summed(update, targets) / 10, edge_attr + update
        return torch.autograd.grad(x.square().mean(), [*leaves, *blocks.parameters()])

    stock = gradients()
    shapes, allocate = set(), memory.result
    monkeypatch.setattr(memory, "result", lambda shape, dtype: shapes.add(shape) or allocate(shape, dtype))
    with edgefuse.patch():
        for _ in range(3):  # later steps store what the first needed twice
            torch.testing.assert_close(gradients(), stock)
    assert max(shape[1] for shape in shapes if shape[0] == EDGES) == WIDTH


def test_new_sizes_compile_nothing(small_stages, monkeypatch):
    with edgefuse.patch():
        run("MLP with layer norm")
        run("MLP with layer norm")
        monkeypatch.setattr(StageRunner, "__init__", None)
        monkeypatch.setattr(compiler, "function_from_text", None)
        run("MLP with layer norm", EDGES + 77)


@pytest.mark.parametrize("index", [NODES, -NODES - 1])
def test_a_bad_index_raises_torchs_error_at_once(index, small_stages):
    with edgefuse.patch(), pytest.raises(IndexError, match=str(index)):
        torch.randn(NODES, WIDTH, requires_grad=True)[torch.tensor([0, index] * EDGES)]


@pytest.mark.parametrize("edges_a_node", [2, 20])  # the Linear stays on the edges, or moves to the nodes
@pytest.mark.parametrize("is_one_table", [True, False])
def test_a_linear_on_a_small_difference_keeps_its_digits(edges_a_node, is_one_table, small_stages):
    x = (1000 + torch.randn(50, 16) / 100).requires_grad_()
    other = x if is_one_table else (1000 + torch.randn(50, 16) / 100).requires_grad_()
    weight = torch.randn(16, 16)
    src, dst = torch.randint(50, (2, 50 * edges_a_node))
    exact = (x.double()[src] - other.double()[dst]) @ weight.double()
    with edgefuse.patch():
        out = (x[src] - other[dst]) @ weight
    assert isinstance(out, Lazy)
    torch.testing.assert_close(out, exact.float(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("how", ["amax", "amin"])
def test_extremes_with_empty_rows_infinities_nan_and_ties(how, small_stages):
    inf, nan = float("inf"), float("nan")
    x = torch.tensor([[-inf, inf, 0], [nan, 2, 0], [1, 2, -1]], requires_grad=True)
    src, dst = torch.tensor([[0, 1, 2, 2, 2], [0, 2, 2, 4, 4]])

    def step():
        messages = x[src]
        index = dst[:, None].expand_as(messages)
        out = torch.zeros(5, 3).scatter_reduce(0, index, messages, how, include_self=False)
        return type(messages), (out, *torch.autograd.grad(out, x, torch.ones(5, 3)))

    with edgefuse.patch():
        kind, ours = step()
    assert kind is Lazy
    torch.testing.assert_close(ours, step()[1], equal_nan=True)


@pytest.mark.parametrize(
    ("nodes", "edges", "is_lazy"), [(15_000, 30_000, False), (17_000, 30_000, True), (15_000, 500_000, True)]
)
def test_a_layers_result_is_lazy_if_it_is_large_or_took_many_edges(nodes, edges, is_lazy):
    torch.compiler.reset()
    with edgefuse.patch():
        out = GCNConv(8, 128)(torch.randn(nodes, 8), torch.randint(nodes, (2, edges)))
    assert isinstance(out, Lazy) == is_lazy


def test_the_size_rule_and_the_end_of_the_patch():
    z = torch.randn(2000, 64, requires_grad=True)
    many = torch.randint(2000, (30_000,))
    torch.compiler.reset()
    with edgefuse.patch():
        kinds = [type(each) for each in (z[many], z[many[:20_000]], z[5:], z.double()[many])]
        kept = z[many]
    assert kinds == [Lazy, torch.Tensor, torch.Tensor, torch.Tensor]
    assert type(z[many]) is type(torch.index_select(z, 0, many)) is torch.Tensor
    assert torch.equal(kept, z[many])


def test_a_transformer_and_a_cnn_beside_the_gnn_keep_their_bits(small_stages, stage_rows):
    tokens, images = torch.randint(50, (8, 40)), torch.randn(4, 3, 16, 16)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    models = [
        nn.Sequential(nn.Embedding(50, 16), layer),
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)),
    ]

    def results():
        torch.manual_seed(0)
        outs = [model(x) for model, x in zip(models, (tokens, images), strict=True)]
        return outs, torch.autograd.grad(
            [out.sin().sum() for out in outs], [*nn.Sequential(*models).parameters()]
        )

    stock = results()
    with edgefuse.patch():
        torch.testing.assert_close(results(), stock, rtol=0, atol=0)
    assert stage_rows == []


def embeddings():
    conv = GCNConv(WIDTH, WIDTH).eval()
    x, edge_index = torch.randn(NODES, WIDTH), random_edges(NODES, NODES, EDGES)
    with torch.no_grad():
        expected = conv(x, edge_index).relu()
        with stages_at_any_size(), edgefuse.patch():
            lazy = conv(x, edge_index).relu()
    assert type(lazy) is Lazy
    return conv, edge_index, lazy, expected


def test_copies_of_a_lazy_tensor_are_plain():
    _, _, lazy, expected = embeddings()
    assert b"edgefuse" not in pickle.dumps(lazy)
    for each in (pickle.loads(pickle.dumps(lazy)), copy.deepcopy(lazy), torch.from_numpy(lazy.numpy())):
        assert type(each) is torch.Tensor
        torch.testing.assert_close(each, expected)


def test_our_ops_and_plans_take_lazy_tensors():
    conv, edge_index, lazy, expected = embeddings()
    graph = edgefuse.Graph(edge_index, NODES)
    edgefuse.report(reset=True)
    torch.testing.assert_close(edgefuse.spmm(graph, lazy), edgefuse.spmm(graph, expected))
    assert not edgefuse.report().layers[0].fallbacks
    plan = edgefuse.freeze(conv, lazy * 1, edge_index)
    torch.testing.assert_close(plan(lazy * 2), conv(expected * 2, edge_index))
    other = lazy * 3
    plan = edgefuse.freeze(lambda x: conv(x, edge_index) + other, expected)
    torch.testing.assert_close(plan(expected), conv(expected, edge_index) + expected * 3)
    with pytest.raises(ValueError, match="another argument is x"):
        edgefuse.freeze(torch.add, lazy, lazy)


def test_a_compiled_function_takes_a_lazy_tensor_and_gets_no_new_ones(small_stages):
    _, edge_index, lazy, expected = embeddings()
    compiled = torch.compile(lambda z: z[edge_index[0]].sum(0), backend="eager")
    with edgefuse.patch():
        torch.testing.assert_close(compiled(lazy), expected[edge_index[0]].sum(0))
        assert type(expected[edge_index[0]]) is torch.Tensor
