"""`bmm` and `einsum` on gathered rows: dot products, and products with a matrix that was gathered for each row."""

import pytest
import torch
from torch_geometric.nn import RGATConv

import edgefuse
from edgefuse.backends.cpu import typed_products
from edgefuse.frontend.lazy.tensor import Lazy
from tests.support import ours_stock_and_exact, outputs_and_gradients, random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

NODES, EDGES, TYPES, DEPTH, WIDTH = 60, 700, 7, 20, 12
einsum = torch.einsum

DOTS = {
    "einsum": lambda a, b: einsum("ij,ij->i", a, b),
    "bmm": lambda a, b: torch.bmm(a.unsqueeze(1), b.unsqueeze(2)),
    "matmul": lambda a, b: a[:, None] @ b[:, :, None],
    "heads": lambda a, b: einsum("ehd,ehd->eh", a.view(-1, 2, 10), b.view(-1, 2, 10)),
    "of a message": lambda a, b: einsum("ij,ij->i", (a - b).tanh(), b),
}
# Each takes the rows at both ends, and each edge's [DEPTH, WIDTH] matrix.
PRODUCTS = {
    "bmm": lambda a, b, w: torch.bmm(a.unsqueeze(1), w),
    "matrix first": lambda a, b, w: w @ a[:, :WIDTH, None],
    "transposed": lambda a, b, w: w.mT.bmm(a.unsqueeze(2)),
    "einsum": lambda a, b, w: einsum("ei,eio->eo", a, w),
    "einsum that transposes": lambda a, b, w: einsum("eo,eio->ei", a[:, :WIDTH], w),
    "bilinear": lambda a, b, w: einsum("ei,eio,eo->e", a, w, b[:, :WIDTH]),
    "used twice": lambda a, b, w: einsum("ei,eio->eo", a, w) * einsum("ei,eio->eo", b, w),
    "plain rows": lambda a, b, w: einsum("ei,eio->eo", torch.randn(EDGES, DEPTH).to(w.dtype), w),
}


def leaves(dtype=torch.float32):
    torch.manual_seed(0)
    z = torch.randn(NODES, DEPTH).to(dtype).requires_grad_()
    return z, torch.randn(TYPES, DEPTH, WIDTH).to(dtype).requires_grad_()


def gathered(z, weight):
    sources, targets = random_edges(NODES, NODES, EDGES)
    return z[sources], z[targets], weight[(sources + targets) % (TYPES - 1)]  # the last type has no edge


def results(program, dtype):
    tensors = leaves(dtype)
    out = program(*gathered(*tensors))
    out.backward(torch.linspace(-1, 2, out.numel()).view(out.shape).to(dtype))
    return [out.detach() + 0, *(each.grad for each in tensors if each.grad is not None)]


def assert_as_exact_as_stock(program):
    triples, _ = ours_stock_and_exact(lambda dtype: results(program, dtype))
    for mine, theirs, true in triples:
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert (mine - true).abs().max() <= 2 * (theirs - true).abs().max() + 1e-6 * true.abs().max()


def stored_widths():
    return {int(cause.rpartition(" ")[2]) for layer in edgefuse.report().layers for cause in layer.made_real}


@pytest.mark.parametrize("name", DOTS)
def test_a_dot_product_stores_no_rows(name, small_stages):
    assert_as_exact_as_stock(lambda a, b, _: DOTS[name](a, b))
    assert edgefuse.report().layers
    assert stored_widths() == set()


@pytest.mark.parametrize("name", PRODUCTS)
def test_no_edge_gets_a_matrix_of_its_own(name, small_stages, monkeypatch):
    sums, summed = [], typed_products.weight_gradient
    monkeypatch.setattr(typed_products, "weight_gradient", lambda *args: sums.append(1) or summed(*args))
    assert_as_exact_as_stock(PRODUCTS[name])
    assert max(stored_widths()) <= DEPTH
    assert len(sums) == (2 if name == "used twice" else 1)


def test_the_matrices_may_have_other_uses(small_stages):
    assert_as_exact_as_stock(lambda a, b, w: einsum("ei,eio->eo", a, w) + w.square().sum(1))


@pytest.mark.parametrize("name", ["bmm", "transposed", "used twice"])
def test_the_gradient_of_the_gathered_matrices_can_be_read(name, small_stages):
    def gradients():
        z, weight = leaves()
        a, b, w = gathered(z, weight)
        w.retain_grad()
        w.register_hook(lambda gradient: gradient * 2)
        PRODUCTS[name](a, b, w).tanh().sum().backward()
        return w.grad, weight.grad

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("program", [PRODUCTS["einsum"], lambda a, b, _: DOTS["heads"](a, b)])
def test_second_derivatives(program, small_stages):
    def twice(a, b, w):
        first = torch.autograd.grad(
            program(a, b, w).square().sum(), (a, w), create_graph=True, allow_unused=True
        )
        return sum(each.flatten(1).square().sum(1) for each in first if each is not None)

    assert_as_exact_as_stock(twice)


def test_the_table_may_change_after_the_gather(small_stages):
    def gradients():
        z, weight = leaves()
        table = weight * 1
        a, b, w = gathered(z, table)
        table.zero_()
        PRODUCTS["einsum"](a, b, w).square().sum().backward()
        return z.grad, weight.grad

    stock = gradients()
    with edgefuse.patch():
        torch.testing.assert_close(gradients(), stock, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_reaches_what_it_does_in_stock(bad, small_stages):
    def patterns():
        z, weight = leaves()
        with torch.no_grad():
            z[3, 2] = weight[1, 4, 5] = weight[-1, 0, 0] = bad
        out = PRODUCTS["einsum"](*gathered(z, weight))
        out.sum().backward()
        return [each.isfinite() for each in (out, z.grad, weight.grad)]

    stock = patterns()
    with edgefuse.patch():
        assert all(map(torch.equal, patterns(), stock))


def test_shapes_that_do_not_fit_raise_torchs_error(small_stages):
    with edgefuse.patch(), pytest.raises(RuntimeError, match="Expected size"):
        a, _, w = gathered(*leaves())
        torch.bmm(a[:, None, 1:], w)


@pytest.mark.parametrize(
    "options",
    [{}, {"heads": 2, "num_bases": 3}, {"attention_mechanism": "within-relation"}, {"mod": "additive"}],
)
def test_rgat(options, small_stages):
    conv = RGATConv(DEPTH, WIDTH, TYPES, **options)
    x, edge_index = torch.randn(NODES, DEPTH, requires_grad=True), random_edges(NODES, NODES, EDGES)
    arguments = (x, edge_index, torch.randint(TYPES, (EDGES,)))
    stock = outputs_and_gradients(conv, arguments, [x])
    with edgefuse.patch():
        edgefuse.report(reset=True)
        torch.testing.assert_close(outputs_and_gradients(conv, arguments, [x]), stock, atol=1e-4, rtol=1e-4)
    assert max(stored_widths()) <= 2 * WIDTH


def test_the_function_index_select_is_a_gather_behind_pygs_wrapper_too(small_stages):
    z, index = leaves()[0], torch.randint(NODES, (EDGES,))
    with edgefuse.patch():
        rows = torch.index_select(z, 0, index)
        assert type(rows) is Lazy
    stock = torch.index_select(z, 0, index)
    assert type(stock) is torch.Tensor
    assert torch.equal(rows, stock)
