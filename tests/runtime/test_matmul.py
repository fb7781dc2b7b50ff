"""Our matrix products against float64."""

import pytest
import torch
from torch_geometric.nn import GATConv, GATv2Conv, GCN2Conv, GCNConv, GraphConv, SAGEConv, TransformerConv

from edgefuse.backends.cpu import memory, products
from edgefuse.jit import compiler
from edgefuse.jit.target import Target, host
from edgefuse.pyg.blocks.projections import linear
from edgefuse.runtime import matmul as module
from edgefuse.runtime.matmul import project
from tests.support import INF, NAN, assert_like_stock, random_edges

pytestmark = pytest.mark.skipif(not module.has_fast_kernels(), reason="this CPU keeps torch's products")
ROWS = 1031


@pytest.fixture
def ran(monkeypatch):
    """For each of our products, whether it skipped zeros."""
    monkeypatch.setattr(module, "MIN_MULTIPLY_ADDS", 0)
    calls = []
    for name, position in (("multiply", 2), ("weight_gradient", 2)):

        def spy(*arguments, real=getattr(products, name), position=position):
            calls.append(any(arguments[position : position + 1]))
            return real(*arguments)

        monkeypatch.setattr(products, name, spy)
    return calls


def words(features, share=0.03):
    return torch.rand(ROWS, features) * (torch.rand(ROWS, features) < share)


def results(function, *tensors, dtype=torch.float32):
    leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return [
        out,
        *torch.autograd.grad(out, leaves, torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype)),
    ]


def assert_as_accurate(ours, stock, *tensors):
    runs = (results(ours, *tensors), results(stock, *tensors), results(stock, *tensors, dtype=torch.float64))
    for mine, theirs, exact in zip(*runs, strict=True):
        lone_sum = ROWS**0.5 * (exact.numel() == 1)  # may cancel, and then its partial sums set the error
        ulp = torch.finfo(torch.float32).eps * exact.abs().max().clamp_min(lone_sum)
        assert (mine - exact).abs().max() <= 2 * (theirs - exact).abs().max() + 4 * ulp
        assert mine.is_contiguous()


@pytest.mark.parametrize(("features", "width"), [(1, 1), (10, 2), (7, 24), (193, 17), (600, 47), (64, 130)])
def test_dense(features, width, ran):
    tensors = torch.randn(ROWS, features), torch.randn(width, features), torch.randn(width)
    assert_as_accurate(linear, torch.nn.functional.linear, *tensors)
    assert ran == [False] * 3


@pytest.mark.parametrize("rows", [ROWS - 1, ROWS])
def test_a_large_weight_is_ours_from_a_number_of_rows_on(rows, ran, monkeypatch):
    monkeypatch.setattr(module, "_MIN_ROWS_FOR_LARGE_WEIGHT", ROWS)
    monkeypatch.setattr(module, "outruns_torch", lambda: False)
    tensors = torch.randn(rows, 531), torch.randn(277, 531), torch.randn(277)
    assert_as_accurate(linear, torch.nn.functional.linear, *tensors)
    assert len(ran) == (3 if rows == ROWS else 0)


@pytest.mark.parametrize(("share", "calls"), [(0.03, [True, False, True]), (0.2, [])])
def test_with_fewer_rows_it_is_ours_for_a_bag_of_words(share, calls, ran, monkeypatch):
    monkeypatch.setattr(module, "outruns_torch", lambda: False)
    tensors = words(531, share), torch.randn(277, 531), torch.randn(277)
    assert_as_accurate(linear, torch.nn.functional.linear, *tensors)
    assert ran == calls


