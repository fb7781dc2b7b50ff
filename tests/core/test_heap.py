"""The patch keeps a step's freed memory, within a bound, and only while it lasts."""

import os
import platform

import pytest

from edgefuse.core import heap
from tests.support import python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="for glibc's allocator")

MB = 1 << 20
SCRIPT = """
import ctypes, psutil, edgefuse

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p

def kept(blocks):
    libc.malloc_trim(0)
    before = psutil.Process().memory_info().rss
    addresses = (ctypes.c_void_p * blocks)()
    for at in range(blocks):
        addresses[at] = ctypes.memset(libc.malloc(8 << 20), 1, 8 << 20)
    for address in addresses:
        libc.free(ctypes.c_void_p(address))
    return psutil.Process().memory_info().rss - before

with edgefuse.patch():
    print(kept(16), kept(48))
print(kept(16))
"""


def kept_bytes(**variables):
    """Of 128 MB that are freed under the patch, of 384 MB, and of 128 MB after it."""
    run = python("-c", SCRIPT, env=os.environ | variables)
    assert run.returncode == 0, run.stderr
    return list(map(int, run.stdout.split()))


def test_freed_memory_is_kept_up_to_the_bound_and_until_the_patch_ends():
    within, beyond, afterwards = kept_bytes()
    assert within > 100 * MB
    assert beyond <= heap.KEPT_BYTES
    assert afterwards <= 64 * MB


@pytest.mark.parametrize(
    "variables", [{"MALLOC_TRIM_THRESHOLD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=0"}]
)
def test_the_user_s_own_limits_stay(variables):
    assert max(kept_bytes(**variables)) < 16 * MB
