import pytest

from edgefuse.backends.triton import self_test


@pytest.fixture
def device(request):
    return request.config.option.device


@pytest.fixture
def unforced(device, monkeypatch):
    """As a user's program runs, with no verdict on any kernel yet."""
    if device == "cpu":
        pytest.skip("only a device's tensors take Triton's way unforced")
    monkeypatch.setenv("EDGEFUSE_BACKEND", "auto")
    monkeypatch.setattr(self_test, "_failures", {})
    monkeypatch.setattr(self_test, "distrusted", {})
