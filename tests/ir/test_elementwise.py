"""Every row of the elementwise table against torch's own op. A new row is tested here without a new case."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

import edgefuse
from edgefuse import Graph, propagate
from edgefuse.graph.graph import topology_of
from edgefuse.ir.elementwise import OPS, call
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Program
from edgefuse.runtime.autograd import execute
from tests.support import BACKEND, BACKENDS, INF, NAN, only_entry

SPECIAL = [-INF, -1e30, -90.0, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 3.0, 20.0, 90.0, 1e30, INF, NAN]
NUMBERS = ("number", "float")
NOT_TORCHS = {"if_less", "if_equal", "unsigned_pow"}


def overload_on_tensors(name):
    """The one whose required arguments are the most tensors and nothing else, and their number."""
    found = {}
    packet = getattr(torch.ops.aten, name)
    for op in (getattr(packet, overload) for overload in packet.overloads()):
        required = [str(each.type) for each in op._schema.arguments if not each.has_default_value()]
        if set(required) == {"Tensor"} and not op._schema.is_mutable:
            found.setdefault(len(required), op)
    assert found, f"{name} has an argument without a default, so give it a case in WRITTEN_OUT"
    return found[max(found)], max(found)


def with_defaults(name):
    op, count = overload_on_tensors(name)
    return lambda x: op(*(x, x * -0.5, x + 0.25)[:count]).to(x.dtype)


def with_each_optional_number(name):
    op, count = overload_on_tensors(name)
    for argument in op._schema.arguments:
        if (
            argument.has_default_value()
            and str(argument.type).removeprefix("Optional[").rstrip("]") in NUMBERS
        ):
            given = {argument.name: 0.3}
            yield (
                f"{name} {argument.name}",
                lambda x, given=given: op(*(x, x * -0.5, x + 0.25)[:count], **given),
            )


# Rows whose op has no usable defaults, and further variants of the others.
WRITTEN_OUT = {
    "where": lambda x: torch.where(x > 0.5, x, x * 3),
    "masked_fill": lambda x: x.masked_fill(x > 0.5, -2),
    "clamp": partial(torch.clamp, min=-0.5, max=1),
    "threshold": partial(F.threshold, threshold=0.5, value=-2),
    "pow": lambda x: x**2,
    **{f"pow {power}": partial(torch.pow, exponent=power) for power in (0, 1, 3, 4, 0.5, -0.5, -1, -2, 2.5)},
    **{f"pow {power}": partial(torch.pow, exponent=power) for power in (0.3, -1.7, 9, -10)},
    "pow by a tensor": lambda x: x ** (x * -0.5).detach(),
    "lerp by a number": lambda x: torch.lerp(x, x * -0.5, 0.75),
    "selu": F.selu,
    "gelu tanh": partial(F.gelu, approximate="tanh"),
}
ROWS = {op.name for op in OPS.values()} - NOT_TORCHS
GENERATED = sorted(ROWS - WRITTEN_OUT.keys())
FUNCTIONS = {name: with_defaults(name) for name in GENERATED} | WRITTEN_OUT
FUNCTIONS |= dict(case for name in GENERATED for case in with_each_optional_number(name))
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out.sum(), x)[0] if out.requires_grad else torch.zeros_like(x)


def assert_fused(name):
    materialised, name = only_entry().made_real, name.split()[0]
    assert all(f"in {name.title()}Backward" in cause for cause in materialised)
    assert not materialised or name in ("addcdiv", "hardswish", "lerp")  # whose backward materialises


def over_self_loops(function, x):
    loops = Graph(torch.arange(len(x)).repeat(2, 1), len(x))
    return propagate(loops, lambda source, target, edge: function(source), x)


@each_function
def test_special_values_give_what_torch_gives(name, monkeypatch):
    # A multiple of 32 elements, so that torch's scalar loop, which treats NaN otherwise, takes none of them.
    x = torch.tensor(SPECIAL).repeat(16, 1).T.contiguous()
    ours = value_and_gradient(partial(over_self_loops, FUNCTIONS[name]), x)
    assert_fused(name)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # whose GELU gives NaN at +inf on some CPUs
    torch.testing.assert_close(ours, value_and_gradient(FUNCTIONS[name], x), equal_nan=True)


@each_function
def test_training_is_as_accurate_as_torch(name):
    x = torch.linspace(-7, 7, 320).view(20, 16)
    exact = value_and_gradient(FUNCTIONS[name], x.double())
    stock = value_and_gradient(FUNCTIONS[name], x)
    ours = value_and_gradient(partial(over_self_loops, FUNCTIONS[name]), x)
    assert_fused(name)
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        assert torch.equal(mine.isfinite(), theirs.isfinite())
        errors = [(each - truth).nan_to_num(0, 0, 0).abs().max() for each in (mine, theirs)]
        assert errors[0] <= 2 * errors[1] + 4 * torch.finfo().eps * truth.nan_to_num(0, 0, 0).abs().max()


@each_function
def test_tiny_and_huge_inputs_keep_their_digits(name):
    # Older releases compute ELU as exp(x) - 1, so even their float64 is no reference at 1e-20.
    tiniest = 1e-20 if F.elu(torch.full([64], -1e-20, dtype=torch.float64)).all() else 1e-9
    sizes = torch.tensor([tiniest, 1e-8, 1e-3, 30, 80, 89, 1e4, 1e15])
    x = torch.cat([sizes, -sizes]).repeat(16, 1).T.contiguous()
    exact, stock, ours = FUNCTIONS[name](x.double()), FUNCTIONS[name](x), over_self_loops(FUNCTIONS[name], x)
    allowed = 2 * (stock - exact).abs() + 1e-5 * exact.abs() + 1e-30
    assert torch.equal(ours.isfinite(), stock.isfinite())
    assert ((ours - exact).abs() <= allowed)[stock.isfinite()].all()


@pytest.mark.skipif(BACKEND == "triton", reason="plans run on the CPU's kernels")
def test_a_saved_plan_computes_every_row(tmp_path):
    x = torch.linspace(-7, 7, 320).view(20, 16)

    def model(x):
        return torch.cat([function(x) for function in FUNCTIONS.values()], 1)

    edgefuse.freeze(model, x).save(tmp_path / "plan")
    out = edgefuse.load_plan(tmp_path / "plan")(x)
    torch.testing.assert_close(out, model(x.double()).float(), rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name", [name for name in sorted(ROWS) if OPS[name].gradient and overload_on_tensors(name)[1] == 1]
)
def test_a_fast_path_differentiates_a_row_as_torch_does(name, backend, monkeypatch):
    monkeypatch.setenv("EDGEFUSE_BACKEND", backend)
    program = Program(name, call(name, Input("x", Domain.SOURCE)))
    loops = topology_of(Graph([[0], [0]]))
    x = torch.tensor([[-4, -1, -0.25, 0, 0.25, 1, 2, 4]], dtype=torch.float64)
    ours = value_and_gradient(lambda x: execute(program, loops, {"x": x}, x.dtype), x)
    torch.testing.assert_close(ours, value_and_gradient(FUNCTIONS[name], x), equal_nan=True)


def test_a_call_through_torch_ops_that_tries_several_overloads():
    x = torch.randn(20, 16)
    torch.testing.assert_close(
        over_self_loops(lambda x: torch.ops.aten.lerp(x, -x, x), x), torch.lerp(x, -x, x)
    )


@each_function
def test_half_precision_takes_torchs_side_of_a_threshold(name):
    """0.3 is the number that the cases pass, and bfloat16 rounds it up."""
    x = torch.tensor([0.3, -0.3], dtype=torch.bfloat16).repeat(32, 1).T.contiguous()
    ours = value_and_gradient(partial(over_self_loops, FUNCTIONS[name]), x)
    torch.testing.assert_close(
        ours, value_and_gradient(FUNCTIONS[name], x), rtol=0.03, atol=0.01, equal_nan=True
    )
