"""The stand-in for torch_scatter, against loops in Python and answers recorded from torch_scatter 2.1.2."""

import io
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import edgefuse
from edgefuse.core import stand_ins, watch
from edgefuse.core.errors import CompileError, EdgefuseWarning
from edgefuse.extensions import scatter as ours
from edgefuse.extensions.scatter import native, runner
from tests.support import torchscript

pytestmark = [pytest.mark.cpu_tensors, pytest.mark.cpu_kernels]
NAN, INF, LOWEST = math.nan, math.inf, torch.finfo(torch.float32).min
REDUCTIONS = ("sum", "mean", "min", "max", "mul")
INDEX, POINTERS = torch.tensor([2, 0, 2, 0, 3, 2]), torch.tensor([1, 3, 3, 5])


@pytest.fixture(params=["kernels", "plain torch"])
def _each_path(request, monkeypatch):
    monkeypatch.setattr(native, "_MIN_SUM_ELEMENTS", 0)
    monkeypatch.setattr(native, "_MIN_SUM_ELEMENTS_WITH_GRADIENT", 0)
    if request.param == "plain torch":
        monkeypatch.setenv("EDGEFUSE_BACKEND", "reference")


each_path = pytest.mark.usefixtures("_each_path")


@pytest.fixture
def launched(monkeypatch):
    labels = []

    def note(label, function, args, kwargs):
        labels.append(label)
        return function(*args, **kwargs)

    monkeypatch.setattr(watch, "observer", note)
    return labels


def same(tensor, values):
    assert_close(tensor, torch.tensor(values, dtype=tensor.dtype), equal_nan=True, rtol=1e-5, atol=1e-5)


def by_loops(src, index, dim, size, reduce):
    """The result in float64 and the winners. `index` has the shape of `src`, and may skip an element with -1."""
    src, index = src.double().movedim(dim, -1), index.movedim(dim, -1)
    rows, length = src.shape[:-1], src.shape[-1]
    values, winners = [], []
    for row, groups in zip(src.reshape(-1, length).tolist(), index.reshape(-1, length).tolist(), strict=True):
        for group in range(size):
            positions = [position for position in range(length) if groups[position] == group]
            members = [row[position] for position in positions]
            if reduce in ("min", "max"):
                values.append({"min": min, "max": max}[reduce](members, default=0))
                winners.append(positions[members.index(values[-1])] if members else length)
            elif reduce == "mul":
                values.append(math.prod(members))
            else:
                values.append(sum(members) / (max(len(members), 1) if reduce == "mean" else 1))
    shaped = lambda flat, dtype: torch.tensor(flat, dtype=dtype).view(*rows, size).movedim(-1, dim)  # noqa: E731
    return shaped(values, torch.float64), shaped(winners, torch.int64) if winners else None


@st.composite
def tensors(draw):
    """Small whole numbers, so that there are ties and every type is exact. Widths reach each kind of loop."""
    before, after = (
        draw(st.sampled_from([(), (2,), (2, 3)])),
        draw(st.sampled_from([(), (3,), (2, 4), (67,)])),
    )
    torch.manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32]))
    src = torch.randint(-2, 3, (*before, draw(st.sampled_from([1, 4, 13])), *after)).to(dtype)
    return src.transpose(0, -1).contiguous().transpose(0, -1) if draw(st.booleans()) else src, len(before)


def assert_result(found, expected, dtype, rounding):
    values, winners = found if isinstance(found, tuple) else (found, None)
    assert_close(values, (expected[0] if dtype.is_floating_point else rounding(expected[0])).to(dtype))
    assert_close(winners, expected[1])


@each_path
@given(tensors(), st.sampled_from(REDUCTIONS), st.sampled_from(["vector", "expanded", "leading", "whole"]))
def test_scatter_equals_loops(case, reduce, kind):
    src, dim = case
    index = torch.randint(
        4, {"leading": src.shape[: dim + 1], "whole": src.shape}.get(kind, (src.size(dim),))
    )
    whole = ours.broadcast(index, src, dim)
    found = getattr(ours, f"scatter_{reduce}")(
        src, whole if kind == "expanded" else index, dim - src.dim(), None, 5
    )
    assert_result(found, by_loops(src, whole, dim, 5, reduce), src.dtype, torch.floor)


