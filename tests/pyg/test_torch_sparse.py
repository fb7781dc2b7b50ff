"""Against the real torch-sparse, where it is installed."""

import pytest
import torch
from torch_geometric.nn import GCNConv, GINConv, GraphConv, SAGEConv, aggr
from torch_geometric.utils import spmm

import edgefuse
from tests.support import NAN, REDUCTIONS, assert_like_stock, random_edges

torch_sparse = pytest.importorskip("torch_sparse")
from torch_sparse import matmul  # noqa: E402

EDGES = random_edges(20, 20, 90)


def adj_t(values=None):
    return torch_sparse.SparseTensor(row=EDGES[1], col=EDGES[0], value=values, sparse_sizes=(20, 20))


def values(kind):
    return None if kind == "none" else (torch.rand(90).double() + 0.1).requires_grad_(kind == "learned")


class Call(torch.nn.Module):
    def forward(self, function, *arguments):
        return function(*arguments)


each_kind_of_values = pytest.mark.parametrize("kind", ["none", "fixed", "learned"])


@each_kind_of_values
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "product",
    [matmul, lambda *a: torch_sparse.matmul(*a), lambda a, x, r: a.matmul(x, r), lambda a, x, r: a @ x],
)
def test_matmul(product, reduce, kind):
    x, weight = torch.randint(3, (20, 5)).double().requires_grad_(), values(kind)
    leaves = [x] if weight is None else [x, weight]
    entry = assert_like_stock(Call(), lambda: (product, adj_t(weight), x, reduce), leaves)
    assert entry.name == "torch_sparse.matmul"


def test_batches_and_pygs_spmm():
    x = torch.randn(2, 20, 5, requires_grad=True)
    assert_like_stock(Call(), (lambda *arguments: spmm(*arguments), adj_t(values("fixed")), x, "mean"), [x])


def test_its_own_treatment_of_nan_is_kept():
    x = torch.randn(20, 5).index_fill(0, EDGES[0, :1], NAN).requires_grad_()
    assert_like_stock(Call(), (matmul, adj_t(), x, "max"), [x], accelerated=False)


@each_kind_of_values
@pytest.mark.parametrize(
    "make",
    [
        lambda: GCNConv(5, 3),
        lambda: GCNConv(5, 8, cached=True, improved=True),
        lambda: GCNConv(5, 3, normalize=False),
        lambda: SAGEConv(5, 3),
        lambda: SAGEConv(5, 3, "max"),
        lambda: GraphConv(5, 3, "mean"),
        lambda: GraphConv(5, 3, aggr.MaxAggregation()),
        lambda: GINConv(torch.nn.Linear(5, 2)),
    ],
)
def test_layers(make, kind):
    x, weight = torch.randn(20, 5).double().requires_grad_(), values(kind)
    assert_like_stock(make().double(), lambda: (x, adj_t(weight)), [x] if weight is None else [x, weight])


def test_from_sparse():
    matrix, x = adj_t(torch.rand(90)), torch.randn(20, 5)
    torch.testing.assert_close(edgefuse.spmm(edgefuse.Graph.from_sparse(matrix), x), matrix @ x)


def test_a_sparse_by_sparse_product_is_untouched():
    matrix = adj_t(torch.rand(90)).coalesce()
    with edgefuse.patch():
        torch.testing.assert_close(matmul(matrix, matrix).to_dense(), matrix.to_dense() @ matrix.to_dense())
