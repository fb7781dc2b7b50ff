import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from torch_geometric import EdgeIndex

from edgefuse import Graph, configure, spmm
from edgefuse.graph import indices, layouts, small_layouts
from edgefuse.graph.generators import communities
from edgefuse.graph.graph import topology_of
from edgefuse.graph.topology import Topology
from tests.support import REDUCTIONS, column, edges, expect, graphs, oracle, random_edges


@pytest.mark.parametrize("in_one_call", [True, False])
@given(graphs())
def test_layouts_list_sources_in_ascending_then_callers_order(in_one_call, case):
    edge_index, sources, targets = case
    graph = Graph(edge_index, (sources, targets))
    with mock.patch.object(small_layouts, "is_small", return_value=in_one_call):
        topology_of(graph).rows()
    for reverse in (False, True):
        column_ids, row_ids = (edge_index.flip(0) if reverse else edge_index).numpy()
        order = np.lexsort((column_ids, row_ids))
        rows = topology_of(graph).rows(reverse)
        assert rows.columns.tolist() == column_ids[order].tolist()
        assert (np.arange(len(order)) if rows.ids is None else rows.ids).tolist() == order.tolist()
        assert np.diff(rows.pointers).tolist() == np.bincount(row_ids, minlength=rows.num_rows).tolist()
        assert torch.equal(graph.edge_index, edge_index)


def test_edges_that_come_in_order_need_no_ids():
    topology = topology_of(Graph(edges("0>0 0>1 0>1 1>0 2>1"), 3))
    assert topology.rows(reverse=True).ids is None
    assert topology.rows().ids.tolist() == [0, 3, 1, 2, 4]


@pytest.mark.parametrize("given", ["1>1 2>0 0>1 1>1", "2>0 0>1"])
def test_self_loops_take_the_place_of_those_that_are_given(given):
    assert Topology(*edges(given).numpy(), 3, 3, loops=2).edges().tolist() == [[2, 0, 0, 1], [0, 1, 0, 1]]


def test_a_self_loop_is_checked_before_it_is_dropped():
    with pytest.raises(IndexError, match="edge 1 has source node 7"):
        Topology(*edges("0>1 7>7").numpy(), 3, 3, loops=3)
    with pytest.raises(IndexError, match="3 self loops do not fit 3 sources and 2 targets"):
        Topology(*edges("0>1").numpy(), 3, 2, loops=3)


def test_a_sort_on_several_threads_is_stable():
    torch.set_num_threads(3)
    edge_index = random_edges(500, 300, 400_000)
    rows = topology_of(Graph(edge_index, (500, 300))).rows()
    assert np.array_equal(rows.ids, np.lexsort(edge_index.numpy()))


def test_each_layout_is_built_once_and_only_on_demand(monkeypatch):
    built, sort = [], layouts.grouped
    monkeypatch.setattr(layouts, "grouped", lambda *arguments: built.append(1) or sort(*arguments))
    graph, x = Graph(random_edges(90, 90, 70_000), 90), torch.randn(90, 1, requires_grad=True)
    assert len(built) == 0
    spmm(graph, x)
    assert len(built) == 2  # by source, then by target
    for _ in range(3):
        spmm(graph, x).sum().backward()
    assert len(built) == 3


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_graph_owns_its_edges(dtype):
    edge_index = edges("0>2 1>2").to(dtype)
    graph = Graph(edge_index, 3)
    edge_index.fill_(10**6)
    graph.edge_index.fill_(10**6)
    expect(spmm(graph, column(1, 2, 4)), [0, 0, 3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0>1 -1>0", "edge 1 has source node -1"),
        ("0>-1", "target node -1"),
        ("3>0", "source node 3, but there are 3"),
        ("0>3", "target node 3"),
        (f"{2**32 + 1}>0", f"node {2**32 + 1}"),
    ],
)
def test_bad_indices_are_named(text, message):
    with pytest.raises(IndexError, match=message):
        Graph(edges(text), 3)


@pytest.mark.parametrize(
    ("edge_index", "num_nodes", "error", "message"),
    [
        (torch.tensor([[0.5], [1.0]]), 3, TypeError, "must hold integers, but starts with 0.5"),
        (torch.tensor([[True], [False]]), 3, TypeError, "must hold integers"),
        ([[None], [1]], 3, TypeError, "must hold integers"),
        (torch.zeros(3, 2, dtype=torch.long), 3, ValueError, r"\[3, 2\]; transpose it"),
        (torch.eye(2).to_sparse(), 2, TypeError, "from_sparse"),
        (edges("0>1"), 2.0, TypeError, "num_nodes must be an integer"),
        (edges("0>1"), -2, ValueError, "negative"),
        (edges("0>1"), (2, 2, 2), ValueError, "sources, targets"),
        (edges("0>2"), (3, 2), ValueError, "target node 2"),
    ],
)
def test_bad_arguments_are_explained(edge_index, num_nodes, error, message):
    with pytest.raises(error, match=message):
        Graph(edge_index, num_nodes)


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        torch.Tensor.tolist,
        EdgeIndex,
        lambda e: e.to(torch.uint8),
        lambda e: e.t().contiguous().t(),
    ],
)
def test_edges_come_in_many_forms(convert):
    graph = Graph(convert(edges("0>2 1>2 1>0")))
    assert (graph.num_nodes, graph.num_edges) == (3, 3)
    expect(spmm(graph, column(1, 2, 4)), [2, 0, 3])


def test_int32_ids_whose_product_overflows():
    graph = Graph(edges("60000>60000 1>2").int(), 60_001)
    out = spmm(graph, torch.arange(60_001.0))
    assert graph.num_edges == 2
    assert (out[2], out[60_000], out.count_nonzero()) == (1, 60_000, 2)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("schedule", ["tile=0", "tile=16 pack=1"])
