"""The staged paths of GINConv, GINEConv, PNAConv and CFConv, against the installed PyG in float32 and float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MLP, GINConv, GINEConv, GPSConv, PNAConv
from torch_geometric.nn.models.schnet import GaussianSmearing, InteractionBlock

import edgefuse
from edgefuse.backends.cpu.whole_graphs import WholeGraphRunner
from edgefuse.core.errors import CompileError
from edgefuse.ir.break_even import SizeRange
from edgefuse.jit import compiler
from edgefuse.runtime import matmul, stage_graphs
from tests.support import INF, NAN, outputs_and_gradients, random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

N, E, WIDTH = 301, 700, 20
DEGREES = torch.tensor([3, 5, 9, 2])
SHARE_OF_LEAST = SizeRange.share_of_least


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(SizeRange, "share_of_least", lambda *_: 1)


def network(activation=nn.ReLU, **norm):
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.BatchNorm1d(24, **norm), activation(), nn.Linear(24, 5))


def pna(
    aggregators=("mean", "min", "max", "std"), scalers=("identity", "amplification", "attenuation"), **options
):
    return PNAConv(WIDTH, 6, list(aggregators), list(scalers), DEGREES, towers=2, **options)


def batch_of_graphs(nodes, edges):
    """Twenty of them, between and after which some nodes have no edges."""
    size = nodes // 20
    graphs = [random_edges(size - 1, size - 1, edges // 20, seed).unique(dim=1) for seed in range(20)]
    return torch.cat(
        [each[:, torch.randperm(each.shape[1])] + at * size for at, each in enumerate(graphs)], 1
    )


def inputs(layer, nodes=N, edges=E, is_batch=False):
    """Without duplicate edges, whose messages would tie in one precision and not in another."""
    edge_index = random_edges(nodes, nodes, edges).unique(dim=1)
    edge_index = edge_index[:, torch.randperm(edge_index.shape[1])]
    edge_index = batch_of_graphs(nodes, edges) if is_batch else edge_index
    count = edge_index.shape[1]
    given = [torch.randn(nodes, WIDTH), edge_index]
    if isinstance(layer, InteractionBlock):
        distances = torch.rand(count) * 5
        return [*given, distances, GaussianSmearing(0, 5, 25)(distances)]
    if isinstance(layer, GINEConv):
        return [*given, torch.randn(count, 3 if layer.lin else WIDTH)]
    return [*given, torch.randn(count, 3)] if getattr(layer, "edge_dim", None) else given


LAYERS = {
    "gin": lambda: GINConv(network(), eps=0.3, train_eps=True),
    "gin reversed": lambda: GINConv(network(momentum=None), flow="target_to_source"),
    "gin in eval": lambda: GINConv(network()).eval(),
    "gin bare norm": lambda: GINConv(network(affine=False, track_running_stats=False)).eval(),
    "gin mlp": lambda: GINConv(MLP([WIDTH, 24, 1], act="gelu", act_first=True, plain_last=False, bias=False)),
    "gin activations": lambda: GINConv(
        nn.Sequential(
            nn.SiLU(), nn.Linear(WIDTH, 24), nn.LeakyReLU(0.2), nn.Tanh(), nn.Sigmoid(), nn.Dropout(0.0)
        )
    ),
    "gin dropout": lambda: GINConv(
        nn.Sequential(*network(), nn.Dropout(0.5), nn.Softplus(), nn.Linear(5, 2))
    ),
    "gine": lambda: GINEConv(network(), train_eps=True),
    "gine projected": lambda: GINEConv(network(), edge_dim=3),
    "pna": lambda: pna(edge_dim=3),
    "pna deep": lambda: pna(
        ["sum", "var"],
        ["linear", "inverse_linear", "attenuation"],
        divide_input=True,
        pre_layers=2,
        post_layers=2,
        train_norm=True,
    ),
    "schnet": lambda: InteractionBlock(WIDTH, 25, 24, 5.0),
}
ONE_OF_EACH = ["gin", "gine", "pna", "schnet"]


def build(name):
    layer = LAYERS[name]()
    for key, tensor in layer.state_dict().items():
        if "running" in key or tensor.dim() == 1:
            tensor.add_(torch.rand(tensor.shape) / 4)
    return layer, inputs(layer)


def step(layer, given, dtype=torch.float32, order=1):
    """The result, all gradients, and the buffers. The second order differentiates the gradients' squares."""
    layer = copy.deepcopy(layer).to(dtype)
    given = [
        each.to(dtype, copy=True).requires_grad_() if each.is_floating_point() else each for each in given
    ]
    leaves = [each for each in (*given, *layer.parameters()) if each.requires_grad]
    torch.manual_seed(1)
    out = layer(*given)
    loss = (out * torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype)).sin().sum()
    if order == 2:
        loss = sum(each.square().sum() for each in torch.autograd.grad(loss, leaves, create_graph=True))
    return [out, *torch.autograd.grad(loss, leaves), *layer.buffers(), torch.rand(1)]


