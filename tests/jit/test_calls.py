"""Kernels that are called with arrays and numbers by name."""

import numpy as np
import pytest
import torch

from edgefuse.jit.calls import run


def scale(k, args):
    with k.share(args.count) as at:
        value = args.x[at].to("float64") * args.factor
        args.out[at] = value if args.bias is None else value + args.bias[at]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_kernel_follows_the_types_that_it_is_given(threads):
    read_only = np.frombuffer(np.arange(100.0).tobytes())
    for x in (np.arange(100, dtype=np.float32), read_only, torch.arange(100, dtype=torch.bfloat16)):
        for bias in (None, np.ones(100)):
            out = np.empty(100)
            run(scale, threads=threads, x=x, bias=bias, out=out, factor=np.float64(-0.1), count=np.int32(100))
            assert out.tolist() == [at * -0.1 + (bias is not None) for at in range(100)]


def search(k, args):
    return [k.bisect(k.constant(0), args.count, lambda at: args.x[at] > 2), args.count]


@pytest.mark.parametrize(("x", "places"), [([1, 2, 2, 3], [3, 4]), ([], [0, 0])])
def test_a_kernel_returns_integers(x, places):
    assert run(search, x=np.array(x, np.int32), count=len(x))[:2] == places
