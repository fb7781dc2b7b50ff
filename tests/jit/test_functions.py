import pytest
import torch

from edgefuse import Graph
from edgefuse.graph.graph import topology_of
from edgefuse.ir.elementwise import call
from edgefuse.ir.expressions import Domain, Input
from edgefuse.ir.program import Program
from edgefuse.runtime.autograd import execute
from tests.support import INF, NAN

NAMES = ["abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_within_four_ulps_over_the_whole_range(name, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.cat(
        [torch.logspace(-320, 308, 4001, dtype=torch.float64), torch.linspace(0, 800, 40_001).double()]
    )
    x = torch.cat(
        [sizes, -sizes, 1 + torch.randn(999).double() / 100, torch.tensor([INF, -INF, NAN, -1])]
    ).to(dtype)[None]
    program = Program(name, call(name, Input("x", Domain.SOURCE)), Domain.EDGE)
    out = execute(program, topology_of(Graph([[0], [0]])), {"x": x}, dtype)
    expected = getattr(torch, name)(x.double()).to(dtype)
    torch.testing.assert_close(out, expected, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_derivatives(name):
    program, topology = (
        Program(name, call(name, Input("x", Domain.SOURCE))),
        topology_of(Graph([[0, 1], [0, 0]])),
    )
    x = (torch.rand(2, 3, dtype=torch.float64) + 0.5).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: execute(program, topology, {"x": x}, torch.float64), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exp_has_the_same_bits_in_vectors_of_any_length(dtype):
    x = torch.cat([torch.linspace(-760, 720, 63_996), torch.tensor([INF, -INF, 0.0, -1e-30])]).to(dtype)
    program = Program("exp", call("exp", Input("x", Domain.SOURCE)), Domain.EDGE)

    def at_width(width):
        loops = torch.arange(len(x) // width).expand(2, -1)
        return execute(program, topology_of(Graph(loops)), {"x": x.view(-1, width)}, dtype).flatten()

    assert torch.equal(at_width(32), at_width(2))