@pytest.mark.parametrize(
    ("cpu", "has_mkl", "calls"),
    [("znver5", True, 3), ("znver5", False, 0), ("znver4", True, 0), ("sapphirerapids", True, 0)],
)
def test_and_where_mkl_leaves_half_of_the_multipliers_idle(cpu, has_mkl, calls, ran, monkeypatch):
    target = Target("x86_64-unknown-linux-gnu", cpu, frozenset({"avx", "avx2", "fma", "avx512f"}))
    monkeypatch.setattr(module, "host", lambda: target)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    tensors = torch.randn(ROWS, 531), torch.randn(277, 531), torch.randn(277)
    assert_as_accurate(linear, torch.nn.functional.linear, *tensors)
    assert len(ran) == calls


def with_residual(x, weight):
    return module.project_with_residual(x, weight, 0.7)


def stock_with_residual(x, weight):
    return torch.addmm(x, x, weight.t(), beta=0.7)


@pytest.mark.parametrize("width", [1, 19, 64, 275])
def test_a_residual_of_rows_with_gaps(width, ran):
    ours, stock = (
        lambda x, weight, function=function: function(x[:, :width], weight)
        for function in (with_residual, stock_with_residual)
    )
    assert_as_accurate(ours, stock, torch.randn(ROWS, width + 3), torch.randn(width, width))
    assert len(ran) == 3


def test_second_derivatives_of_a_residual(ran):
    def curvature(function):
        return lambda x, weight: torch.autograd.grad(function(x, weight).tanh().sum(), x, create_graph=True)[
            0
        ]

    tensors = torch.randn(ROWS, 9), torch.randn(9, 9)
    runs = [results(curvature(function), *tensors) for function in (with_residual, stock_with_residual)]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-3)
    assert ran


@pytest.mark.parametrize("value", [1.0, NAN, INF])
@pytest.mark.parametrize(
    "options",
    [(0.1, 0.5, 2), (0.001, 0.5, 2), (1.0, 0.5, 2), (0.3,), (0.3, 0.5, 1, False)],
    ids=["usual", "tiny alpha", "only x_0", "no identity", "two weights"],
)
def test_the_identity_mapping_of_gcn2_is_a_residual(options, value, ran):
    leaves = [torch.randn(ROWS, 19, requires_grad=True) for _ in range(2)]
    for leaf in leaves:
        leaf.data[5, 7] = value
    arguments = (*leaves, random_edges(ROWS, ROWS, 4000))
    assert_like_stock(GCN2Conv(19, *options), arguments, leaves, rtol=1e-4, atol=1e-3)
    assert ran


@pytest.mark.parametrize(("features", "width"), [(128, 64), (193, 71), (500, 47), (385, 200)])
def test_bags_of_words(features, width, ran):
    tensors = words(features), torch.randn(width, features), torch.randn(width)
    assert_as_accurate(linear, torch.nn.functional.linear, *tensors)
    assert ran == [True, False, True]


@pytest.mark.parametrize(
    ("cpu", "share", "width", "skips"),
    [("znver4", 0.35, 128, True), ("icelake-server", 0.35, 128, False), ("znver4", 0.1, 16, False)],
)
def test_zeros_are_skipped_sooner_where_products_are_slower(cpu, share, width, skips, monkeypatch):
    monkeypatch.setattr(module, "host", lambda: Target("x86_64", cpu, frozenset({"avx512f"})))
    assert module._is_sparse([words(500, share)], [([torch.randn(width, 500)], None)]) == skips


def test_bits_do_not_depend_on_the_cpus_choice_to_skip_zeros(ran, monkeypatch):
    tensors, runs = (words(500, 0.35), torch.randn(128, 500), torch.randn(128)), []
    for cpu in ("znver4", "icelake-server"):
        monkeypatch.setattr(
            module, "host", lambda cpu=cpu: Target("x86_64", cpu, frozenset({"avx2", "fma", "avx512f"}))
        )
        runs.append(results(linear, *tensors))
    assert ran == [True, False, True, False, False, False]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(("features", "width"), [(128, 5), (193, 71), (256, 64), (257, 47), (1100, 64)])
