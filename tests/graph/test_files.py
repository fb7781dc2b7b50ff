import bz2
import gzip
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch

from edgefuse import read_graph
from tests.graph.reading import listed, reader

EDGES, WEIGHTS = [(10, 30), (30, 20), (10, 20), (20, 10)], [0.5, 2.0, -1.25, 1000.0]
PLAIN = "10,30\n30,20\n10,20\n20,10\n"
WEIGHTED = "10;30;0.5\n30;20;2\n10;20;-1.25\n20;10;1e3\n"
BANNER = "%%MatrixMarket matrix coordinate real general\n"
FILES = Path(os.environ.get("EDGEFUSE_DATA", "data")) / "files"
needs_files = pytest.mark.skipif(not FILES.is_dir(), reason="needs files/ under $EDGEFUSE_DATA")


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.replace(",", delimiter) for delimiter in (",", ", ", ";", "\t", "|", " ", " \t ")),
        *(
            PLAIN.replace("\n", end)
            for end in ("\r\n", "\r", "\n\n", ",\n", ",a label\n", "\n% note\n", "\n,\n")
        ),
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        *(compress(PLAIN.encode()) for compress in (gzip.compress, bz2.compress)),
        PLAIN.strip(),
        "# From\tTo\n// more\n" + PLAIN,
        "id1,id2\n" + PLAIN,
        "person,friend\n" + PLAIN,
        "Café survey, 2024 edition\n\nperson,friend\n".encode("cp1252") + PLAIN.encode(),
        "Links of 2024\nperson friend\n" + PLAIN.replace(",", " "),
        "sep=;\n" + PLAIN.replace(",", ";"),
        '"10","30"\n"30","20"\n"10","20"\n"20","10"\n',
        PLAIN.replace("\n", ".0\n"),
        "".join(f"{a:.18e} {b:.18e}\n" for a, b in EDGES),
        ",person,friend\n" + "".join(f"{at},{a},{b}\n" for at, (a, b) in enumerate(EDGES)),
        "Id,Target,Source,Time\n" + "".join(f"{at},{b},{a},17\n" for at, (a, b) in enumerate(EDGES)),
        'from,to,note\n10,30,"two\n# lines"\n30,20,\n10,20,\n20,10,\n',
    ],
)
def test_an_edge_list_however_it_was_saved(content, read):
    graph = read(content)
    assert (listed(graph), graph.num_nodes, graph.weight) == (EDGES, 3, None)
    assert graph.node_ids.tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTED,
        WEIGHTED.replace(".", ","),
        WEIGHTED.replace(".", ",").replace(";", " "),
        WEIGHTED.replace(".", ",").replace("1e3", "1.000"),
        WEIGHTED.replace("1e3", "1,000").replace("-", "\u2212"),
        "Weight\tsrc\tdst\n" + "".join(f"{w}\t{a}\t{b}\n" for (a, b), w in zip(EDGES, WEIGHTS, strict=True)),
        "".join(f"{a} {b} {{'weight': {w}}}\n" for (a, b), w in zip(EDGES, WEIGHTS, strict=True)),
    ],
)
def test_weights(content, read):
    assert (listed(read(content)), read(content).weight.tolist()) == (EDGES, WEIGHTS)
    assert read(content, weights=False).weight is None


@pytest.mark.parametrize("header", ["", "source,target\n", "My friends\nNode 1,Node 2\n"])
def test_names(header, read):
    graph = read(header + 'Ann Lee,"Bo, Jr"\nÉmile,Ann Lee\n"#tag",007\n')
    assert listed(graph) == [("Ann Lee", "Bo, Jr"), ("Émile", "Ann Lee"), ("#tag", "007")]
    assert listed(pickle.loads(pickle.dumps(graph))) == listed(graph)


def test_large_and_negative_ids_cost_no_memory(read):
    assert listed(read(f"{2**62} -5\n-5 {2**62 + 1}\n")) == [(2**62, -5), (-5, 2**62 + 1)]


def test_a_bipartite_list_numbers_each_side(read):
    graph = read("% bip unweighted\n1 1\n2 1\n3 2\n")
    assert (graph.num_nodes, listed(graph)) == ((3, 2), [(1, 1), (2, 1), (3, 2)])


