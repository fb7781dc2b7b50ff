import pytest
import torch
from hypothesis import given, strategies

from edgefuse import Graph, spmm
from tests.support import BACKENDS, INF, NAN, REDUCTIONS, column, edges, expect, graphs, oracle, random_edges

TWO_INTO_ONE = edges("0>2 1>2")


@pytest.fixture(params=BACKENDS, autouse=True)
def _backend(request, monkeypatch, _clean_state):
    monkeypatch.setenv("EDGEFUSE_BACKEND", request.param)


def gradient(x, reduce, edge_index=TWO_INTO_ONE):
    return torch.autograd.grad(spmm(Graph(edge_index, 3), x, reduce=reduce).sum(), x)[0]


@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(case=graphs(), width=strategies.sampled_from([1, 3, 16, 47, 300]), weighted=strategies.booleans())
def test_values_and_gradients_match_the_oracle(reduce, case, width, weighted):
    edge_index, sources, targets = case
    leaves = [torch.randn(sources, width, dtype=torch.float64, requires_grad=True)]
    leaves += [torch.randn(edge_index.shape[1], dtype=torch.float64, requires_grad=True)] * weighted
    out = spmm(Graph(edge_index, (sources, targets)), *leaves, reduce=reduce)
    expected, seed = oracle(edge_index, targets, *leaves, reduce=reduce), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        torch.autograd.grad(out, leaves, seed), torch.autograd.grad(expected, leaves, seed)
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_dtype_is_the_rounded_exact_result(dtype, reduce):
    edge_index = random_edges(60, 30, 900)
    # Eighths and powers of two make every product exact, so ties are the same in each precision.
    x = (torch.randint(-32, 32, (60, 21)) / 8).to(dtype).requires_grad_()
    weight = (2.0 ** torch.randint(-2, 2, (900,))).to(dtype).requires_grad_()
    out, expected = (
        spmm(Graph(edge_index, (60, 30)), x, weight, reduce),
        oracle(edge_index, 30, x, weight, reduce),
    )
    seed = torch.randn_like(out)
    torch.testing.assert_close(out, expected.to(dtype), rtol=0, atol=0)
    ours, exact = (
        torch.autograd.grad(out, (x, weight), seed),
        torch.autograd.grad(expected, (x, weight), seed.double()),
    )
    torch.testing.assert_close(ours, exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_as_torch_does(dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, -1)
    weight = torch.full((256,), 1.37, dtype=dtype)
    out = spmm(Graph(torch.arange(256).expand(2, -1)), x, weight, "max")
    torch.testing.assert_close(out, x * weight[0], rtol=0, atol=0, equal_nan=True)


def test_a_rounded_maximum_still_finds_its_edge():
    x, weight = torch.randn(50, 9).bfloat16().requires_grad_(), torch.rand(50).bfloat16() + 0.5
    graph = Graph(torch.stack([torch.arange(50), torch.zeros(50, dtype=torch.long)]), (50, 1))
    spmm(graph, x, weight, "max").sum().backward()
    torch.testing.assert_close((x.grad.float() / weight[:, None]).sum(0), torch.ones(9), rtol=0.02, atol=0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_second_derivatives(reduce):
    graph = Graph(edges("0>2 1>2 3>0 1>0 2>2 3>2"), 4)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (6,))]
    assert torch.autograd.gradgradcheck(lambda x, weight: spmm(graph, x, weight, reduce), leaves)


@pytest.mark.parametrize(("reduce", "wanted"), [("sum", [4, 4, 0]), ("mean", [1, 1, 0]), ("max", [0, 2, 0])])
def test_gradient_of_a_gradient(reduce, wanted):
    x = column(2, 3, 0, grad=True)
    (first,) = torch.autograd.grad(
        spmm(Graph(TWO_INTO_ONE), x, reduce=reduce).square().sum(), x, create_graph=True
    )
    expect(torch.autograd.grad(first.sum(), x)[0], wanted)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_transforms(reduce):
    edge_index, x, tangent = random_edges(6, 6, 20), torch.randn(6, 2).double(), torch.randn(6, 2).double()
    graph = Graph(edge_index, 6)

    def ours(x):
        return spmm(graph, x, reduce=reduce)

    def exact(x):
        return oracle(edge_index, 6, x, reduce=reduce)

    torch.testing.assert_close(
        torch.func.jvp(ours, (x,), (tangent,)), torch.func.jvp(exact, (x,), (tangent,))
    )
    torch.testing.assert_close(
        torch.vmap(ours)(torch.stack([x, tangent])), torch.stack([exact(x), exact(tangent)])
    )
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(ours, x, vectorize=True), jacobian(exact, x))
    torch.testing.assert_close(ours(x), exact(x))  # nothing cached above is left wrapped