@each_path
@given(tensors(), st.sampled_from(REDUCTIONS[:4]), st.booleans())
def test_segments_equal_loops(case, reduce, is_shared):
    src, dim = case
    length = src.size(dim)
    pointers = torch.randint(length + 1, (*([1] * dim if is_shared else src.shape[:dim]), 5)).sort().values
    index = (torch.arange(length)[:, None] >= pointers[..., None, :]).sum(-1) - 1
    expected = by_loops(src, ours.broadcast(index, src, dim), dim, 4, reduce)
    assert_result(getattr(ours, f"segment_{reduce}_csr")(src, pointers), expected, src.dtype, torch.trunc)
    index = index.clamp(0, 3)
    expected = by_loops(src, ours.broadcast(index, src, dim), dim, 4, reduce)
    assert_result(
        getattr(ours, f"segment_{reduce}_coo")(src, index, None, 4), expected, src.dtype, torch.trunc
    )


@pytest.mark.parametrize("shape", [(5000, 67), (3, 5000, 8), (70_000,)])
def test_the_kernels_run_and_threads_change_no_bit(shape, launched):
    dim, results = int(len(shape) == 3), []
    src, index = torch.randn(shape), torch.randint(300, (shape[dim],))
    pointers = torch.randint(shape[dim], (*[1] * dim, 300)).sort().values
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([ours.scatter_mean(src, index, dim), *ours.scatter_max(src, index, dim)])
        results[-1] += [ours.segment_csr(src, pointers), ours.scatter(src, index, dim)]
    assert_close(*results, rtol=0, atol=0)
    expected = torch.zeros_like(results[0][-1]).double().index_add(dim, index, src.double())
    assert_close(results[0][-1], expected.float(), rtol=1e-4, atol=1e-4)
    assert (launched.count("scatter"), launched.count("segment")) == (6, 2)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_large_gradient_equals_torchs(reduce):
    src, index = torch.randn(20_000, 64, requires_grad=True), torch.randint(500, (20_000,))
    gradient, spread = torch.randn(500, 64), index[:, None].expand(-1, 64)
    theirs = torch.full((500, 64), -9.0).scatter_reduce(0, spread, src, reduce.replace("max", "amax"))
    found = torch.autograd.grad(ours.scatter(src, index, 0, reduce=reduce), src, gradient)
    assert_close(found, torch.autograd.grad(theirs, src, gradient))


FUNCTIONS = {
    **{f"scatter {how}": lambda x, how=how: ours.scatter(x, INDEX, 0, None, 5, how) for how in REDUCTIONS},
    **{
        f"segment {how}": lambda x, how=how: ours.segment_csr(x, POINTERS, None, how)
        for how in REDUCTIONS[:4]
    },
    "gather_coo": lambda x: ours.gather_coo(x, INDEX),
    "gather_csr": lambda x: ours.gather_csr(x[:3], POINTERS, x.new_zeros(6, 3)),
    "softmax": lambda x: ours.scatter_softmax(x, INDEX, 0, 5),
    "log_softmax": lambda x: ours.scatter_log_softmax(x, INDEX, 0, 0.1, 5),
    "logsumexp": lambda x: ours.scatter_logsumexp(x, INDEX, 0, None, 5),
    "std": lambda x: ours.scatter_std(x, INDEX // 2, 0, None, 2),
}


@each_path
@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name):
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(FUNCTIONS[name], x, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], x, fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode_and_vmap(name):
    function, batch = FUNCTIONS[name], torch.randn(2, 6, 3)
    assert_close(
        torch.func.jacfwd(function)(batch[0]), torch.autograd.functional.jacobian(function, batch[0])
    )
    assert_close(torch.vmap(function)(batch), torch.stack([function(x) for x in batch]))


def test_shapes_on_the_meta_device():
    src, index = torch.empty(6, 3, device="meta"), INDEX.to("meta")
    assert ours.scatter_max(src, index, 0, dim_size=5)[1].shape == (5, 3)
    assert ours.segment_csr(src, POINTERS.to("meta"), reduce="mean").shape == (3, 3)