def test_64_bit_indices(monkeypatch, reduce, schedule):
    edge_index = random_edges(50, 50, 600)
    assert topology_of(Graph(edge_index, 50)).rows().columns.dtype == np.int32
    monkeypatch.setattr(indices, "INT32_LIMIT", 100)
    graph, leaves = (
        Graph(edge_index, 50),
        [torch.randn(50, 5, requires_grad=True), torch.rand(600, requires_grad=True)],
    )
    with configure(schedule=schedule):
        out, expected = spmm(graph, *leaves, reduce), oracle(edge_index, 50, *leaves, reduce).float()
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(
            torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(expected.sum(), leaves)
        )
    assert topology_of(graph).rows(True).columns.dtype == np.int64


def test_offsets_past_2_to_the_31_elements():
    # Only the rows that are written take memory.
    x = torch.empty(2**31 + 2**20, dtype=torch.bfloat16).as_strided((1025, 2), (2**21, 1))
    x[1024], x[3] = 5, 2
    with configure(schedule="pack=0"):
        expect(spmm(Graph(edges("1024>0 3>0"), (1025, 1)), x), [7, 7])


FORMATS = {
    "torch coo": lambda dense: dense.to_sparse(),
    "torch csr": lambda dense: dense.to_sparse_csr(),
    "torch csc": lambda dense: dense.to_sparse_csc(),
    **{
        f"scipy {f}": lambda dense, f=f: scipy.sparse.coo_array(dense.numpy()).asformat(f)
        for f in ("coo", "csr", "csc", "lil", "dia")
    },
    "scipy float64 matrix": lambda dense: scipy.sparse.csr_matrix(dense.double().numpy()),
}


@pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
def test_from_sparse_makes_spmm_the_matrix_product(convert):
    dense, x = torch.randn(7, 5) * (torch.rand(7, 5) < 0.4), torch.randn(5, 3)
    graph = Graph.from_sparse(convert(dense))
    assert (graph.num_sources, graph.num_targets, graph.num_nodes) == (5, 7, (5, 7))
    torch.testing.assert_close(spmm(graph, x), dense @ x)
    torch.testing.assert_close(spmm(graph, x, 2 * graph.weight.float()), 2 * dense @ x)


def test_from_sparse_keeps_duplicates_and_copies_values():
    matrix = scipy.sparse.coo_array(([2, 2, 1], ([0, 0, 0], [0, 0, 1])), shape=(1, 2))
    tensor = torch.sparse_coo_tensor([[0, 0, 0], [0, 0, 1]], [2.0, 2, 1], (1, 2))
    built = [Graph.from_sparse(matrix), Graph.from_sparse(tensor)]
    matrix.data[:] = 0
    tensor._values().zero_()
    for graph in built:
        expect(torch.cat([spmm(graph, column(3, 9), reduce=reduce) for reduce in REDUCTIONS]), [21, 7, 9, 6])


def test_gradients_reach_a_matrix_that_wants_them():
    values = torch.tensor([3.0, 0.5], requires_grad=True)
    graph = Graph.from_sparse(torch.sparse_coo_tensor([[0, 0], [1, 0]], values, (1, 2)))
    spmm(graph, column(2, 10)).sum().backward()
    expect(values.grad, [10, 2])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_a_learned_matrix_is_followed_from_step_to_step(layout):
    matrix = torch.tensor([[3.0, 0.5]]).to_sparse(layout=layout).requires_grad_()
    graph = Graph.from_sparse(matrix)
    for total in (11, 22):
        out = spmm(graph, column(2, 10))
        expect(out, [total])
        expect(torch.autograd.grad(out.sum(), matrix)[0].to_dense(), [2, 10])
        matrix.detach().values().mul_(2)


@pytest.mark.parametrize(
    ("pointers", "columns", "message"),
    [
        ([0, 2, 1, 2], [0, 1], "falls from 2 to 1"),
        ([0, 1, 1, 5], [0, 1], "from 0 to 5"),
        ([0, 1, 1, 2], [0, 7], "node 7"),
    ],
)
def test_a_damaged_matrix_is_refused(pointers, columns, message):
    matrix = torch.sparse_csr_tensor(pointers, columns, torch.ones(2), (3, 3), check_invariants=False)
    with pytest.raises(ValueError, match=message):
        Graph.from_sparse(matrix)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (torch.eye(2), "a dense tensor"),
        (torch.ones(2, 2, 2).to_sparse(), "shape is"),
        (scipy.sparse.eye(2, dtype=complex), "complex"),
    ],
)
def test_what_is_not_a_real_matrix_is_refused(matrix, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Graph.from_sparse(matrix)


def test_a_graph_can_be_copied_after_use():
    graph, x = Graph.from_sparse(torch.randn(4, 3).to_sparse()), torch.randn(3, 2)
    out = spmm(graph, x)
    for twin in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert torch.equal(spmm(twin, x), out)


def test_generated_graphs_are_as_ordered():
    data = communities(2000, 40_000, inside=0.7, features=4, classes=5)
    pairs = set(map(tuple, data.edge_index.t().tolist()))
    assert len(pairs) == 40_000
    assert all((b, a) in pairs and a != b for a, b in pairs)
    assert (data.y[data.edge_index[0]] == data.y[data.edge_index[1]]).sum() == 28_000
    assert data.edge_index[0].bincount().max() > 5 * 20
    assert torch.equal(data.edge_index, communities(2000, 40_000, 0.7, 4, 5).edge_index)
