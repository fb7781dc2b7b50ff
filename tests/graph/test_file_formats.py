"""Files that are no plain edge list: adjacency lists, METIS, KONECT, and formats that are named and refused."""

import gzip
import io
import tarfile
import zipfile

import pytest
import torch

from tests.graph.reading import listed, reader

LISTS = {0: [4, 5, 6], 1: [5], 7: [], 2: [6, 0]}
MARKET = "%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 2\n"


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize("name", [int, "n{}".format])
@pytest.mark.parametrize(
    "line",
    [
        lambda node, others: " ".join([node, *others]),
        lambda node, others: ",".join([node, *others, "", "", ""][:4]),
        lambda node, others: f"{node}: {' '.join(others)}",
        lambda node, others: f"{node}: {', '.join(others)}",
        lambda node, others: f"{node}\t{','.join(others)}",
        lambda node, others: f'{node},"{[int(each) if each.isdigit() else each for each in others]}"',
    ],
)
def test_adjacency_lists(line, name, read):
    lists = LISTS | {4: [0, 1], 5: [0]}
    content = "".join(line(str(name(n)), [str(name(m)) for m in lists[n]]) + "\n" for n in lists)
    with pytest.raises(ValueError, match="format='adjacency'"):
        read(content)
    for graph in (read(content, format="adjacency"), read(gzip.compress(content.encode()), "g.AdjList.gz")):
        assert listed(graph) == [(name(n), name(m)) for n in lists for m in lists[n]]
        assert (graph.node_ids.tolist(), graph.weight) == (list(map(name, (0, 1, 2, 4, 5, 6, 7))), None)


@pytest.mark.parametrize("steps", [(1, -1), (1, 2, 5), (1, 2, 3, 4, 5, 6, 7, 8, 9)])
def test_lists_of_one_length(steps, read):
    content = "".join(" ".join(str((n + step) % 12) for step in (0, *steps)) + "\n" for n in range(12))
    with pytest.raises(ValueError, match="format='adjacency'"):
        read(content)
    assert listed(read(content, format="adjacency")) == [(n, (n + s) % 12) for n in range(12) for s in steps]
    assert read(content, format="edges").num_edges == 12


def test_a_longer_list_far_down_is_noticed(read):
    with pytest.raises(ValueError, match="line 601 has 3 fields, but the first lines have 2"):
        read("".join(f"{n} {n + 1}\n" for n in range(600)) + "600 1 2\n")


@pytest.mark.parametrize("content", ["0 1:3 2:5\n", "0 1 0.5 2 1.5\n", "0 1\n1 {}\n"])
def test_weights_are_not_taken_for_neighbours(content, read):
    with pytest.raises(ValueError, match="holds weights or attributes"):
        read(content, format="adjacency")


def test_lists_from_users_to_items(read):
    graph = read("0 0 5\n1\n2 5\n", format="adjacency", bipartite=True)
    assert [ids.tolist() for ids in graph.node_ids] == [[0, 1, 2], [0, 5]]
    assert listed(graph) == [(0, 0), (0, 5), (2, 5)]


def test_a_header_above_lists_is_no_node(read):
    assert listed(read("node,others\n0,1,2\n1,2\n", format="adjacency")) == [(0, 1), (0, 2), (1, 2)]
    names = "node,others\na,b,c\nb,c\nc,a\n"
    with pytest.raises(ValueError, match="'node' and 'others' could be a header"):
        read(names, format="adjacency")
    assert read(names, format="adjacency", header=True).node_ids.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        ("% node 3 is alone\n5 2\n2 4\n1\n\n1\n\n", None),
        ("5 2 0\r\n2 4\r\n% a comment\r\n1\r\n\r\n1", None),
        ("5 2 1\n2 7 4 9\n1 7\n\n1 9\n\n", [7, 9, 7, 9]),
        ("5 2 010 2\n8 8 2 4\n8 8 1\n8 8\n8 8 1\n8 8\n", None),
        ("5 2 111\n8 8 2 7 4 9\n8 8 1 7\n8 8\n8 8 1 9\n8 8\n", [7, 9, 7, 9]),
    ],
)
def test_metis(content, weights, read):
    graph = read(content)
    assert (listed(graph), graph.num_nodes) == ([(1, 2), (1, 4), (2, 1), (4, 1)], 5)
    assert (graph.weight if weights is None else graph.weight.tolist()) == weights