@each_path
def test_ties_nan_and_infinity():
    src = torch.tensor([4, 4, NAN, 1, NAN, -INF, INF], requires_grad=True)
    values, winners = ours.scatter_max(src, torch.tensor([0, 0, 1, 1, 2, 3, 5]))
    same(values, [4, 1, 0, 0, 0, INF])
    same(winners, [0, 3, 7, 7, 7, 6])
    same(torch.autograd.grad(values.sum(), src)[0], [1, 0, 0, 1, 0, 0, 1])
    values, winners = ours.segment_max_csr(src, torch.tensor([0, 2, 4, 5, 6, 6, 7]))
    same(values, [4, 1, LOWEST, LOWEST, 0, INF])
    same(winners, [0, 3, 7, 7, 7, 6])
    same(ours.segment_csr(src.half(), torch.tensor([5, 6]), reduce="max"), [-INF])


@each_path
def test_a_zero_factor_gets_no_gradient():
    src = torch.tensor([0.0, 3, 2, 5], requires_grad=True)
    products = ours.scatter_mul(src, torch.tensor([0, 0, 2, 2]))
    same(products, [0, 1, 10])
    same(torch.autograd.grad(products.sum(), src)[0], [0, 0, 5, 2])


@each_path
@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [8, 3, 12]), ("mean", [4, 3, 12]), ("mul", [12, 3, 27]), ("min", [1, 3, 3]), ("max", [4, 3, 9])],
)
def test_out_takes_part_and_is_returned(reduce, expected):
    out = torch.full((3,), 3.0)
    assert ours.scatter(torch.tensor([1.0, 4, 9]), torch.tensor([0, 0, 2]), out=out, reduce=reduce) is out
    same(out, expected)


@each_path
def test_out_of_maxima_segments_and_gathers():
    out = torch.tensor([5, -INF, -INF])
    same(ours.scatter_max(torch.tensor([5, LOWEST]), torch.tensor([0, 1]), out=out)[1], [2, 1, 2])
    same(out, [5, LOWEST, -INF])
    same(ours.segment_csr(torch.arange(6.0), POINTERS, out), [3, 0, 7])
    same(ours.gather_csr(out, POINTERS, torch.full((6,), -1.0)), [-1, 3, 3, 7, 7, -1])
    same(ours.gather_csr(out, torch.tensor([0, 1, 1, 3])), [3, 7, 7])
    same(ours.gather_coo(out, torch.tensor([0, 2, 2]), torch.empty(3)), [3, 7, 7])


@each_path
def test_composites():
    src, index = torch.tensor([900, 901, -INF, 2, -INF]), torch.tensor([0, 0, 1, 1, 3])
    same(ours.scatter_softmax(src, index), [0.268941, 0.731059, 0, 1, NAN])
    same(ours.scatter_log_softmax(src, index), [-1.313262, -0.313262, -INF, 0, -INF])
    same(ours.scatter_logsumexp(src, index), [901.31323, 2, 0, 0])
    same(ours.scatter_logsumexp(src[:2], index[:2], out=torch.tensor([900.0])), [901.55145])
    same(ours.scatter_std(torch.tensor([1.0, 3, 2, 8, 5]), index), [2**0.5, 18**0.5, 0, 0])
    same(ours.scatter_std(torch.tensor([1, 3, 2, 8, 5]), index, unbiased=False), [1, 3, 0, 0])


@each_path
def test_half_precision_does_not_saturate():
    ones, index = torch.ones(1000, dtype=torch.bfloat16), torch.zeros(1000, dtype=torch.int32)
    same(ours.scatter_sum(ones, index), [1000])
    same(ours.scatter_mean(ones * 3, index), [3])
    same(ours.segment_csr(ones, torch.tensor([0, 1000])), [1000])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nothing_to_reduce(reduce):
    src, index = torch.empty(0, 3, requires_grad=True), torch.empty(0, dtype=torch.long)
    assert ours.scatter(src, index, 0, reduce=reduce).shape == (0, 3)
    out = ours.scatter(src, index, 0, dim_size=2, reduce=reduce)
    same(out, [[0] * 3] * 2)
    assert torch.autograd.grad(out.sum(), src)[0].shape == (0, 3)
    if reduce != "mul":
        same(ours.segment_csr(src, torch.tensor([0, 0]), reduce=reduce), [[0] * 3])
        assert ours.segment_csr(src, index, reduce=reduce).shape == (0, 3)