def test_empty_rows_are_zero():
    expect(spmm(Graph(TWO_INTO_ONE), column(-3, -7, 5), reduce="max"), [0, 0, -3])
    expect(spmm(Graph(TWO_INTO_ONE), column(-3, -7, 5), reduce="min"), [0, 0, -7])


def test_ties_share_the_gradient():
    expect(gradient(column(4, 4, 1, grad=True), "max"), [0.5, 0.5, 0])


def test_a_maximum_of_zero_has_the_true_gradient():
    expect(gradient(column(0, -2, 1, grad=True), "max"), [1, 0, 0])


def test_duplicates_are_never_merged():
    graph, x = Graph(edges("0>2 0>2 1>2")), column(3, 9, 0)
    expect(torch.cat([spmm(graph, x, reduce=reduce)[2] for reduce in ("sum", "mean")]), [15, 5])
    expect(
        torch.cat([spmm(graph, x, torch.tensor([2.0, 2, 1]), reduce)[2] for reduce in REDUCTIONS]),
        [21, 7, 9, 6],
    )


def test_a_weighted_mean_divides_by_the_edge_count():
    expect(spmm(Graph(TWO_INTO_ONE), column(2, 10, 0), torch.tensor([3, 0.5]), "mean"), [0, 0, 5.5])
    expect(spmm(Graph(TWO_INTO_ONE), column(2, 10, 0), torch.tensor([3, 0]), "mean"), [0, 0, 3])


def test_weights_and_their_gradient_are_in_the_callers_order():
    weight = torch.tensor([3, 0.5], requires_grad=True)
    out = spmm(Graph(edges("1>2 0>2")), column(2, 10, 0), weight)
    expect(out, [0, 0, 31])
    expect(torch.autograd.grad(out.sum(), weight)[0], [10, 2])


def test_the_weight_gradient_is_a_dot_product_on_each_edge():
    x, weight = torch.tensor([[1.0, 2], [3, 4]]), torch.ones(3, requires_grad=True)
    expect(torch.autograd.grad(spmm(Graph(edges("1>1 0>1 0>1")), x, weight), weight, x)[0], [25, 11, 11])


@pytest.mark.cpu_tensors
def test_weights_changed_in_place_are_noticed():
    graph, weight = Graph(edges("1>2 0>2")), torch.tensor([3, 0.5])
    for factor in (1, 2, 1):
        weight.numpy()[:] = [3 * factor, 0.5 * factor]
        expect(spmm(graph, column(2, 10, 0), weight), [0, 0, 31 * factor])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(("nodes", "width"), [(2, 1), (0, 3), (2, 0)])
def test_nothing_to_add(reduce, nodes, width):
    x, weight = torch.ones(nodes, width, requires_grad=True), torch.ones(0, requires_grad=True)
    out = spmm(Graph(edges(), nodes), x, weight, reduce)
    out.sum().backward()
    assert torch.equal(out, torch.zeros(nodes, width))
    assert torch.equal(x.grad, torch.zeros(nodes, width))
    assert weight.grad.shape == (0,)


def test_bipartite():
    expect(spmm(Graph(edges("2>0 1>0"), (3, 2)), column(1, 2, 4)), [6, 0])