def test_a_ring_in_metis_could_be_an_edge_list(read):
    ring = "3 3\n2 3\n1 3\n1 2\n"
    with pytest.raises(ValueError, match="format='metis' or format='edges'"):
        read(ring)
    assert [read(ring, format=each).num_edges for each in ("metis", "edges")] == [6, 4]
    assert read(ring, "ring.metis").num_edges == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("4 3\n2 3 4\n1\n1\n", "counts 3 edges, which make 6 neighbours, but 5"),
        ("4 3\n2 3 4\n1\n1\n0\n", "line 5 has the neighbour 0"),
        ("4 3\n2 3 4\n1\n1\n2\n", "at both its ends"),
        ("4 3\n2 3 4\n1\n1\n1\n1\n", "line 6 is one too many"),
        ("4 3 1\n2 5 3 5 4\n1 5\n1 5\n1 5\n", "line 2 has no weight"),
        (f"{10**15} 3\n2 3 4\n1\n1\n1\n", "this process may use"),
    ],
)
def test_damaged_metis(content, message, read):
    with pytest.raises(ValueError, match="format='metis'"):
        read(content)
    with pytest.raises(ValueError, match=message):
        read(content, format="metis")


@pytest.mark.parametrize(
    ("kind", "edges", "weights"),
    [
        ("sym", [(1, 2), (3, 3), (2, 3), (2, 1), (3, 2)], [5, 6, 7, 5, 7]),
        ("asym", [(1, 2), (3, 3), (2, 3)], [5, 6, 7]),
    ],
)
def test_konect_says_which_way_its_edges_go(kind, edges, weights, read):
    graph = read(f"% {kind} posweighted\n% 3 3 3\n1 2 5 1100\n3 3 6 1101\n2 3 7 1102\n")
    assert (listed(graph), graph.weight.tolist()) == (edges, weights)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0 1 1\n1 0 0\n1 0 0\n", "dense matrix"),
        ("0,2.5,1,0\n2.5,0,0,3\n1,0,0,0\n0,3,0,0\n", "dense matrix"),
        (",a,b,c\na,0,1,1\nb,1,0,0\nc,1,0,0\n", "dense matrix"),
        ("0 1 1 2\n1 0 2 1\n", "edge_index, save its transpose"),
        ("0 2\n1 {}\n2 {}\n1 1\n2 {}\n", "multi-line adjacency list"),
    ],
)
def test_other_tables_of_numbers(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('<?xml version="1.0"?>\n<!-- made by hand -->\n<graphml xmlns="x">\n<graph>\n', "GraphML"),
        ("<graphml><graph><node id='a'/></graph></graphml>", "GraphML"),
        ("<?xml version='1.0'?>\n<gexf version=\"1.2\">\n", "GEXF"),
        ("<?xml version='1.0'?>\n<network>\n", "XML"),
        ("<!DOCTYPE html>\n<html>\n", "HTML"),
        ("graph [\n  node [\n    id 0\n  ]\n]\n", "GML"),
        ('Creator "igraph"\nVersion 1\ngraph\n[\n  directed 0\n]\n', "GML"),
        ("c roads\nc\np sp 3 2\na 1 2 5\na 2 3 6\n", "DIMACS"),
        ("p edge 3 2\ne 1 2\ne 2 3\n", "DIMACS"),
        ("e 1 2\ne 2 3\ne 3 1\n", "DIMACS"),
        ('% notes\n*Vertices 2\n1 "a"\n2 "b"\n*Arcs\n1 2\n', "Pajek"),
        ("digraph G {\n  a -> b;\n}\n", "Graphviz DOT"),
        ('{"nodes": [], "links": []}', "JSON"),
        ("[[0, 1], [1, 2]]", "JSON"),
    ],
)
def test_a_format_that_is_not_read_is_named(content, name, encoding, read):
    with pytest.raises(ValueError, match=f"it is {name}, which edgefuse does not read; "):
        read(content.encode(encoding))


def test_nodes_may_be_named_as_those_formats_words_are(read):
    assert listed(read("c p\np graph\ngraph c\n")) == [("c", "p"), ("p", "graph"), ("graph", "c")]


def test_archives_are_named(read):
    saved = {
        name: io.BytesIO() for name in ("a zip archive", "an Excel workbook", "a tar archive", "a pickle")
    }
    for name, member in (("a zip archive", "edges.csv"), ("an Excel workbook", "xl/workbook.xml")):
        with zipfile.ZipFile(saved[name], "w") as archive:
            archive.writestr(member, "0,1\n")
    with tarfile.open(fileobj=saved["a tar archive"], mode="w:bz2", compresslevel=1) as archive:
        archive.addfile(tarfile.TarInfo("out.edges"))
    torch.save(torch.zeros(2, 3), saved["a pickle"])
    for name, file in saved.items():
        with pytest.raises(ValueError, match=f"it is {name}"):
            read(file.getvalue())


@pytest.mark.parametrize("options", [{"columns": (1, 0)}, {"bipartite": True}, {"format": "adjacency"}])
def test_an_option_that_cannot_apply_is_not_ignored(options, read):
    with pytest.raises(ValueError, match="it is a Matrix Market file, so .* does not apply"):
        read(MARKET, **options)
