import numpy as np
import pytest
import torch

from edgefuse.graph.digest import MIN_PARALLEL_BYTES, digest


@pytest.mark.parametrize("is_uncached", [False, True])
def test_any_change_shows_and_threads_do_not(is_uncached, monkeypatch):
    if is_uncached:
        monkeypatch.setattr("edgefuse.graph.digest._MIN_UNCACHED_BYTES", 0)
    random = np.random.default_rng(0)
    array = random.integers(0, 1000, MIN_PARALLEL_BYTES // 8 + 77)
    torch.set_num_threads(1)
    seen = {digest(array)}
    torch.set_num_threads(3)
    assert digest(array.copy()) in seen

    places = [
        0,
        1,
        511,
        512,
        len(array) - 78,
        len(array) - 77,
        len(array) - 1,
        *random.integers(0, len(array), 200),
    ]
    for place in places:
        array[place] ^= 1 << random.integers(0, 63)
        seen.add(digest(array))
    for distance in (1, 8, 512):  # the same values in other places
        array[[5, 5 + distance]] = [-1, -2]
        seen.add(digest(array))
        array[[5, 5 + distance]] = [-2, -1]
        seen.add(digest(array))
    seen.add(digest(np.concatenate([array[512:1024], array[:512], array[1024:]])))
    assert len(seen) == 1 + len(places) + 6 + 1
