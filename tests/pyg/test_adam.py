"""The oracle is torch's own step, bit for bit."""

import functools
import sys
import warnings

import pytest
import torch
from torch.optim import Adam, AdamW, SparseAdam

import edgefuse
from edgefuse.pyg.optimisers import adam as ours
from edgefuse.pyg.optimisers import checks, sparse_adam
from tests.support import INF, NAN, only_entry

pytestmark = pytest.mark.cpu_tensors

SHAPES = [(), (0, 3), (7,), (16,), (33, 31), (512,), (300, 257)]


def parameters(shapes=SHAPES):
    return [torch.randn(shape).requires_grad_() for shape in shapes]


def gradient(like, step):
    """Of every magnitude, with zeros, and in the last step values that are not finite."""
    values = torch.randn_like(like) * 10 ** torch.empty_like(like).uniform_(-30, 10)
    values[torch.rand_like(like) < 0.3] = 0
    for special in (INF, -INF, NAN, 1e30) if step == 3 else ():
        values[torch.rand_like(like) < 0.02] = special
    return values


def sparse_gradient(like, step):
    """Of rows in no order, some of them twice and some not at all."""
    rows = torch.randint(len(like), (len(like),))
    values = gradient(like.detach()[rows], step)
    return torch.sparse_coo_tensor(rows[None], values, like.shape, check_invariants=True)


def train(make_optimiser, make_parameters, gradient):
    torch.manual_seed(0)
    tensors = make_parameters()
    optimiser = make_optimiser(tensors)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.9)
    seen = []
    optimiser.register_step_post_hook(lambda *_: seen.extend(each.detach().clone() for each in tensors))
    for step in range(4):
        for at, each in enumerate(tensors):
            each.grad = (
                None if (at, step) == (2, 1) else gradient(each, step)
            )  # so that the counts of steps differ
        assert optimiser.step(lambda: 7) == 7
        schedule.step()
    state = [value for each in optimiser.state_dict()["state"].values() for value in each.values()]
    state = list(map(torch.as_tensor, state))
    gradients = [each.grad._values() if each.grad.is_sparse else each.grad for each in tensors]
    return [*seen, *state, *gradients], [each._version for each in tensors + state]


def like_stock(make_optimiser, make_parameters=parameters, gradient=gradient):
    """Returns the entry in the report."""
    expected, versions = train(make_optimiser, make_parameters, gradient)
    with edgefuse.patch():
        found, found_versions = train(make_optimiser, make_parameters, gradient)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert all(
        torch.equal(a.signbit() | a.isnan(), b.signbit() | b.isnan())
        for a, b in zip(found, expected, strict=True)
    )
    assert found_versions == versions
    return only_entry()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", [Adam, AdamW])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.01, "weight_decay": 5e-4},
        {"lr": 1, "weight_decay": 0, "betas": (0.5, 0.9), "eps": 0},
        {"betas": (0.0, 0.0), "foreach": False},
    ],
    ids=str,
)
def test_stocks_bits_state_and_versions(kind, options, threads):
    torch.set_num_threads(threads)
    entry = like_stock(functools.partial(kind, **options))
    assert (entry.kind, entry.calls, entry.fallbacks) == (kind.__name__, 4, {})


def test_groups_keep_their_own_options():
    entry = like_stock(
        lambda all: Adam([{"params": all[:5], "weight_decay": 0.1}, {"params": all[5:], "lr": 0.3}])
    )
    assert (entry.calls, entry.fallbacks) == (8, {})


@pytest.mark.parametrize(
    "options", [{"amsgrad": True}, {"maximize": True}, {"lr": torch.tensor(0.1)}, {"eps": 1e30}], ids=str
)
def test_other_options_run_stock(options):
    entry = like_stock(
        lambda tensors: Adam(tensors, **{k: v * 1 if k == "lr" else v for k, v in options.items()})
    )
    assert not entry.accelerated
    assert next(iter(options)) in str(entry.fallbacks)


@pytest.mark.parametrize("change", [torch.Tensor.double, torch.Tensor.bfloat16, torch.Tensor.t])
def test_one_odd_parameter_runs_stock_among_the_others(change):
    entry = like_stock(
        Adam, lambda: [*parameters(), change(torch.randn(9, 5)).requires_grad_(), *parameters()]
    )
    assert entry.accelerated
    assert list(entry.fallbacks.values()) == [4]


