"""Torch's own function is found behind a wrapper, whenever that was installed."""

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edgefuse.frontend import originals

pytestmark = pytest.mark.cpu_tensors  # the mode that places tensors would apply a wrapper once more


class CallsOriginal(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return originals.original(function)(*args, **kwargs or {})


@pytest.mark.parametrize("before_import", [False, True])
@pytest.mark.parametrize("decorate", [lambda wrapper: wrapper, torch.no_grad()], ids=["plain", "no_grad"])
@pytest.mark.parametrize(("owner", "name"), [(functional, "leaky_relu"), (Tensor, "norm"), (Tensor, "exp")])
def test_a_wrapper_is_applied_once(owner, name, decorate, before_import, monkeypatch):
    x = torch.randn(5)
    stock = getattr(owner, name)
    expected = 2 * stock(x)
    monkeypatch.setattr(owner, name, decorate(lambda *args, **kwargs: 2 * stock(*args, **kwargs)))
    if before_import:
        monkeypatch.setattr(originals, "_UNWRAPPED_AT_IMPORT", {})
    with CallsOriginal():
        result = getattr(owner, name)(x)
    assert torch.equal(result, expected)