def assert_staged():
    entries = [each for each in edgefuse.report(reset=True).layers if "Conv" in each.kind]
    assert entries and all(each.method.startswith("replays") and not each.fallbacks for each in entries), (
        entries
    )


def assert_as_accurate(layer, given, order=1):
    exact = step(layer, given, torch.float64, order)
    stock = step(layer, given, order=order)
    with edgefuse.patch():
        ours = step(layer, given, order=order)
    assert_staged()
    largest = max(each.abs().max() for each in exact[1:] if each.is_floating_point())
    for at, (mine, theirs, truth) in enumerate(zip(ours, stock, exact, strict=True)):
        assert (mine.dtype, mine.shape, mine.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
        # A bias before a batch norm has a gradient of zero, so all that is left of it is the rounding of the others.
        scale = truth.double().norm() if truth.abs().max() > 1e-9 * largest else largest
        assert (mine - truth).double().norm() <= 2 * (theirs - truth).double().norm() + 2e-6 * scale, at


@pytest.mark.parametrize("name", LAYERS)
def test_results_gradients_and_statistics_are_as_accurate_as_stocks(name):
    assert_as_accurate(*build(name))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_second_derivatives(name):
    assert_as_accurate(*build(name), order=2)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "gin reversed"])
def test_a_batch_goes_through_as_whole_graphs_with_the_same_bits_on_any_threads(name, monkeypatch):
    layer, joined = build(name)
    given = inputs(layer, is_batch=True)
    parts, run = [], WholeGraphRunner.run
    monkeypatch.setattr(WholeGraphRunner, "run", lambda *args: (parts.append(len(args[1]) - 1), run(*args)))
    with edgefuse.patch():
        step(layer, joined)
        assert not parts
        kernels = len(compiler._kernels)
        torch.set_num_threads(1)
        alone = step(layer, given)
        torch.set_num_threads(3)
        shared = step(layer, given)
    assert len(compiler._kernels) == kernels
    assert len(parts) >= 4 and min(parts) > 1
    if isinstance(layer, GINConv):  # whose every op is ours
        assert all(map(torch.equal, alone, shared))
    for order in (1, 2):
        assert_as_accurate(layer, given, order)


def test_a_batch_of_usual_size_takes_the_path_by_its_own_rule(monkeypatch):
    monkeypatch.setattr(SizeRange, "share_of_least", SHARE_OF_LEAST)
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer = GINConv(network(nn.Tanh))
    assert_as_accurate(layer, inputs(layer, 14_000, 30_000))
    with edgefuse.patch():
        layer(*inputs(layer))
    assert "so small" in str(edgefuse.report().layers[0].fallbacks)


