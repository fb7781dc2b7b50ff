"""Dropout under the patch has stock's bits, and leaves the generator as stock does."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tqdm
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

import edgefuse
from edgefuse.backends.cpu import masks
from edgefuse.ops import dropout as ours
from tests.support import INF, NAN, only_entry, torchscript

SIZE = ours.MIN_ELEMENTS


def torch_draws_with_the_twister():
    """Some builds draw with MKL. NumPy's Mersenne Twister tells, so a fault in our kernel cannot skip a test."""
    words = np.random.RandomState(5).randint(2**32, size=(SIZE, 2), dtype=np.uint32).astype(np.uint64)
    uniform = ((words[:, 0] << np.uint64(32) | words[:, 1]) % np.uint64(2**53)) / 2**53
    drawn = torch.empty(SIZE, device="cpu").bernoulli_(0.3, generator=torch.Generator().manual_seed(5))
    return np.array_equal(drawn.numpy(), uniform < 0.3)


needs_twister = pytest.mark.skipif(
    not torch_draws_with_the_twister(), reason="this build of torch draws in another way"
)


def outcome(function, x, drawn_before=0):
    torch.manual_seed(3)
    torch.rand(drawn_before), torch.randn(1 if drawn_before % 2 else 0)
    x = x.detach().requires_grad_()
    out = function(x)
    (gradient,) = torch.autograd.grad(out, x, x.detach())
    return [out, gradient, torch.get_rng_state(), torch.randn(3), torch.tensor(out.stride())]


def compare(function, x, drawn_before=0):
    stock = outcome(function, x, drawn_before)
    with edgefuse.patch():
        torch.testing.assert_close(outcome(function, x, drawn_before), stock, rtol=0, atol=0, equal_nan=True)


@needs_twister
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("p", [0.5, 0.6, 0.1, 1e-9, 0.999])
def test_values_gradients_and_state(dtype, p):
    x = torch.randn(SIZE // 4 + 1, 37).to(dtype)
    x[:9, 0], x[:9, 1] = NAN, INF
    compare(nn.Dropout(p), x, drawn_before=5)
    assert only_entry().accelerated


@needs_twister
@pytest.mark.parametrize("size", [312 * 53, 2496 * 7 - 1, 2496 * 7, 2496 * 7 + 1])
@pytest.mark.parametrize("drawn_before", [0, 1, 2, 622, 624])
def test_every_way_to_end_a_block_of_the_generator(size, drawn_before):
    compare(dropout, torch.randn(size), drawn_before)
    assert only_entry().accelerated


@needs_twister
@pytest.mark.parametrize("order", [(0, 2, 1), (1, 2, 0), (2, 1, 0)])
def test_a_transposed_tensor_gets_the_mask_in_the_order_of_its_memory(order):
    compare(lambda x: dropout(x).mul_(2), torch.randn(20, 30, 40).permute(order))
    assert (only_entry().calls, only_entry().fallbacks) == (1, {})


@needs_twister
def test_an_element_that_its_second_word_decides():
    torch.manual_seed(0)
    state, fraction = torch.get_rng_state(), torch.rand(40, dtype=torch.float64)[37].item()
    kept = [masks.draw(40, keep, state)[0][2].item() >> 5 & 1 for keep in (fraction, fraction + 2**-53)]
    assert kept == [0, 1]


@needs_twister
def test_a_large_result_in_place_and_a_second_derivative():
    compare(dropout, torch.randn(5 << 20))
    compare(lambda x: dropout(x * 2, 0.3, inplace=True), torch.randn(SIZE))
    compare(
        lambda x: torch.autograd.grad(dropout(x).pow(3).sum(), x, create_graph=True)[0], torch.randn(SIZE)
    )
    assert (only_entry().calls, only_entry().fallbacks) == (3, {})


@needs_twister
def test_backward_keeps_one_bit_an_element_and_takes_batched_gradients():
    x = torch.ones(SIZE * 8, requires_grad=True)
    with edgefuse.patch():
        out = dropout(x)
    assert [tensor.nbytes < x.numel() / 7 for tensor in out.grad_fn.saved_tensors] == [True]
    (gradients,) = torch.autograd.grad(out, x, torch.ones(2, len(x)), is_grads_batched=True)
    assert torch.equal(gradients, out.expand(2, -1))


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (dropout, torch.randn(200, 400)[:, ::2], "not contiguous"),
        (
            lambda x: checkpoint(lambda x: dropout(x).sin(), x, use_reentrant=False),
            torch.randn(SIZE),
            "checkpointing",
        ),
    ],
)
def test_it_steps_aside_and_says_why(function, x, reason):
    compare(function, x)
    assert [reason in given for given in only_entry().fallbacks] == [True]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: dropout(x[:100]).sum() * x,
        lambda x: dropout(x, training=False),
        nn.Dropout(0.0),
        nn.Dropout(1.0),
        lambda x: torchscript().script(nn.Dropout())(x),
        lambda x: torch.func.vmap(dropout, randomness="different")(x.view(1, -1)).view(-1),
        lambda x: torch.compile(nn.Dropout(), fullgraph=True, backend="aot_eager")(x),
    ],
)
def test_calls_that_are_left_to_torch(function):
    compare(function, torch.randn(SIZE))
    assert not edgefuse.report().layers


