"""`SparseTensor`'s methods against the same operations on a dense matrix."""

import pytest
import torch

from edgefuse.core.errors import GraphError
from edgefuse.extensions import sparse
from edgefuse.extensions.sparse import SparseTensor

pytestmark = pytest.mark.cpu_tensors
DENSE = torch.tensor([[2.0, 0, 1, 0], [0, 0, 0, 0], [3, 4, 5, 0], [0, 6, 0, 0]], dtype=torch.float64)
STORED, EYE, UPPER = DENSE != 0, torch.eye(4).double(), torch.ones(3).diag(1).double()
SOME, MASK, SCALE = (
    torch.tensor([3, 0, 0, -2]),
    torch.tensor([True, False, True, True]),
    torch.arange(4.0) + 1,
)


def halves(index, value):
    """Every entry twice, out of order."""
    return torch.cat([index.flip(1), index], 1), torch.cat([value.flip(0), value]) / 2


def pair(a):
    return torch.stack(a.coo()[:2]), a.storage.value()


def from_pair(index, value):
    return SparseTensor.from_edge_index(index, value, (4, 4), is_sorted=True)


CASES = {
    "t": (lambda a: a.fill_cache_().t(), lambda d: d.t()),
    "to_symmetric": (lambda a: a.to_symmetric(), lambda d: d + d.t()),
    "set_diag": (lambda a: a.set_diag(), lambda d: d * (1 - EYE) + EYE),
    "set_diag to values": (lambda a: a.set_diag(a.sum(0)), lambda d: d * (1 - EYE) + d.sum(0).diag()),
    "fill_diag": (lambda a: a.fill_diag(7.0, 1), lambda d: d * (1 - UPPER) + 7 * UPPER),
    "remove_diag": (lambda a: a.remove_diag(-1), lambda d: d * (1 - UPPER.t())),
    "get_diag": (lambda a: a.get_diag(), lambda d: d.diag()),
    "rows": (lambda a: a[SOME], lambda d: d[SOME]),
    "columns": (lambda a: a[..., SOME], lambda d: d[:, SOME]),
    "masks": (lambda a: a[MASK, MASK.numpy()], lambda d: d[MASK][:, MASK]),
    "slices": (lambda a: a[-2:, 1:9], lambda d: d[-2:, 1:]),
    "one row": (lambda a: a[2], lambda d: d[2:3]),
    "permute": (lambda a: a.permute(SOME), lambda d: d[SOME][:, SOME]),
    "entries by mask": (lambda a: a.masked_select_nnz(a.csc()[2] > 3, "csc"), lambda d: d * (d > 3)),
    "entries by index": (
        lambda a: a.index_select_nnz(torch.tensor([1, 0]), "csc"),
        lambda d: d * (SCALE == 1),
    ),
    "values by column": (lambda a: a.mul_nnz(a.csc()[2], "csc"), lambda d: d * d),
    "scale": (lambda a: SCALE.view(-1, 1) * a * SCALE.view(1, -1), lambda d: SCALE.outer(SCALE) * d),
    "shift": (lambda a: a.clone().add_(SCALE.view(1, -1)), lambda d: (d + SCALE) * STORED),
    "add": (lambda a: a + a.t(), lambda d: d + d.t()),
    "mul": (lambda a: a * a.t(), lambda d: d * d.t()),
    "product": (lambda a: (a @ a.t()).to_dense() + a.sum(), lambda d: (d @ d.t()).detach() + d.sum()),
    "mean": (lambda a: a.mean(0), lambda d: d.sum(0) / STORED.sum(0).clamp(min=1)),
    "max": (lambda a: a.max(1), lambda d: d.amax(1)),
    "stack": (lambda a: sparse.cat([a, a[1:]], 0), lambda d: torch.cat([d, d[1:]])),
    "side by side": (lambda a: sparse.cat([a, a.t()], 1), lambda d: torch.cat([d, d.t()], 1)),
    "blocks": (lambda a: sparse.cat([a[1:], a], (0, 1)), lambda d: torch.block_diag(d[1:], d)),
    "one block": (lambda a: sparse.cat([a[1:], a], (0, 1)).__narrow_diag__((3, 4), (4, 4)), lambda d: d),
    "reshape": (lambda a: a.sparse_reshape(2, -1), lambda d: d.view(2, 8)),
    "coalesce": (lambda a: from_pair(*sparse.coalesce(*halves(*pair(a)), 4, 4)), lambda d: d),
    "transpose": (lambda a: from_pair(*sparse.transpose(*halves(*pair(a)), 4, 4)), lambda d: d.t()),
    "spadd": (lambda a: from_pair(*sparse.spadd(*pair(a), *pair(a.t()), 4, 4)), lambda d: d + d.t()),
    "torch's COO": (
        lambda a: SparseTensor.from_torch_sparse_coo_tensor(a.to_torch_sparse_coo_tensor()),
        lambda d: d,
    ),
}


