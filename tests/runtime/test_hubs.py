"""A row that holds much of the graph is summed in pieces."""

import pytest
import torch
from torch_geometric.nn import GCNConv

import edgefuse
from edgefuse.graph.graph import topology_of
from edgefuse.runtime.hubs import EDGES_A_PIECE, MIN_HUB_EDGES
from tests.support import outputs_and_gradients, random_edges

NODES = MIN_HUB_EDGES + 5000
SPOKES = torch.stack([torch.arange(NODES), torch.full((NODES,), 7)])
EDGES = torch.cat([SPOKES, random_edges(NODES, NODES, 9000), SPOKES.flip(0)], 1)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_against_float64_on_any_threads(reduce, dtype, tolerance):
    leaves = [torch.rand(shape).to(dtype).requires_grad_() for shape in ((NODES, 5), (EDGES.shape[1],))]
    x, weight = (leaf.detach().double().requires_grad_() for leaf in leaves)
    exact = torch.zeros_like(x).index_add(0, EDGES[1], x[EDGES[0]] * weight[:, None])
    exact = exact / EDGES[1].bincount()[:, None] if reduce == "mean" else exact
    graph, runs = edgefuse.Graph(EDGES), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        out = edgefuse.spmm(graph, *leaves, reduce)
        runs.append([out, *torch.autograd.grad(out.sum(), leaves)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    expected = [exact, *torch.autograd.grad(exact.sum(), [x, weight])]
    torch.testing.assert_close(runs[0], [each.to(dtype) for each in expected], rtol=tolerance, atol=1e-6)
    for reverse in (False, True):
        split = topology_of(graph).memo.once(("hubs", reverse), lambda: None)
        assert split.owners.tolist() == [7] * -(-NODES // EDGES_A_PIECE)


def test_a_virtual_node_in_a_layer():
    layer, x = GCNConv(4, 3).double(), torch.randn(NODES, 4, dtype=torch.float64, requires_grad=True)
    stock = outputs_and_gradients(layer, (x, EDGES), [x])
    with edgefuse.patch():
        torch.testing.assert_close(outputs_and_gradients(layer, (x, EDGES), [x]), stock)
    assert "normalised sum, epilogue" in [kernel.op for kernel in edgefuse.report().layers[0].kernels]
