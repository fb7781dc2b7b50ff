"""Which columns of a table are the edges: headers, indexes, triples, two kinds of node, and encodings."""

import random

import pytest

from tests.graph.reading import listed, reader

EDGES, WEIGHTS = [(10, 11), (11, 12), (12, 10)], [0.5, 2.0, 1.5]
INDEXED = "0,10,11,0.5\n1,11,12,2.0\n2,12,10,1.5\n"
SIGNED = "0,1,-1\n1,2,1\n2,0,-1\n"
RATINGS = "1,1,4.0\n1,3,2.5\n2,2,5.0\n3,1,3.0\n"


@pytest.fixture
def read(tmp_path):
    return reader(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        ",0,1,2\n" + INDEXED,
        ",0,1,2\n" + INDEXED.replace("0,10,11", "7,10.0,11.0"),
        (",0,1,2\n" + INDEXED).replace(",", "\t"),
        (",0,1,2\n" + INDEXED).replace("\n", ",\n"),
        ",source,target,weight\n" + INDEXED,
        ",u,v,w\n" + INDEXED,
        "id,node1_id,node2_id,weight\n" + INDEXED,
        "timestamp,sender,receiver,value\n" + INDEXED,
        ",parent,weight\n10,11,0.5\n11,12,2.0\n12,10,1.5\n",
        '"","V1","V2","V3"\n' + INDEXED,
        ",Unnamed: 0,0,1,2\n" + "".join(f"{at},{line}\n" for at, line in enumerate(INDEXED.split())),
        "source,target,0\n10,11,0.5\n11,12,2.0\n12,10,1.5\n",
        '"from" "to" "weight"\n"1" 10 11 0.5\n"2" 11 12 2\n"3" 12 10 1.5\n',
        "to_user,from_user,weight,from_date\n11,10,0.5,1\n12,11,2,1\n10,12,1.5,1\n",
        "# dst src weight\n11 10 0.5\n12 11 2\n10 12 1.5\n",
        "10 11 {'kind': 'a', 'weight': 0.5}\n11 12 {'weight': np.float64(2.0)}\n12 10 {'weight': 1.5}\n",
    ],
)
def test_tables_as_pandas_r_numpy_and_networkx_save_them(content, read):
    graph = read(content)
    assert (listed(graph), graph.weight.tolist()) == (EDGES, WEIGHTS)


@pytest.mark.parametrize("header", [",0,1", ",person,friend", ",source,target"])
def test_an_index_before_two_columns_of_names(header, read):
    graph = read(header + "\ne0,Ann,Bo\ne1,Cy,Di\n")
    assert (listed(graph), graph.weight) == ([("Ann", "Bo"), ("Cy", "Di")], None)


def test_an_index_without_a_header_is_refused(read):
    with pytest.raises(ValueError, match=r"column 1 could number the rows; pass columns=\(1, 2, 3\)"):
        read(INDEXED)
    graph = read(INDEXED, columns=(1, 2, 3))
    assert (listed(graph), graph.weight.tolist()) == (EDGES, WEIGHTS)


@pytest.mark.parametrize(
    "content",
    ["0,1\n10,11\n11,12\n", "0,1,2\n0,2,0.5\n2,1,2.0\n", "0,1\n" + "".join(f"0,{n}\n" for n in range(1, 12))],
)
def test_numbered_columns_without_an_index_could_be_an_edge(content, read):
    with pytest.raises(ValueError, match="line 1: 0 and 1 could be a header"):
        read(content)
    assert read(content, header=True).num_edges == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        SIGNED,
        "from,to,sign\n" + SIGNED,
        "SOURCE,TARGET,RATING,TIME\n" + SIGNED.replace("\n", ",1289241911\n"),
        "# FromNodeId,ToNodeId,Sign\n" + SIGNED,
        "from,to,sign\n0,1,-\n1,2,+\n2,0,-\n",
    ],
)
def test_signs_are_weights(content, read):
    assert read(content).weight.tolist() == [-1, 1, -1]


@pytest.mark.parametrize("name", ["amount", "distance", "label"])
def test_a_column_of_numbers_is_never_dropped_in_silence(name, read):
    content = f"from,to,{name}\n" + SIGNED
    with pytest.raises(ValueError, match=rf"pass columns=\('from', 'to', '{name}'\) .* weights=False"):
        read(content)
    assert read(content, columns=("from", "to", name)).weight.tolist() == [-1, 1, -1]
    assert read(content, columns=("from", "to")).weight is None
    assert read(content, weights=False).weight is None


@pytest.mark.parametrize("name", ["timestamp", "created_at", "edge_type", "edgeId"])
def test_times_types_and_ids_are_no_weights(name, read):
    assert read(f"from,to,{name}\n0,1,5\n1,2,7\n").weight is None