def test_in_place_on_a_leaf_is_torchs_error():
    with edgefuse.patch(), pytest.raises(RuntimeError, match="leaf Variable"):
        dropout(torch.ones(SIZE, requires_grad=True), inplace=True)


@needs_twister
def test_an_unknown_thread_stops_it_and_a_progress_bar_does_not():
    done = threading.Event()
    thread = threading.Thread(target=done.wait, name="sampler")
    thread.start()
    try:
        compare(dropout, torch.randn(SIZE))
    finally:
        done.set()
        thread.join()
    with tqdm.tqdm(total=1):
        assert threading.active_count() > 1
        compare(dropout, torch.randn(SIZE))
    assert only_entry().fallbacks == {"thread 'sampler' could be drawing random numbers": 1}
    assert only_entry().calls == 2


def test_a_build_that_draws_otherwise(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "bernoulli_", lambda x, p, generator: torch.rand(len(x), generator=generator) < p
    )
    monkeypatch.setattr(ours, "_mismatch", ours._mismatch.__wrapped__)
    compare(dropout, torch.randn(SIZE))
    assert only_entry().fallbacks == {"this build of torch draws its masks in another way": 1}


def test_unpatch_removes_the_hook():
    with edgefuse.patch():
        assert torch._VF.dropout is not torch.dropout
    assert torch._VF.dropout is torch.dropout


def test_in_place_without_grad_keeps_the_tensors_history():
    def function(x):
        doubled = x * 2
        with torch.no_grad():
            return dropout(doubled, inplace=True)

    compare(function, torch.randn(SIZE))


@needs_twister
def test_a_pool_stops_it_only_while_it_has_work():
    def is_ours():
        edgefuse.report(reset=True)
        nn.Dropout()(torch.ones(SIZE))
        return only_entry().accelerated

    started, done = threading.Event(), threading.Event()
    with edgefuse.patch(), ThreadPoolExecutor(1) as pool:
        work = pool.submit(lambda: (started.set(), done.wait()))
        started.wait()
        while_busy = is_ours()
        done.set(), work.result()
        assert not while_busy and any(is_ours() or time.sleep(0.01) for _ in range(500))


def test_a_busy_pool_is_noticed_after_work_has_waited_in_its_queue():
    queued, started, done = threading.Event(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(queued.wait)
        for _ in range(5):
            pool.submit(int)
        pool.submit(lambda: (started.set(), done.wait()))
        queued.set()
        started.wait()
        try:
            compare(dropout, torch.randn(SIZE))
        finally:
            done.set()
    assert not only_entry().accelerated


@needs_twister
@pytest.mark.parametrize("drawn_before", [0, 1, 623, 624])
@pytest.mark.parametrize("count", [1, 312 << 12, (312 << 12) + 313, (7 * 312 << 12) + 5])
def test_a_jump_leaves_the_generator_where_the_draws_would(count, drawn_before):
    generator = torch.Generator().manual_seed(drawn_before)
    torch.rand(drawn_before, generator=generator)
    skipped = masks.skip(count, generator.get_state())
    torch.empty(count).bernoulli_(0.5, generator=generator)
    assert torch.equal(skipped, generator.get_state())


@needs_twister
@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_a_large_mask(threads, monkeypatch):
    monkeypatch.setattr(masks, "_MIN_PART_ROUNDS", 100)
    monkeypatch.setattr(masks, "thread_count", lambda: threads)
    compare(dropout, torch.randn(3_000_001), drawn_before=3)
    assert only_entry().accelerated