def test_skipping_zeros_changes_no_bit(features, width):
    x, gradient = words(features, 0.2), torch.randn(ROWS, width)
    projection = ([torch.randn(width, features)], torch.randn(width))
    runs = [
        [*products.multiply([x], [projection], sparse), *products.weight_gradient([gradient], x, sparse)[0]]
        for sparse in (False, True)
    ]
    for dense, skipped in zip(*runs, strict=True):
        assert torch.equal(dense.view(torch.int32), skipped.view(torch.int32))


def test_the_gradient_of_a_bias_is_ours_when_the_weight_is_frozen(ran):
    """Torch's sum runs in another order on each vector width."""
    bias, gradient = torch.randn(24, requires_grad=True), torch.randn(ROWS, 24)
    linear(torch.randn(ROWS, 9), torch.randn(24, 9), bias).backward(gradient)
    torch.testing.assert_close(bias.grad, gradient.double().sum(0).float(), rtol=1e-5, atol=2e-5)
    assert len(ran) == 2


@pytest.mark.parametrize("width", [16, 40, 144])
def test_streamed_results_have_the_same_bits(width, ran, monkeypatch):
    tensors = torch.randn(ROWS, 48), torch.randn(width, 48), torch.randn(width)
    plain = results(linear, *tensors)
    monkeypatch.setattr(memory, "_MIN_STREAMED_BYTES", 0)
    assert memory.is_streamed(plain[0])
    torch.testing.assert_close(results(linear, *tensors), plain, rtol=0, atol=0)