@pytest.mark.parametrize("ends", ["userId,movieId", "user,item", "# author_id,paper_id", "src_user,dst_item"])
def test_two_kinds_of_node_are_not_merged(ends, read):
    content = f"{ends},rating\n" + RATINGS
    for options in ({}, {"text_ids": True}, {"columns": (0, 1)}):
        with pytest.raises(ValueError, match="the id 1 is in both .* bipartite=True .* bipartite=False"):
            read(content, **options)
    graph = read(content, bipartite=True)
    assert [ids.tolist() for ids in graph.node_ids] == [[1, 2, 3], [1, 2, 3]]
    assert (listed(graph), graph.weight.tolist()) == ([(1, 1), (1, 3), (2, 2), (3, 1)], [4, 2.5, 5, 3])
    assert read(content, bipartite=False).node_ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "ends",
    ["user_id,friend_id", "gene1,gene2", "userA,userB", "i,j", "citing,cited", "src_ip,dst_ip", "row,col"],
)
def test_one_kind_of_node_needs_no_option(ends, read):
    assert read(f"{ends},rating\n" + RATINGS).node_ids.tolist() == [1, 2, 3]


def test_a_header_of_ids_above_names(read):
    assert listed(read("user_id,item_id\nAnn,tea\nBo,jam\n")) == [("Ann", "tea"), ("Bo", "jam")]


def triples(count):
    draw = random.Random(0)
    return sorted(
        (draw.randrange(count // 2), draw.randrange(3), draw.randrange(count // 2)) for _ in range(count)
    )


@pytest.mark.parametrize("count", [24, 3000])
@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize(
    ("node", "relation", "end"),
    [
        ("e{}", "r{}", ""),
        ("{:08}", "_r{}", ""),
        ("{}", "{}", ""),
        ("<a:{}>", "<r:{}>", "\t."),
        ("e{}", "{}", "\t2014"),
    ],
)
def test_triples_are_refused_until_their_columns_are_given(node, relation, end, weights, count, read):
    rows = [(node.format(h), relation.format(r), node.format(t)) for h, r, t in triples(count)]
    content = "".join("\t".join(row) + end + "\n" for row in rows)
    with pytest.raises(
        ValueError, match=r"column 3 could hold nodes.* relation and tail, pass columns=\(0, 2\)"
    ):
        read(content, weights=weights)
    graph = read(content, columns=(0, 2), header=False, text_ids=True)
    assert (listed(graph), graph.weight) == ([(h, t) for h, _, t in rows], None)


@pytest.mark.parametrize("header", ["head,relation,tail", "subject,predicate,object", "e1,rel,e2"])
def test_triples_under_a_header(header, read):
    graph = read(header + "\n10,0,11\n11,1,12\n12,0,10\n")
    assert (listed(graph), graph.weight) == (EDGES, None)


def test_numbered_triples_under_an_unknown_header(read):
    content = "h,r,t\n" + "".join(f"{h},{r},{t}\n" for h, r, t in triples(24))
    with pytest.raises(ValueError, match=r"pass columns=\(0, 2\)"):
        read(content, weights=False)
    assert listed(read(content, columns=("h", "t"))) == [(h, t) for h, _, t in triples(24)]


def test_a_class_may_be_a_node(read):
    graph = read("student,class,grade\nAnn,art,3\nBo,law,5\n", weights=False)
    assert (listed(graph), graph.weight) == ([("Ann", "art"), ("Bo", "law")], None)


def test_a_label_after_the_edge_is_no_tail(read):
    assert listed(read("a,b,knows\nb,c,likes\nc,a,knows\n")) == [("a", "b"), ("b", "c"), ("c", "a")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("from,to,weight,sign\n0,1,2,-1\n", {}, "'weight' or 'sign' could be the weight"),
        ("h,r,t\n0,0,1\n", {}, r"if it holds the targets, pass columns=\('h', 't'\)"),
        ("edge_id,user_id,item_id\n0,5,7\n", {}, r"or columns=\('user_id', 'item_id'\)"),
        ("u,v,start,end\n0,1,5,9\n", {}, r"nodes or times; .* columns=\('u', 'v'\)"),
        ("from,to,weight\n0,1,2\n1,2,0,5\n", {}, "line 3 has 4 fields, but the header has 3"),
        ("0 1\n1 2 0.5\n2 0\n", {}, "line 1 has no weight"),
        ("from,to\n0,1\n", {"columns": ("from", "too")}, r"the first row is \['from', 'to'\]"),
        ("from,to\n1.23457E+11,7\n1.23457E+11,8\n", {}, "line 2 .* a spreadsheet may have rounded"),
        ("from,to\n0,1\n", {"columns": ("from", 0)}, "one column twice"),
        (SIGNED, {"columns": (0, 5)}, "line 1 has no target in column 6"),
        *((SIGNED, {"columns": bad}, "columns must be") for bad in ("ab", (0,), (0, 0), (0, -1), (0, 1.0))),
        (SIGNED, {"format": "csv"}, "format must be one of 'edges'"),
        (SIGNED, {"format": "metis", "columns": (0, 1)}, "columns are for an edge list"),
        (SIGNED, {"encoding": "windows"}, "encoding must be"),
    ],
)
def test_refusals(content, options, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_needs_no_option(encoding, read):
    assert listed(read("from,to\nZoë,Иван\n".encode(encoding))) == [("Zoë", "Иван")]


@pytest.mark.parametrize(("name", "encoding"), [("Zoë", "cp1252"), ("Иван", "cp1251"), ("太郎", "shift_jis")])
def test_another_encoding_is_never_guessed(name, encoding, read):
    content = f"from,to\nAnn,Bo\nBo,{name}\n".encode(encoding)
    with pytest.raises(ValueError, match="line 3: the id .* encoding='cp1252'"):
        read(content)
    assert listed(read(content, encoding=encoding))[1] == ("Bo", name)
