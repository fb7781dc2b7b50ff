import contextlib
import functools
from collections import Counter

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tests.fuzz.whole import oracle, search
from tests.fuzz.whole.generator import generate

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]


def test_random_whole_programs_equal_stock():
    outcomes = Counter(map(search.compare, range(40)))
    assert outcomes["fused"] >= 3, outcomes
    assert outcomes["fused"] + outcomes["not fused"] >= 35, outcomes


FOUND = {
    "autocast inside a kernel of torch's that gets a lazy tensor": """
x = tensor(1, 6, 8).requires_grad_()
matrix = torch.sparse_coo_tensor(index(2, 40, 2, 90), tensor(3, 90), (40, 40))
with torch.autocast('cpu'):
    see(torch.sparse.mm(matrix, x[index(4, 6, 40)]), torch.sparse.mm(matrix, x[index(4, 6, 40)].bfloat16()))
""",
    "every other column of a sum's gradient": """
x = tensor(1, 6, 8).requires_grad_()
ends = index(2, 6, 300)
rows = softmax(functional.normalize(x[:, 1:], dim=-1), index(3, 3, 6), num_nodes=3, dim=0)
torch.zeros(6, 3).index_add_(0, ends, rows[index(4, 6, 300), 1::2]).square().mean().backward()
see(x.grad)
""",
    "a copy of a batch whose rows are not evenly spaced": """
x = tensor(1, 6, 3).requires_grad_()
rows = x[index(2, 6, 6)].tanh()
see((rows[::3].unsqueeze(1) - rows.reshape(-1, 3, 3)).tanh(), rows.view(2, 3, 3).transpose(0, 1).clone())
see(rows[:2][index(3, 2, 6), :-1][index(4, 6, 2)])
""",
    "the parts of a composite op under autocast and inference mode": """
rows = tensor(1, 6, 8)[index(2, 6, 90)]
with torch.inference_mode(), torch.autocast('cpu'):
    see(module(3, nn.GRUCell(8, 8))(rows.bfloat16(), rows), torch.tensordot(rows, tensor(4, 8, 5), 1))
    see(functional.linear(rows, tensor(5, 5, 8)), torch.cdist(rows, rows), torch.inner(rows, tensor(6, 5, 8)))
""",
    "a view that autograd has given up": """
x = tensor(1, 600, 600).requires_grad_()
view = Reversed.apply(x)
with torch.no_grad():
    x.mul_(2)
    see(module(2, nn.Linear(600, 100))(view))
""",
}


@pytest.mark.parametrize("name", FOUND)
def test_what_the_search_has_found(name):
    oracle.check(FOUND[name], torch.float32)


def is_gather(function, arguments):
    rows = arguments[1] if function is torch.Tensor.__getitem__ else None
    return isinstance(rows, torch.Tensor) and rows.dtype == torch.int64 and arguments[0].is_floating_point()


class LateGather(TorchFunctionMode):
    """`x[rows]` gets its elements when it is first used, from `x` and `rows` as they are by then."""

    def __init__(self, copies=False):
        super().__init__()
        self.copies = copies
        self.pending = {}

    def __torch_function__(self, function, types, arguments=(), options=None):
        for argument in arguments:
            for each in argument if isinstance(argument, list | tuple) else [argument]:
                if id(each) in self.pending:
                    out, x, rows = self.pending.pop(id(each))
                    with torch.inference_mode():
                        out.data.copy_(x[rows])
        out = function(*arguments, **options or {})
        if is_gather(function, arguments):
            self.pending[id(out)] = (
                out,
                *(each.detach().clone() if self.copies else each for each in arguments),
            )
        return out


class WrappingGather(TorchFunctionMode):
    """Raises no error for an index that is out of range."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if is_gather(function, arguments) and len(arguments[0]):
            return arguments[0][arguments[1] % len(arguments[0])]
        return function(*arguments, **options or {})


class ForgetfulDropout(TorchFunctionMode):
    """Draws the right mask, but leaves the generator where it was."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        with torch.random.fork_rng() if function is functional.dropout else contextlib.nullcontext():
            return function(*arguments, **options or {})


class SteepGather(TorchFunctionMode):
    """Gives the right elements, and a gradient that is a hundredth too large."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        out = function(*arguments, **options or {})
        if is_gather(function, arguments) and out.requires_grad:
            out.register_hook(lambda gradient: None if gradient is None else gradient * 1.01)
        return out


@functools.cache
def program(seed):
    return generate(seed)


def first_difference(patch, seeds):
    for seed in seeds:
        try:
            oracle.check(program(seed).source(), program(seed).dtype, patch)
        except AssertionError:
            return seed
        except oracle.StockRaises:
            pass
    return None


@pytest.mark.slow
@pytest.mark.parametrize("fault", [WrappingGather, ForgetfulDropout, SteepGather])
def test_a_planted_fault_is_found(fault):
    assert first_difference(fault, range(500)) is not None


@pytest.mark.slow
def test_a_gather_that_reads_late_is_found_and_shown_by_a_short_script(monkeypatch):
    seed = first_difference(LateGather, range(500))
    assert first_difference(functools.partial(LateGather, copies=True), range(seed + 1)) is None
    with pytest.raises(AssertionError) as failure:
        search.compare(seed, LateGather)
    script = str(failure.value)
    assert len(script.splitlines()) < 25, script
    exec(script, {})
    monkeypatch.setattr(oracle, "check", functools.partial(oracle.check, patch=LateGather))
    with pytest.raises(AssertionError, match="is off by|raises"):
        exec(script, {})