@pytest.mark.parametrize("poison", ["x", "weight", "gradient"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_skipped_zeros_still_spread_nan(poison, value, ran):
    tensors = {"x": words(200), "weight": torch.randn(64, 200), "gradient": torch.randn(ROWS, 64)}
    tensors[poison][5, 7], runs = value, []
    for function in (linear, torch.nn.functional.linear):
        out = function(tensors["x"], tensors["weight"].requires_grad_())
        runs.append([out, *torch.autograd.grad(out, tensors["weight"], tensors["gradient"])])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert ran == [poison != "weight", poison == "x"]


@pytest.mark.parametrize("make", [torch.randn, lambda rows, features: words(features)])
@pytest.mark.parametrize("size", [1e-42, 1e-38, 1e28, 1e35])
def test_subnormal_and_huge_gradients_keep_their_digits(make, size, ran):
    x, gradient = make(ROWS, 200), torch.randn(ROWS, 64) * size
    weight, bias = torch.randn(64, 200, requires_grad=True), torch.randn(64, requires_grad=True)
    found = torch.autograd.grad(linear(x, weight, bias), [weight, bias], gradient)
    for mine, exact in zip(
        found, (gradient.double().t() @ x.double(), gradient.double().sum(0)), strict=True
    ):
        assert (mine - exact).abs().max() <= 1e-6 * exact.abs().max() + 2.0**-149
    assert len(ran) == 2


def test_several_inputs_and_projections_with_strides(ran):
    def ours(x, y, a, b, bias):
        first, second, _ = project(
            [x[:, ::2], y[:, :9]], [([a.t(), b], bias), ([a.t() * 2, b], None), ([a.t(), b], None)]
        )
        return first * second

    def stock(x, y, a, b, bias):
        return (x[:, ::2] @ a + y[:, :9] @ b.t() + bias) * (x[:, ::2] @ a * 2 + y[:, :9] @ b.t())

    tensors = [torch.randn(shape) for shape in ((ROWS, 40), (ROWS, 12), (20, 11), (11, 9), (11,))]
    torch.testing.assert_close(results(ours, *tensors), results(stock, *tensors), rtol=1e-4, atol=1e-2)
    assert len(ran) == 1 + 2 + 2


@pytest.mark.parametrize("make", [torch.randn, lambda rows, features: words(features)])
def test_projections_that_share_a_pass_keep_their_own_bits(make, ran):
    x = make(ROWS, 413)
    factors = [(torch.randn(width, 413), torch.randn(width)) for width in (70, 53, 70, 70)]
    leaves = [tensor.requires_grad_() for pair in factors for tensor in pair]
    gradients, runs = [torch.randn(ROWS, len(bias)) for _, bias in factors], []
    together = project([x], [([weight], bias) for weight, bias in factors])
    assert len(ran) == 2
    for outputs in (together, [linear(x, *pair) for pair in factors]):
        runs.append([*outputs, *torch.autograd.grad(outputs, leaves, gradients)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("unpack", [lambda saved: saved[:-1], lambda saved: saved.bfloat16()])
@pytest.mark.parametrize("learned", [0, 1])
def test_a_hook_that_returns_another_tensor_gets_torchs_error(unpack, learned, ran):
    tensors = [torch.randn(ROWS, 9), torch.randn(5, 9)]
    tensors[learned].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
        out = linear(*tensors)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|same dtype"):
        out.sum().backward()
    assert len(ran) == 1


def test_second_derivatives(ran):
    def curvature(function):
        return lambda x, weight: torch.autograd.grad(function(x, weight).tanh().sum(), x, create_graph=True)[
            0
        ]

    tensors = torch.randn(ROWS, 9), torch.randn(5, 9)
    runs = [results(curvature(function), *tensors) for function in (linear, torch.nn.functional.linear)]
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-3)
    assert ran


def test_a_wrong_shape_is_torchs_error(ran):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(torch.randn(ROWS, 9), torch.randn(5, 10))
    assert not ran


@pytest.mark.parametrize("make", [torch.randn, lambda rows, features: words(features)])
def test_bits_depend_neither_on_threads_nor_on_the_vector_width(make, ran, monkeypatch):
    tensors, runs = (make(ROWS, 300), torch.randn(70, 300), torch.randn(70)), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        runs.append(results(linear, *tensors))
    monkeypatch.setattr(compiler, "_kernels", {})
    for features in ({"sse2"}, {"avx512f"}):  # LLVM splits or joins these vectors for the real CPU
        other = type(host())(host().triple, host().cpu, frozenset(features))
        optimise = compiler._optimised
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "_kernels", {})
            patch.setattr(products, "host", lambda other=other: other)
            patch.setattr(
                compiler,
                "_optimised",
                lambda target, generator, given, other=other, optimise=optimise: optimise(
                    target, as_for(other, generator), given
                ),
            )
            runs.append(results(linear, *tensors))
    torch.testing.assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)


def as_for(target, generator):
    def generate(k, *parameters):
        k.target = target
        generator(k, *parameters)

    return generate


@pytest.mark.parametrize("kind", [GCNConv, SAGEConv, GraphConv, GATConv, GATv2Conv, TransformerConv])
@pytest.mark.parametrize(("features", "width"), [(200, 64), (10, 24)])
def test_inside_layers(kind, features, width, ran):
    x = words(features).requires_grad_()
    assert_like_stock(kind(features, width), (x, random_edges(ROWS, ROWS, 4000)), [x], rtol=1e-3, atol=1e-3)
    assert ran[0] == (features == 200)


def test_a_frozen_projection_needs_no_gradient(ran):
    weights = torch.randn(4, 9), torch.randn(4, 9, requires_grad=True)
    outputs = project([torch.randn(ROWS, 9)], [([weight], None) for weight in weights])
    assert ([out.requires_grad for out in outputs], len(ran)) == ([False, True], 1)


@pytest.mark.cpu_kernels
@pytest.mark.cpu_tensors
@pytest.mark.parametrize(
    ("order", "kernels"), [((0, 1, 2), 3), ((1, 0, 2), 0)], ids=["contiguous", "permuted"]
)
def test_a_batch_of_matrices_is_one_product(order, kernels, ran):
    x, weight, bias = torch.randn(5, 211, 20).permute(order), torch.randn(9, 20), torch.randn(9)
    ours = results(lambda *tensors: linear(*tensors).relu_(), x, weight, bias)
    exact = results(
        lambda *tensors: torch.nn.functional.linear(*tensors).relu(), x, weight, bias, dtype=torch.float64
    )
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert len(ran) == kernels
