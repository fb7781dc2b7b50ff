"""Every function beside the real torch-sparse, where it is installed: results and gradients."""

import pytest
import torch

from edgefuse.extensions import sparse as ours

real = pytest.importorskip("torch_sparse")


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape).mul(1.7).sin()


def some(count):
    return torch.arange(count + 2) * 5 % count


def every_other(count):
    return torch.arange(count) % 2 == 0


def pair(a):
    return torch.stack(a.coo()[:2]), a.storage.value()


ANY_VALUES = [
    "a.t()", "a.t().t()", "a.csc()", "a.csr()", "a.to_symmetric()", "a.to_symmetric('max')", "a.is_symmetric()",
    "a.to_symmetric().is_symmetric()", "a.coalesce()", "a.coalesce('mean')", "a.coalesce('min')", "a.is_coalesced()",
    "a.remove_diag()", "a.remove_diag(-1)", "a.fill_diag(3.0)", "a.fill_diag(2.0, 1)", "a.fill_diag(2.0, -2)",
    "a.coalesce().get_diag()", "a[1]", "a[-1]", "a[1:]", "a[:, :-1]", "a[1:3, 1:]", "a[some(m)]", "a[:, some(n)]",
    "a[every_other(m), every_other(n)]", "a[[0, 2], some(n).numpy()]", "a[..., :1]", "a.narrow(1, 1, 2)",
    "a.masked_select_nnz(every_other(a.nnz()), 'csc')", "a.index_select_nnz(torch.arange(a.nnz())[::2], 'coo')",
    "a.to_symmetric().permute(torch.arange(max(m, n)).flip(0))", "a.sparse_resize((m + 2, n + 1))",
    "a.sparse_reshape(n, -1)", "a.coalesce().to_dense()", "a.to_torch_sparse_coo_tensor().to_dense()",
    "lib.cat([a, a[1:]], 0)", "lib.cat([a[1:], a], 1)", "lib.cat([a, a.t(), a], (0, 1))", "a + a.t()",
    "lib.cat([a, a], (0, 1)).__narrow_diag__((m, n), (m, n))", "a == a.clone()", "a == a[1:]", "a.sizes()",
    "a.numel()", "a.density()", "a.avg_col_length()", "a.dtype()", "a.float()", "a.to(torch.float32)", "a.detach()",
    "a.fill_value(2.0)", "a.set_value(ramp(a.nnz()), 'csc')", "a.sum()", "a.storage.colcount()",
    "a.storage.csc2csr()", "a.sample_adj(torch.tensor([2, 0]), -1)", "repr(a.detach())",
    "a.to_symmetric().saint_subgraph(torch.tensor([0, 2]))", "lib.SparseTensor.from_dense(a.coalesce().to_dense())",
    "lib.coalesce(*pair(a), m, n, 'max')", "lib.transpose(*pair(a), m, n)", "lib.transpose(*pair(a), m, n, False)",
    *(f"a.{how}({dim})" for how in ("sum", "mean", "min", "max") for dim in (0, 1, -1)),
]  # fmt: skip
SCALAR_VALUES = [
    "a.set_diag()", "a.set_diag(ramp(min(m, n)))", "ramp(m, 1) * a * ramp(1, n)", "a + ramp(m, 1)",
    "a.clone().mul_(ramp(1, n))", "a.clone().add_(ramp(1, n))", "a.mul_nnz(ramp(a.nnz()), 'coo')",
    "a.add_nnz(ramp(a.nnz()), 'csr')", "a.coalesce() @ a.coalesce().t()",
    "a.coalesce().fill_value(2.0) * a.t().coalesce().fill_value(3.0)", "a @ x", "a @ torch.stack([x, x * x])",
    "a.matmul(x.float(), 'max')",
    "a.detach().matmul(x.index_fill(0, torch.tensor([1]), torch.nan), 'min').clamp(max=9)",
    "a.detach().long().matmul((x * 3).long(), 'mean')", "a.detach().long().matmul((x * 3).long(), 'max')",
    *(f"a.matmul(x, {how!r})" for how in ("add", "mean", "min", "max")),
    *(f"torch.tensor(a.to_scipy({layout!r}).toarray())" for layout in ("coo", "csr", "csc")),
    "lib.SparseTensor.from_scipy(a.to_scipy('coo'))", "a.coalesce().to_torch_sparse_csr_tensor().to_dense()",
    "a.reverse_cuthill_mckee()", "lib.SparseTensor.eye(m, n)", "lib.eye(m)",
    "lib.spmm(pair(a)[0], ramp(a.nnz()), m, n, x)", "lib.spadd(*2 * [pair(a)[0], ramp(a.nnz())], m, n)",
    "a.to_symmetric().set_diag().random_walk(some(m), 4)", "a.to_symmetric().set_diag().sample(3)",
]  # fmt: skip


def leaves_of(result):
    if isinstance(result, ours.SparseTensor | real.SparseTensor):
        return [*result.coo(), result.sizes()]
    return [leaf for part in result for leaf in leaves_of(part)] if isinstance(result, tuple) else [result]


def outcome(lib, expression, seed, value_shape):
    torch.manual_seed(seed)
    m, n = torch.randint(3, 7, (2,)).tolist()
    # At most 16 entries, up to which the original's sort keeps duplicates in order.
    nnz = 0 if seed == 0 else 7
    row, col = torch.randint(m, (nnz,)), torch.randint(n, (nnz,))
    value = (
        None if value_shape is None else torch.randint(1, 4, (nnz, *value_shape)).double().requires_grad_()
    )
    x = torch.randint(-2, 3, (n, 5)).double().requires_grad_()
    a = lib.SparseTensor(row=row, col=col, value=value, sparse_sizes=(m, n))
    leaves = leaves_of(eval(expression, globals(), {"lib": lib, "a": a, "x": x, "m": m, "n": n}))
    learned = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if learned and nnz:
        sum((leaf * ramp(*leaf.shape)).sum() for leaf in learned).backward()
    return [*leaves, x.grad, getattr(value, "grad", None)]


@pytest.mark.parametrize(
    ("expression", "value_shape"),
    [(each, shape) for each in ANY_VALUES for shape in (None, (), (2,))]
    + [(each, shape) for each in SCALAR_VALUES for shape in (None, ())],
)
def test_same_results_and_gradients(expression, value_shape):
    for seed in range(12):
        found, expected = (outcome(lib, expression, seed, value_shape) for lib in (ours, real))
        for mine, theirs in zip(found, expected, strict=True):
            if isinstance(theirs, torch.Tensor):
                torch.testing.assert_close(mine, theirs)
            else:
                assert mine == theirs


def test_no_public_name_is_missing():
    for mine, theirs in ((ours.SparseTensor, real.SparseTensor), (ours.SparseStorage, real.SparseStorage)):
        assert [name for name in vars(theirs) if not hasattr(mine, name) and not name.startswith("__")] == []
    assert [name for name in real.__all__ if not hasattr(ours, name)] == []
