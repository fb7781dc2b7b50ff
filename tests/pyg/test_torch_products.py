"""Torch's products of a sparse matrix, as hand-written GCNs call them."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric.utils import spmm

import edgefuse
from edgefuse.frontend.lazy.tensor import Lazy
from tests.support import INF, only_entry, random_edges

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]

ROWS, COLUMNS, ENTRIES, WIDTH = 40, 50, 600, 9  # with many duplicates
LAYOUTS = {
    "uncoalesced": lambda matrix: matrix,
    "coalesced": lambda matrix: matrix.coalesce(),
    "csr": lambda matrix: matrix.to_sparse_csr(),
    "csc": lambda matrix: matrix.to_sparse_csc(),
    "transposed": lambda matrix: matrix.t().coalesce().t(),
}
SPELLINGS = {
    "torch.sparse.mm": lambda matrix, x: torch.sparse.mm(matrix, x),
    "torch.spmm": lambda matrix, x: torch.spmm(matrix, x),
    "torch.mm": lambda matrix, x: torch.mm(matrix, x),
    "torch.matmul": lambda matrix, x: torch.matmul(matrix, x),
    "Tensor.mm": lambda matrix, x: matrix.mm(x),
    "Tensor.matmul": lambda matrix, x: torch.Tensor.matmul(matrix, x),
    "@": lambda matrix, x: matrix @ x,
}


def operands(layout="uncoalesced", dtype=torch.float64):
    indices = random_edges(ROWS - 1, COLUMNS, ENTRIES)  # the last row is empty
    matrix = torch.sparse_coo_tensor(indices, torch.randn(ENTRIES, dtype=dtype), (ROWS, COLUMNS))
    return LAYOUTS[layout](matrix), torch.randn(COLUMNS, WIDTH, dtype=dtype, requires_grad=True)


def derivatives(product, matrix, x):
    out = product(matrix, x)
    (first,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    return out, first, *torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_result_and_two_derivatives_are_those_of_the_dense_product(name, layout):
    product, (matrix, x) = SPELLINGS[name], operands(layout)
    with edgefuse.patch():
        ours = derivatives(product, matrix, x)
    torch.testing.assert_close(ours, derivatives(torch.mm, matrix.to_dense(), x))
    reported = name if name == "torch.sparse.mm" else "sparse @ dense"
    assert (only_entry().name, only_entry().accelerated) == (reported, True)
    product(matrix, x)
    assert only_entry().calls == 1


def test_a_dense_product_calls_the_same_objects_and_no_python():
    x = torch.randn(3, 3)
    before = torch.mm, torch.Tensor.mm, torch.Tensor.__matmul__, x @ x
    out = torch.empty(3, 3)
    calls = []
    with edgefuse.patch():
        assert (torch.mm, torch.Tensor.mm, torch.Tensor.__matmul__) == before[:3]
        tracer = sys.gettrace()
        sys.settrace(lambda frame, *_: calls.append(frame.f_code.co_name))
        try:
            ours = x @ x, x.mm(x), x.matmul(other=x), torch.mm(input=x, mat2=x), torch.matmul(x, x, out=out)
        finally:
            sys.settrace(tracer)
        with pytest.raises(TypeError, match="needs an argument"):
            torch.Tensor.mm()
        with pytest.raises(TypeError, match="must be Tensor"):
            torch.mm(1, x)
        with pytest.raises(TypeError, match="unsupported operand"):
            x.to_sparse() @ "text"
    assert not calls
    assert all(torch.equal(each, before[3]) for each in ours)


@pytest.mark.parametrize("layout", ["uncoalesced", "coalesced", "csr"])
def test_a_matrix_that_is_learned_gets_stocks_sparse_gradient(layout):
    given, x = operands(layout)

    def gradients():
        matrix = given.clone().requires_grad_()
        return torch.autograd.grad(torch.sparse.mm(matrix, x).sin().sum(), (matrix, x))

    with edgefuse.patch():
        ours = gradients()
    assert only_entry().accelerated
    stock = gradients()
    assert (ours[0].layout, ours[0]._nnz()) == (stock[0].layout, stock[0]._nnz())
    torch.testing.assert_close(ours, stock)


def test_learned_edge_weights_get_the_gradient_of_the_dense_product():
    indices, (_, x) = random_edges(ROWS, COLUMNS, ENTRIES), operands()
    weights = torch.randn(ENTRIES, dtype=x.dtype, requires_grad=True)
    with edgefuse.patch():
        out = torch.sparse.mm(torch.sparse_coo_tensor(indices, weights.exp(), (ROWS, COLUMNS)), x)
        ours = torch.autograd.grad(out.sin().sum(), (weights, x))
    assert only_entry().accelerated
    dense = x.new_zeros(ROWS, COLUMNS).index_put(tuple(indices), weights.exp(), accumulate=True)
    torch.testing.assert_close(ours, torch.autograd.grad((dense @ x).sin().sum(), (weights, x)))


def test_values_that_change_in_place_and_infinities_count_as_in_stock():
    matrix, x = operands("coalesced")
    x = x.detach().index_fill(0, torch.tensor([3]), INF)
    with edgefuse.patch():
        torch.sparse.mm(matrix, x)
        matrix.values().numpy()[::2] = 0
        ours = torch.sparse.mm(matrix, x)
    assert ours.isnan().any()
    torch.testing.assert_close(ours, torch.sparse.mm(matrix, x), equal_nan=True)


def test_it_takes_a_lazy_tensor(small_stages):
    (matrix, x), index = operands(dtype=torch.float32), torch.randperm(COLUMNS)
    stock = derivatives(lambda matrix, x: torch.sparse.mm(matrix, x[index].tanh()), matrix, x)
    with edgefuse.patch():
        assert type(x[index]) is Lazy
        ours = derivatives(lambda matrix, x: torch.sparse.mm(matrix, x[index].tanh()), matrix, x)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-2)
    assert edgefuse.report().layers[-1].name == "torch.sparse.mm"


def counted(matrix, x):
    with FlopCounterMode(display=False):
        return torch.sparse.mm(matrix, x)


LEFT_TO_TORCH = {
    "a matrix that gets a dense gradient": lambda matrix, x: matrix.detach().requires_grad_() @ x,
    "a vector": lambda matrix, x: matrix @ x[:, 0],
    "a sparse matrix on the right": lambda matrix, x: x.t() @ matrix.t(),
    "csr without backward": lambda matrix, x: torch.sparse.mm(matrix.to_sparse_csr(), x.detach()),
    "a reduction": lambda matrix, x: torch.sparse.mm(matrix.to_sparse_csr(), x, "mean"),
    "two sparse matrices": lambda matrix, x: torch.sparse.mm(matrix, x.to_sparse()).to_dense(),
    "two dense matrices": lambda matrix, x: torch.spmm(matrix.to_dense(), x),
    "a checkpoint": lambda matrix, x: checkpoint(torch.sparse.mm, matrix, x, use_reentrant=False),
    "a mode": counted,
}


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_other_calls_keep_torchs_bits(name):
    given = operands()
    with edgefuse.patch():
        ours = LEFT_TO_TORCH[name](*given)
    assert torch.equal(ours, LEFT_TO_TORCH[name](*given))
    assert not edgefuse.report().layers


def test_a_tiny_product_is_torchs(monkeypatch):
    monkeypatch.delenv("EDGEFUSE_BACKEND")
    matrix, x = operands("csr")
    with edgefuse.patch():
        torch.sparse.mm(matrix, x)
        spmm(matrix, x)
    assert (only_entry().name, only_entry().accelerated) == ("torch_geometric.utils.spmm", False)


def test_mistakes_raise_torchs_errors():
    matrix, x = operands()
    outside = torch.sparse_coo_tensor(
        [[0], [COLUMNS]], [1.0], (ROWS, COLUMNS), check_invariants=False
    ).double()
    for given in ((matrix, x[1:]), (matrix, x.float()), (matrix, x[:, 0]), (matrix, x[None]), (outside, x)):
        with pytest.raises((RuntimeError, IndexError)) as stock:
            torch.sparse.mm(*given)
        with edgefuse.patch(), pytest.raises(stock.type) as ours:
            torch.sparse.mm(*given)
        assert str(ours.value) == str(stock.value)