@pytest.mark.parametrize(
    "view",
    [
        lambda: torch.randn(30, 40)[:, ::2],
        lambda: torch.randn(30, 40)[:, 3:20],
        lambda: torch.randn(60, 7)[::2],
        lambda: torch.randn(7, 30).t(),
        lambda: torch.randn(1, 7).expand(30, 7),
        lambda: torch.randn(30, 1).expand(30, 7),
        lambda: torch.randn(30, 7, dtype=torch.complex64).conj().imag,
    ],
)
def test_strides(view):
    graph, x, weight = Graph(random_edges(30, 30, 200), 30), view(), torch.rand(400)[::2]
    assert torch.equal(spmm(graph, x, weight), spmm(graph, x.clone().contiguous(), weight.contiguous()))


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_nan_and_infinity(reduce):
    graph = Graph(TWO_INTO_ONE)
    expect(spmm(graph, column(NAN, 2, 0), reduce=reduce), [0, 0, NAN])
    expect(spmm(graph, column(2, NAN, 0), reduce=reduce), [0, 0, NAN])
    expect(spmm(graph, column(INF, -INF, 0), reduce=reduce), [0, 0, INF if reduce == "max" else -INF])
    expect(spmm(Graph(edges("0>1")), column(-INF, 0), reduce=reduce), [0, -INF])
    expect(spmm(graph, column(INF, 1, 0), torch.tensor([0.0, 1]), reduce), [0, 0, NAN])
    expect(spmm(graph, column(INF, 1, 0), torch.tensor([0.0, 1])), [0, 0, NAN])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_summed_in_float32(dtype):
    graph = Graph(torch.stack([torch.arange(3000), torch.zeros(3000, dtype=torch.long)]), (3000, 2))
    x = (torch.arange(3000) < (1000 if dtype == torch.bfloat16 else 3000)).to(dtype)
    expect(spmm(graph, x), [int(x.count_nonzero()), 0])


def test_mixed_types_promote():
    x, weight = column(2, 10, 0, grad=True), torch.tensor([3, 0.5], dtype=torch.float64, requires_grad=True)
    out = spmm(Graph(TWO_INTO_ONE), x, weight)
    out.sum().backward()
    assert (out.dtype, x.grad.dtype, weight.grad.dtype) == (torch.float64, torch.float32, torch.float64)
    with torch.autocast("cpu"):
        assert spmm(Graph(TWO_INTO_ONE), x).dtype == torch.float32


def test_batches_have_their_nodes_second_to_last():
    expect(spmm(Graph(TWO_INTO_ONE), torch.arange(6.0).view(2, 3, 1)), [0, 0, 1, 0, 0, 7])


def test_inference_mode_then_training():
    with torch.inference_mode():
        graph = Graph.from_sparse(torch.tensor([[0.0, 2], [4, 4]]).to_sparse())
        expect(spmm(graph, column(1, 5), reduce="mean"), [10, 12])
    x = column(1, 5, grad=True)
    spmm(graph, x, reduce="mean").sum().backward()
    expect(x.grad, [2, 4])


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_x_may_be_changed_in_place_afterwards(reduce):
    leaf, weight = column(2, 10, 0, grad=True), torch.tensor([3, 0.5], requires_grad=True)
    x = leaf * 1
    x += spmm(Graph(TWO_INTO_ONE), x, weight, reduce)
    x.sum().backward()
    expect(weight.grad, [2, 10] if reduce == "sum" else [2, 0])


def test_the_result_is_an_ordinary_tensor():
    out = spmm(Graph(edges("0>1"), 2**15), torch.ones(2**15, 64))
    assert out.resize_(2**15 + 1, 64)[:2, 0].tolist() == [0, 1]


def test_inside_torch_compile():
    graph, x = Graph(TWO_INTO_ONE), column(2, 10, 0, grad=True)

    @torch.compile(backend="aot_eager")
    def step(x):
        out = spmm(graph, x * 2, reduce="mean") + 1
        out.sum().backward()
        return out

    expect(step(x), [1, 1, 13])
    expect(x.grad, [1, 1, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 4),), ValueError, r"x has shape \[2, 4\], but the graph has 3 source nodes"),
        ((torch.ones(3, 4, dtype=torch.long),), TypeError, "x is torch.int64"),
        (([1.0, 2, 3],), TypeError, "x must be a torch tensor"),
        ((torch.eye(3, device="cpu").to_sparse(),), TypeError, "x must be dense"),
        ((torch.ones(3, 4), torch.ones(3)), ValueError, r"weight has shape \[3\], but the graph has 2 edges"),
        ((torch.ones(3, 4), "mean"), TypeError, "weight must be a torch tensor"),
        ((torch.ones(3, 4).cpu(), torch.ones(2, device="meta")), ValueError, "weight is on meta"),
        ((torch.ones(3, 4), None, "prod"), ValueError, "reduce is 'prod'"),
    ],
)
def test_bad_arguments_are_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        spmm(Graph(TWO_INTO_ONE), *arguments)


def test_an_edge_index_is_not_a_graph():
    with pytest.raises(TypeError, match=r"build one with Graph\(edge_index"):
        spmm(TWO_INTO_ONE, torch.ones(3, 1))