@each_path
@pytest.mark.parametrize("shape", [(3,), (3, 16)])
def test_bad_input_is_named(shape):
    src = torch.ones(shape)
    for reduce, bad in itertools.product(REDUCTIONS, (-1, 4)):
        with pytest.raises(RuntimeError, match=f"index {bad} is out of bounds"):
            ours.scatter(src, torch.tensor([0, bad, 1]), 0, dim_size=4, reduce=reduce)
    for reduce, pointers in itertools.product(("sum", "max"), ([0, 4], [-1, 2], [0, 2, 1, 3])):
        with pytest.raises(RuntimeError, match="indptr holds -?[14] at position"):
            ours.segment_csr(src, torch.tensor(pointers), reduce=reduce)
    with pytest.raises(RuntimeError, match="must hold int64"):
        ours.scatter(src, torch.zeros(3), 0)
    with pytest.raises(RuntimeError, match="size"):
        ours.scatter_max(src, torch.tensor([0, 1]), 0)
    with pytest.raises(RuntimeError, match="out has shape"):
        ours.segment_csr(src, torch.tensor([0, 3]), torch.ones(shape))
    with pytest.raises(IndexError, match="dim is 2"):
        ours.scatter(src, INDEX[:3], 2)
    with pytest.raises(ValueError, match="reduce is 'any'"):
        ours.scatter(src, INDEX[:3], 0, reduce="any")


def test_plain_torch_takes_over_if_nothing_compiles(monkeypatch):
    def refuse(*_):
        raise CompileError("no LLVM")

    monkeypatch.setattr(runner, "kernel_for", refuse)
    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    with pytest.warns(EdgefuseWarning, match="no LLVM"):
        same(ours.segment_csr(torch.arange(6.0, requires_grad=True), POINTERS, reduce="max"), [2, 0, 4])


def test_the_package_imports_under_its_own_names():
    edgefuse.patch()
    import torch_scatter
    from torch_scatter.composite import scatter_softmax
    from torch_scatter.utils import broadcast

    same(torch_scatter.scatter_add(torch.ones(6), INDEX), [2, 0, 3, 1])
    same(scatter_softmax(torch.ones(2), INDEX[:2]), [1, 1])
    assert broadcast(INDEX, torch.empty(2, 6, 3), 1).stride() == (0, 1, 0)


class Pooling(torch.nn.Module):
    def forward(self, x, index, pointers):
        maxima, winners = ours.scatter_max(x.tanh(), index, 0, None, 5)
        means = ours.scatter(x * ours.scatter_softmax(x, index, 0, 5), index, 0, None, 5, "mean")
        spread = ours.gather_csr(ours.segment_csr(x, pointers, None, "mean"), pointers, torch.zeros_like(x))
        return torch.cat([maxima, winners, means, spread, ours.segment_min_csr(x, pointers)[0]])


def scripted(model, _):
    file = io.BytesIO()
    torchscript().save(torchscript().script(model), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "edgefuse::" not in str(loaded.inlined_graph)
    return loaded


TRACERS = {
    "script": scripted,
    "trace": lambda model, example: torchscript().trace(model, example),
    "export": lambda model, example: torch.export.export(model, example).module(),
    "compile": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers(tracer):
    traced = TRACERS[tracer](Pooling(), (torch.randn(6, 3), INDEX.flip(0), POINTERS - 1))
    x = torch.randn(6, 3, requires_grad=True)
    found, expected = traced(x, INDEX, POINTERS), Pooling()(x, INDEX, POINTERS)
    assert_close(found, expected)
    assert_close(
        torch.autograd.grad(found.square().sum(), x), torch.autograd.grad(expected.square().sum(), x)
    )


def test_every_function_can_be_scripted():
    for name in stand_ins.exports(ours):
        assert torchscript().script(getattr(ours, name)).name == name
