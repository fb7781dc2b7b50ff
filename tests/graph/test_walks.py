import numpy as np
import pytest
import torch

from edgefuse.core.errors import CompileError, GraphError
from edgefuse.graph import indices
from edgefuse.graph.walks import WalkGraph
from edgefuse.jit import calls


def csr(rows):
    pointers = torch.tensor([0, *np.cumsum([len(row) for row in rows])])
    return pointers, torch.tensor([node for row in rows for node in row], dtype=torch.long)


def random_rows(nodes=60, dead_ends=True):
    """Unsorted, with duplicates and loops. No edge leads to the last node, which has none."""
    rng = np.random.default_rng(0)
    degrees = rng.integers(0 if dead_ends else 1, 9, nodes - 1)
    return [rng.integers(nodes - 1, size=degree).tolist() for degree in degrees] + [[]]


def refuse(*_):
    raise CompileError("no LLVM")


@pytest.fixture(params=["int32", "int64", "numpy"])
def any_engine(request, monkeypatch):
    if request.param == "int64":
        monkeypatch.setattr(indices, "INT32_LIMIT", 0)
    if request.param == "numpy":
        monkeypatch.setattr(calls, "compiled", refuse)


def test_uniform_walks_follow_one_fraction_a_step(any_engine):
    rows, starts = random_rows(), torch.arange(60).repeat(2)
    pointers, columns = csr(rows)
    torch.manual_seed(3)
    nodes, edges = WalkGraph(pointers, columns).walk(starts, 5, with_edges=True)
    torch.manual_seed(3)
    for walk, fractions in enumerate(torch.rand(120, 5)):
        node = int(starts[walk])
        assert nodes[walk, 0] == node
        for step, fraction in enumerate(fractions):
            edge = int(pointers[node]) + int(fraction * len(rows[node])) if rows[node] else -1
            node = int(columns[edge]) if rows[node] else node
            assert (nodes[walk, step + 1], edges[walk, step]) == (node, edge)


def check_against_pyg_libs_stream(rows, starts):
    words, bits = [], 0

    def draw(degree):
        nonlocal bits
        needed = 16 if degree < 2**16 else 32
        if bits < needed:
            words[:] = words[:-1] or torch.randint(-(2**63), 2**63 - 1, (128,)).tolist()
            bits = 64
        bits -= needed
        words[-1], low = divmod(words[-1], 2**needed)
        return low % degree

    torch.manual_seed(3)
    expected = [[start] for start in starts.tolist()]
    for walk in expected:
        for _ in range(7):
            row = rows[walk[-1]]
            walk.append(row[draw(len(row))] if row else walk[-1])
    state = torch.get_rng_state()
    torch.manual_seed(3)
    assert WalkGraph(*csr(rows)).walk(starts, 7, draws="pyg_lib").nodes.tolist() == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_pyg_libs_walks_share_one_stream_of_bits(any_engine):
    check_against_pyg_libs_stream(random_rows(dead_ends=False), torch.arange(60).repeat(3))


def test_pyg_libs_walks_with_dead_ends_and_hubs():
    hub = np.random.default_rng(0).integers(60, size=70_000).tolist()
    check_against_pyg_libs_stream([hub] * 15 + random_rows()[15:], torch.arange(60).repeat(9))


@pytest.mark.parametrize(("p", "q"), [(0.25, 4), (4, 0.25), (1, 2), (3, 1), (1e-9, 1), (1e9, 1e9), (50, 100)])
def test_biased_steps_have_the_weights_of_node2vec(p, q):
    # From 0 and then 1: 2 and 5 have an edge to 0, and 3 has none though 0 has one to it. 6 has no way back.
    rows = [[1, 3, 6], [4, 2, 0, 3, 2, 5], [7, 1, 0], [1], [], [0], [4, 3, 2], []]
    nodes = WalkGraph(*csr(rows)).walk(torch.zeros(90_000, dtype=torch.long), 2, p, q).nodes
    for middle in (1, 6):
        ends = nodes[nodes[:, 1] == middle, 2]
        assert len(ends) / len(nodes) == pytest.approx(1 / 3, abs=0.01)
        weights = np.zeros(8)
        for end in rows[middle]:
            weights[end] += 1 / p if end == 0 else 1 if 0 in rows[end] else 1 / q
        shares = np.bincount(ends.numpy(), minlength=8) / len(ends)
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.01)


@pytest.mark.parametrize(("p", "draws"), [(1, "torch_cluster"), (1, "pyg_lib"), (0.5, "torch_cluster")])
@pytest.mark.parametrize("dead_ends", [False, True])
def test_a_seed_gives_the_same_walks_along_edges_on_any_threads(p, draws, dead_ends):
    pointers, columns = csr(random_rows(dead_ends=dead_ends))
    graph, results = WalkGraph(pointers, columns), []
    for threads, seed in ((1, 0), (3, 0), (3, 1)):
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        results.append(graph.walk(torch.arange(60).repeat(11), 12, p, p, with_edges=True, draws=draws))
    assert torch.equal(results[0].edges, results[1].edges)
    assert not torch.equal(results[0].edges, results[2].edges)
    nodes, edges = results[1]
    before, after, moved = nodes[:, :-1], nodes[:, 1:], edges >= 0
    assert torch.equal(moved, pointers.diff()[before] > 0)
    assert torch.equal(after, torch.where(moved, columns[edges], before))
    assert torch.equal(torch.bucketize(edges[moved], pointers, right=True) - 1, before[moved])


@pytest.mark.parametrize("options", [{}, {"draws": "pyg_lib"}, {"p": 2}])
def test_nothing_to_walk(options):
    graph = WalkGraph(*csr([[], []]))
    assert graph.walk(torch.tensor([1]), 2, **options).nodes.tolist() == [[1, 1, 1]]
    assert graph.walk(torch.tensor([1]), 0, **options).nodes.tolist() == [[1]]
    assert graph.walk(torch.tensor([], dtype=torch.long), 2, **options).nodes.shape == (0, 3)


def test_the_graph_is_a_copy():
    pointers, columns = csr([[1], [0]])
    graph = WalkGraph(pointers, columns)
    columns.fill_(10**9)
    assert graph.walk(torch.tensor([0]), 2).nodes.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    ("pointers", "columns", "start", "message"),
    [
        ([0, 1, 2], [1, 2], 0, "target node 2"),
        ([0, 1, 2], [-1, 0], 0, "target node -1"),
        ([0, 1, 3], [1, 0], 0, "from 0 to 3"),
        ([0, 3, 2], [1, 0], 0, "falls from 3 to 2"),
        ([0, 1, 2], [1, 0], 2, "starts at node 2"),
        ([0, 1, 2], [1, 0], -1, "starts at node -1"),
    ],
)
def test_bad_indices_are_named(pointers, columns, start, message):
    with pytest.raises(GraphError, match=message):
        WalkGraph(torch.tensor(pointers), torch.tensor(columns)).walk(torch.tensor([start]), 2)


@pytest.mark.parametrize("p", [0, -1, float("nan"), float("inf")])
def test_bad_p_is_refused(p):
    with pytest.raises(ValueError, match="positive and finite"):
        WalkGraph(*csr([[0]])).walk(torch.tensor([0]), 2, p)
