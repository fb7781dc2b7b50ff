import pytest
import torch

from edgefuse.jit.compiler import compiled

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.cpu_tensors]


def store_first_lanes(k, dtype, lanes, count):
    k.array("out", dtype).store(k.array("x", "float32").load(lanes, count), count)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(("lanes", "count"), [(2, 1), (4, 1), (16, 1), (16, 2), (16, 15)])
def test_a_store_of_some_lanes_touches_no_other_element(dtype, lanes, count):
    x = torch.ones(16)
    out = torch.full((17,), 7, dtype=getattr(torch, dtype))
    compiled(store_first_lanes, dtype, lanes, count).launch(1, {"x": x.data_ptr(), "out": out.data_ptr()})
    assert out.tolist() == [1] * count + [7] * (17 - count)