@pytest.mark.parametrize(
    ("outruns_torch", "hidden", "is_staged"), [(True, 1024, True), (True, 24, False), (False, 1024, False)]
)
def test_a_wide_network_takes_it_sooner_where_our_products_are_faster(
    outruns_torch, hidden, is_staged, monkeypatch
):
    monkeypatch.setattr(SizeRange, "share_of_least", SHARE_OF_LEAST)
    monkeypatch.setattr(matmul, "outruns_torch", lambda: outruns_torch)
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    layer = GINConv(nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, 5)))
    given = inputs(layer, 2500, 5000)
    if is_staged:
        assert_as_accurate(layer, given)
    with edgefuse.patch():
        layer(*given)
    assert ("so small" in str(edgefuse.report().layers[-1].fallbacks)) != is_staged


def test_the_local_layer_of_gps():
    layer = GPSConv(WIDTH, GINConv(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())), heads=2)
    assert_as_accurate(layer, [*inputs(layer), torch.arange(N) // 20])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_new_sizes_compile_nothing_and_threads_change_no_bit(name):
    layer, given = build(name)
    with edgefuse.patch():
        torch.set_num_threads(1)
        alone = step(layer, given)
        kernels = len(compiler._kernels)
        torch.set_num_threads(3)
        shared = step(layer, given)
        for nodes, edges in ((6, 40), (97, 1500), (900, 1100)):
            other = inputs(layer, nodes, edges)
            torch.testing.assert_close(step(layer, other)[0], layer.forward(*other), rtol=1e-3, atol=1e-3)
    if name == "gin":  # whose every op is ours
        assert all(map(torch.equal, alone, shared))
    assert len(compiler._kernels) == kernels
    assert_staged()


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("value", [NAN, INF])
def test_values_that_are_not_finite_spread_as_in_stock(name, value):
    layer, given = build(name)
    given[0][given[1][0, 0], 3] = value
    stock = step(layer.eval(), given)
    with edgefuse.patch():
        ours = step(layer, given)
    assert_staged()
    for mine, theirs in zip(ours[:2], stock[:2], strict=True):
        assert torch.equal(mine.isfinite(), theirs.isfinite())


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_tied_messages_share_the_gradient_as_in_stock(scale):
    """With weights of zero, torch counts the zero that its scatter starts from as one more tie."""
    layer, (x, edge_index, edge_attr) = build("pna")
    for parameter in layer.pre_nns.parameters():
        parameter.data.mul_(8 * scale).round_()
    for parameter in layer.edge_encoder.parameters():
        parameter.data.mul_(2).round_()
    given = [x.round(), edge_index.repeat(1, 2), edge_attr.round().repeat(2, 1)]
    assert_as_accurate(layer, given)


def test_subnormal_gaussians_keep_their_gradient():
    layer, given = build("schnet")
    given[3][:, 0] = 1e-40
    with edgefuse.patch():
        layer(*given).sum().backward()
    assert_staged()
    exact = copy.deepcopy(layer).double()
    exact.zero_grad()
    exact(given[0].double(), given[1], given[2].double(), given[3].double()).sum().backward()
    expected = exact.mlp[0].weight.grad[:, 0]
    assert (layer.mlp[0].weight.grad[:, 0] - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["gin reversed", "gine", "pna"])
def test_what_stock_does_not_save_may_be_overwritten_before_backward(name):
    layer, (x, edge_index, *others) = build(name)
    layer.requires_grad_(name != "gine")
    x.requires_grad_()
    gradients = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        rows = x * 1
        out = layer(rows, edge_index, *others).relu_()
        rows.zero_()
        gradients.append(torch.autograd.grad(out.square().sum(), x))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert_staged()


def test_strided_inputs_and_gradients():
    layer, (x, edge_index) = build("gin")
    x = x.t().contiguous().t().requires_grad_()
    edge_index = edge_index.t().contiguous().t()
    stock = torch.autograd.grad(layer(x, edge_index).sum(), x)
    with edgefuse.patch():
        torch.testing.assert_close(
            torch.autograd.grad(layer(x, edge_index).sum(), x), stock, rtol=1e-4, atol=1e-4
        )
    assert_staged()


def test_lazy_inputs(small_stages):
    layer, (x, edge_index, edge_attr) = build("gine")
    table = edge_attr[:4].clone().requires_grad_()
    kinds = torch.randint(4, edge_index.shape[1:])

    def given():
        return x, edge_index, functional.embedding(kinds, table) * 2

    stock = outputs_and_gradients(layer, given, [table])
    with edgefuse.patch():
        assert type(given()[2]) is not torch.Tensor
        torch.testing.assert_close(outputs_and_gradients(layer, given, [table]), stock, rtol=1e-3, atol=1e-3)
    assert_staged()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_hook_on_any_submodule_sees_what_it_would_in_stock(name):
    layer, given = build(name)
    for module in list(layer.modules())[1:]:
        seen = []
        handle = module.register_forward_hook(lambda _, __, out, seen=seen: seen.append(copy.deepcopy(out)))
        with torch.no_grad():
            layer(*given)
            stock = seen.copy()
            seen.clear()
            with edgefuse.patch(), pytest.MonkeyPatch.context() as patch:
                patch.delenv("EDGEFUSE_BACKEND")
                layer(*given)
        handle.remove()
        torch.testing.assert_close(seen, stock, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("home", "name"), [(functional, "batch_norm"), (functional, "relu"), (torch, "relu")]
)
def test_a_replaced_function_runs(home, name, monkeypatch):
    layer, given = build("gin")
    monkeypatch.setattr(home, name, lambda x, *_, **__: x * 3)
    stock = layer(*given)
    with edgefuse.patch():
        torch.testing.assert_close(layer(*given), stock, rtol=1e-4, atol=1e-4)
    assert_staged()


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("node", [-1, N, 1 << 32])
def test_a_bad_index_raises(name, node):
    layer, given = build(name)
    given[1][0, 5] = node
    with edgefuse.patch(), pytest.raises((IndexError, ValueError)):
        layer(*given)


def test_inference_mode_then_training():
    layer, given = build("gin in eval")
    with edgefuse.patch(), torch.inference_mode():
        out = layer(*given)
    torch.testing.assert_close(out, layer(*given), rtol=1e-4, atol=1e-4)
    edgefuse.report(reset=True)
    assert_as_accurate(layer.train(), given)


@pytest.mark.parametrize("name", ["gin", "pna", "schnet"])
def test_a_batch_of_gradients(name):
    layer, (x, *others) = build(name)
    x.requires_grad_()
    found = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        out = layer(x, *others)
        seeds = torch.linspace(-1, 1, 2 * out.numel()).view(2, *out.shape)
        found.append(torch.autograd.grad(out, x, seeds, is_grads_batched=True))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert_staged()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_torchs_ops_take_over_if_compiling_fails(name, monkeypatch):
    def fail(*_):
        raise CompileError("no")

    monkeypatch.delenv("EDGEFUSE_BACKEND")
    monkeypatch.setattr(stage_graphs, "replay", fail)
    with pytest.warns(Warning, match="cannot compile"):
        assert_as_accurate(*build(name))


def test_a_checkpoint_and_a_plan_take_the_other_paths():
    layer, (x, edge_index) = build("gin in eval")
    x.requires_grad_()
    expected = layer(x, edge_index)
    with edgefuse.patch():
        out = checkpoint(layer, x, edge_index, use_reentrant=False)
        gradients = [torch.autograd.grad(each.square().sum(), x) for each in (out, expected)]
        assert edgefuse.report().layers[0].method.startswith("aggregates")
        plan = edgefuse.freeze(layer, x.detach(), edge_index)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(plan(x.detach()), expected, rtol=1e-4, atol=1e-4)