@pytest.mark.parametrize(("function", "on_dense"), CASES.values(), ids=CASES)
def test_results_and_gradients(function, on_dense):
    dense = DENSE.clone().requires_grad_()
    found, expected = function(SparseTensor.from_dense(dense)), on_dense(dense * STORED)
    if isinstance(found, SparseTensor):
        assert found.is_coalesced()
        assert (
            found.storage.rowptr().diff().tolist()
            == found.storage.row().bincount(minlength=found.size(0)).tolist()
        )
        found = found.to_dense()
    torch.testing.assert_close(found, expected)
    seed = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, dense, seed) for out in (found, expected)))


def test_a_matrix_without_values_stays_without():
    a = SparseTensor.from_dense(DENSE, has_value=False).to_symmetric().set_diag().to(torch.float64)
    assert not a.has_value()
    assert a.is_symmetric()
    assert a.sum(1).tolist() == (STORED | STORED.t() | EYE.bool()).sum(1).tolist()


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_other_formats(layout):
    a = SparseTensor.from_dense(DENSE)
    assert a.to_scipy(layout).toarray().tolist() == DENSE.tolist()
    assert SparseTensor.from_scipy(a.to_scipy(layout)) == a
    assert torch.equal(getattr(a, f"to_torch_sparse_{layout}_tensor")().to_dense(), DENSE)


def test_sizes_whose_product_overflows():
    far = 2**40
    a = SparseTensor(row=torch.tensor([far, 0, far]), col=torch.tensor([far, 5, far])).coalesce()
    assert [index.tolist() for index in a.coo()[:2]] == [[0, far], [5, far]]


def test_orderings():
    order = torch.randperm(16)
    dense = torch.block_diag(*[torch.ones(8, 8)] * 2)[order][:, order]
    parted, pointers, found = SparseTensor.from_dense(dense).partition(2)
    assert pointers.tolist() == [0, 8, 16]
    assert torch.equal(parted.to_dense(), dense[found][:, found])
    assert parted.bandwidth() == SparseTensor.from_dense(dense).reverse_cuthill_mckee()[0].bandwidth() == 7


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"row": [0, -1]}, GraphError, "row holds -1"),
        ({"sparse_sizes": (2, 1)}, GraphError, "col holds 1, but must be below 1"),
        ({"row": [0.0, 1.0]}, TypeError, "torch.float32"),
        ({"value": [1.0]}, ValueError, "2 entries"),
        ({"row": [1, 0], "is_sorted": True}, GraphError, "not sorted"),
        ({"row": None, "rowptr": [0, 3]}, GraphError, "from 0 to 2"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    given = {"row": [0, 1], "col": [0, 1]} | arguments
    with pytest.raises(error, match=message):
        SparseTensor(
            **{key: torch.tensor(value) if type(value) is list else value for key, value in given.items()}
        ).csr()


def test_a_matrix_without_values_becomes_symmetric_without_duplicates():
    matrix = SparseTensor(torch.tensor([0, 0, 1, 1]), None, torch.tensor([2, 2, 0, 1])).to_symmetric()
    assert [index.tolist() for index in matrix.coo()[:2]] == [[0, 0, 1, 1, 2], [1, 2, 0, 1, 0]]
    assert (matrix.sizes(), matrix.has_value()) == ([3, 3], False)


HANDED_TO_TORCH_OR_SCIPY = {
    "product": lambda a: a @ SparseTensor.eye(4, dtype=torch.float64),
    "coo": lambda a: a.to_torch_sparse_coo_tensor(),
    "csr": lambda a: a.to_torch_sparse_csr_tensor(),
    "scipy": lambda a: a.to_scipy("csr"),
}


@pytest.mark.parametrize("column", [-1, 4])
@pytest.mark.parametrize("name", HANDED_TO_TORCH_OR_SCIPY)
def test_a_column_written_out_of_range_never_reaches_torch_or_scipy(name, column):
    matrix = SparseTensor.from_dense(DENSE)
    matrix.storage.col()[-1] = column
    with pytest.raises(GraphError, match=f"col holds {column}"):
        HANDED_TO_TORCH_OR_SCIPY[name](matrix)


def test_bad_rows_never_reach_torch():
    index = torch.tensor([0, 9])
    with pytest.raises(GraphError, match="row holds 9"):
        SparseTensor(index, None, index * 0, None, (2, 2), trust_data=True).to_torch_sparse_csc_tensor()
    with pytest.raises(GraphError, match="pointers must rise"):
        SparseTensor(None, torch.tensor([0, 9, 2]), index, is_sorted=True).to_torch_sparse_csr_tensor()