NAMES = "person,friend\na,b\nb,c\nc,a\na,d\nd,b\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("# nothing\nsource,target\n", "no edges"),
        (PLAIN + "40\n", "line 5 has no target"),
        ("10\n" + PLAIN, "line 1 has no target"),
        (PLAIN + "Total,4\n", "line 5 has the id 'Total'"),
        ("#DIV/0!,20\n" + PLAIN, "line 1 has the id '#DIV/0!'"),
        (PLAIN + "#N/A,20\n", "line 5 has the id '#N/A'"),
        (WEIGHTED + "10;20\n", "line 5 has no weight"),
        (WEIGHTED + "10;20;n/a\n", "line 5: the weight 'n/a'"),
        ("1;2;1,234\n2;1;5\n", "line 1: the weight '1,234'"),
        (NAMES, "line 1: 'person' and 'friend' could be a header"),
        ("3 5\n0 1\n1 2\n2 0\n0 2\n1 0\n", "line 1: 3 and 5 could be a header"),
        ("a,#b\n#b,a\n", "line 2 could be a comment"),
        ('a,b\nb,"c\nc,a\n', "line 2: a quote is left open"),
        (gzip.compress(PLAIN.encode())[:-9], "ended before"),
        (pickle.dumps(np.zeros(9)), "no text"),
        (BANNER + "2 2 1\n1 3 1\n", "Line 3: Column index out of bounds"),
        ("\n \n" + BANNER + "% note\n2 2 2\n1 1 1\n\n1 3 1\n", "Line 8: Column index out of bounds"),
        ("\n\n" + BANNER + "2 2 1\n1 2 1,5\n", "line 5: ',' is no part of real"),
        ("\n\n" + BANNER.replace("real", "rael") + "2 2 1\n1 2 1\n", "line 3 must be a banner .* rael"),
        ("\n\n" + BANNER + "2 x 1\n1 2 1\n", "line 4 must give the matrix's size, but is '2 x 1'"),
        (BANNER.replace("coordinate", "array") + "2 x\n1\n", "line 2 must give the matrix's size"),
        ("\n" + BANNER + "% note\n", "line 3: the file ends before"),
        (BANNER + "2 2 1\n1 2 1,5\n", "line 3: ',' is no part of real"),
        (BANNER + "2 2 2\n1 2 1\n", "line 3: the file ends after 1 of 2 entries"),
        (BANNER.replace("real", "complex") + "2 2 1\n1 2 1 1\n", "line 1: the matrix is complex"),
        (BANNER + f"% big\n{10**14} {10**14} 1\n1 2 1\n", "line 3 makes it .* this process may use"),
        (BANNER + f"2 2 {10**14}\n1 2 1\n", "line 2 makes it .* this process may use"),
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_cause(content, message, read):
    with pytest.raises(ValueError, match=rf"graph\.txt: .*{message}"):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert (read(NAMES, header=True).num_edges, read(NAMES, header=False).num_edges) == (5, 6)
    assert listed(read(PLAIN + "Total,4\n", text_ids=True))[-1] == ("Total", "4")
    assert listed(read(PLAIN.replace(",", ":"), delimiter=":")) == EDGES


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: gzip.compress(text.replace("\n", "\r").encode("utf-8-sig"))]
)
def test_a_symmetric_matrix_does_not_double_its_diagonal(save, read):
    graph = read(save("%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 2\n3 1"))
    assert (sorted(listed(graph)), graph.num_nodes, graph.weight) == ([(1, 3), (2, 2), (3, 1)], 3, None)


def dense(graph):
    weight = torch.ones(graph.num_edges) if graph.weight is None else graph.weight
    return scipy.sparse.coo_array(
        (weight.numpy(), graph.edge_index.numpy()), (graph.num_sources, graph.num_targets)
    ).toarray()


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_scipys_archives_have_a_row_for_each_source(kind, tmp_path):
    matrix = scipy.sparse.random(4, 7, density=0.4, format=kind, random_state=0)
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix)
    assert np.array_equal(dense(read_graph(tmp_path / "m.npz")), matrix.toarray())


PAIRS = np.array(EDGES)


@pytest.mark.parametrize(
    ("arrays", "nodes"),
    [
        ({"edge_index": PAIRS.T}, 31),
        ({"arr_0": PAIRS}, 31),
        ({"edges": PAIRS, "node_features": np.zeros((40, 2))}, 40),
        ({"src": PAIRS[:, 0], "dst": PAIRS[:, 1], "num_nodes": 50}, 50),
    ],
)
def test_numpys_archives(arrays, nodes, tmp_path):
    np.savez(tmp_path / "g.npz", **arrays)
    graph = read_graph(tmp_path / "g.npz")
    assert (listed(graph), graph.num_nodes) == (EDGES, nodes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edge_index": np.array([[0], [10**15]])}, "its largest id makes it"),
        ({"edge_index": np.array([[0], [-1]])}, "target node -1"),
        ({"edge_index": np.array([[0], [print]], object)}, "Object arrays cannot be loaded"),
        ({"edge_index": PAIRS.T, "weight": np.ones(3)}, "must be 4 real weights"),
        ({"a": PAIRS, "b": PAIRS}, "it holds a, b"),
        ({"indptr": [0, 2, 1], "indices": [0], "shape": [2, 2]}, "pointers must be sorted"),
    ],
)
def test_archives_that_are_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "g.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read_graph(tmp_path / "g.npz")


@needs_files
def test_published_edge_lists():
    graphs = {path.stem: read_graph(path) for path in (FILES / "edgelists").iterdir()}
    assert {
        name: (graph.num_nodes, graph.num_edges, graph.weight is not None) for name, graph in graphs.items()
    } == {
        "wiki-Vote": (7115, 103_689, False),
        "foodweb-baydry": (128, 2137, True),
        "chameleon_edges": (2277, 36_101, False),
        "fb-pages-food": (620, 2102, False),
        "soc-dolphins": (62, 318, False),
    }


@needs_files
def test_published_matrices():
    paths = sorted(FILES.glob("mtx/*/*"))
    assert len(paths) >= 30
    for path in paths:
        if path.parent.name == "invalid" or "complex" in path.name or "hermitian" in path.name:
            with pytest.raises(ValueError, match=r"[Ll]ine \d+"):
                read_graph(path)
        else:
            assert np.array_equal(
                dense(read_graph(path)), scipy.sparse.coo_array(scipy.io.mmread(path)).toarray()
            ), path
