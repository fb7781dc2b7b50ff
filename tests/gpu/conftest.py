import pytest

from edgefuse.backends.triton import self_test
from edgefuse.graph import devices
from edgefuse.runtime import gpu


@pytest.fixture
def device(request):
    return request.config.option.device


@pytest.fixture
def unforced(device, monkeypatch):
    """As a user's program will run once the back end is on by default, with no verdict on any kernel yet."""
    if device == "cpu":
        pytest.skip("only a device's tensors take Triton's way unforced")
    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    monkeypatch.setattr(gpu, "DEFAULT_ON", frozenset(devices.GPUS))
    monkeypatch.setattr(self_test, "_failures", {})
    monkeypatch.setattr(self_test, "distrusted", {})