@pytest.mark.parametrize(
    "tie", [lambda x: x, lambda x: x.detach()[100:].requires_grad_()], ids=["twice", "view"]
)
def test_parameters_that_share_memory_run_stock(tie):
    def tied():
        (first,) = parameters([(40_000,)])
        return [first, tie(first)]

    with warnings.catch_warnings(action="ignore"):
        assert like_stock(Adam, tied).fallbacks == {"its tensors overlap, or have no memory": 4}


def test_a_state_of_another_shape_raises_stocks_error_after_the_earlier_parameters():
    outcomes = []
    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.manual_seed(0)
        optimiser = Adam(tensors := parameters([(5,)] * 3))
        sum(tensors).square().sum().backward()
        optimiser.step()
        optimiser.state[tensors[1]]["exp_avg"] = torch.zeros(2)
        with pytest.raises(RuntimeError) as error:
            optimiser.step()
        outcomes.append((str(error.value), [each.tolist() for each in tensors]))
    assert outcomes[0] == outcomes[1]
    assert only_entry().accelerated


def test_a_lone_small_parameter_runs_stock():
    assert "so small" in str(like_stock(Adam, lambda: parameters([(5,)])).fallbacks)


def test_autograd_notices_the_step():
    (weight,) = parameters([(20_000,)])
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    with edgefuse.patch():
        Adam([weight]).step()
    assert only_entry().accelerated
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_build_that_rounds_otherwise_runs_stock(monkeypatch):
    factors = ours._factors
    monkeypatch.setattr(ours, "_factors", lambda *given: factors(*given)._replace(epsilon=1.0001e-3))
    monkeypatch.setattr(checks, "roots_from_mkl", functools.cache(checks.roots_from_mkl.__wrapped__))
    assert like_stock(Adam).fallbacks == {"this build of torch rounds in another way": 4}


def test_a_replaced_method_is_called(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda x: x.abs())
    assert not like_stock(Adam).accelerated


def test_unpatch_puts_torchs_loop_back():
    home = vars(sys.modules["torch.optim.adam"])
    before = dict(home)
    edgefuse.patch()
    assert home != before
    edgefuse.unpatch()
    assert home == before


def test_the_compiler_gets_stocks_graph():
    graphs = []

    def record(module, _):
        graphs[-1].append([node.target for node in module.graph.nodes if "call" in node.op])
        return module

    for switch in (edgefuse.unpatch, edgefuse.patch):
        switch()
        torch.compiler.reset()
        optimiser = Adam(tensors := parameters([(5,)]))
        tensors[0].grad = torch.ones(5)
        graphs.append([])
        torch.compile(optimiser.step, backend=record)()
    assert graphs[0] == graphs[1] != []
    assert not edgefuse.report().layers


def like_stock_sparse(
    shapes=((20_000, 1), (900, 47), (300, 128), (40, 1100)), dtype=torch.float32, **options
):
    def tables():
        return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in shapes]

    return like_stock(functools.partial(SparseAdam, **options), tables, sparse_gradient)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("options", [{}, {"lr": 1, "betas": (0.0, 0.5), "eps": 1e-30}], ids=str)
def test_sparse_adam_gives_stocks_bits_state_and_versions(options, threads):
    torch.set_num_threads(threads)
    entry = like_stock_sparse(**options)
    assert (entry.kind, entry.calls, entry.fallbacks) == ("SparseAdam", 15, {})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"maximize": True}, "maximize is set"),
        ({"dtype": torch.float64}, "not plain, contiguous float32"),
        ({"shapes": [(50, 8)]}, "so small"),
        ({"shapes": [(300, 8, 8)]}, "whole rows"),
    ],
    ids=str,
)
def test_sparse_adam_leaves_the_rest_to_stock(options, reason):
    entry = like_stock_sparse(**options)
    assert not entry.accelerated
    assert reason in str(entry.fallbacks)


def test_sparse_adam_does_not_trust_a_gradient_that_claims_to_be_coalesced():
    def with_repeats(like, step):
        return sparse_gradient(like, step)._coalesced_(True)

    torch.set_num_threads(1)  # stock's threads would race for a row that is listed twice
    entry = like_stock(SparseAdam, lambda: parameters([(900, 47)]), with_repeats)
    assert entry.fallbacks == {"its gradient is not a valid sparse tensor": 4}


def test_sparse_adam_runs_stock_on_a_build_that_rounds_otherwise(monkeypatch):
    factors = sparse_adam.Factors
    monkeypatch.setattr(sparse_adam, "Factors", lambda *given: factors(*given)._replace(epsilon=1.0001e-3))
    monkeypatch.setattr(checks, "roots_from_mkl", functools.cache(checks.roots_from_mkl.__wrapped__))
    assert like_stock_sparse().fallbacks == {"this build of torch rounds in another way": 15}
