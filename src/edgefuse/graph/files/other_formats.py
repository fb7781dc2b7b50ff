"""Formats that `read_graph` does not read. It names them, so that none is taken for an edge list."""

import re

from edgefuse.core.errors import GraphError


def _through_networkx(reader: str) -> str:
    return f"convert it with networkx.to_pandas_edgelist(networkx.{reader}(path)).to_csv('edges.csv')"


_SAVE_AS_CSV = "save its edges as CSV, one on each line"
_XML = r"\A\s*<[?!]?(?s:.*?)"
_AFTER_COMMENTS = r"\A(\s*(#|%|//).*\n)*\s*"
# A name, a pattern in the start of the text, and what to do.
_TEXT_FORMATS = (
    ("GraphML", _XML + r"(?<=[<:])graphml[\s>]", _through_networkx("read_graphml")),
    ("GEXF", _XML + r"(?<=[<:])gexf[\s>]", _through_networkx("read_gexf")),
    ("HTML", r"\A\s*<(!doctype html|html)", "if it is a download, fetch the raw file and not its page"),
    ("XML", r"\A\s*<(\?xml|!--|!doctype|[a-z]+\s+[\w:]+=)", _SAVE_AS_CSV),
    ("GML", r"^[ \t]*graph\s*\[\s*[a-z#\]]", _through_networkx("read_gml")),
    (
        "DIMACS",
        r"\A(\s*c([ \t].*)?\n)*\s*(p[ \t]+[a-z]+[ \t]+\d+[ \t]+\d+|([ae] \d+ \d+.*\n){3})",
        "keep only its lines of edges, without the letter a or e that begins each, and read that edge list",
    ),
    ("Pajek", _AFTER_COMMENTS + r"\*(vertices|network)\b", _through_networkx("read_pajek")),
    (
        "Graphviz DOT",
        _AFTER_COMMENTS + r"(strict\s+)?(di)?graph\s*(\w+|\".*\")?\s*\{(?!'|\})",
        _through_networkx("nx_pydot.read_dot"),
    ),
    ("LEDA", _AFTER_COMMENTS + r"LEDA\.GRAPH", _through_networkx("read_leda")),
    ("JSON", r"\A\s*(\{\s*\"|\[\s*[\[{])", _SAVE_AS_CSV),
    ("Turtle", _AFTER_COMMENTS + r"@(prefix|base)\s", _SAVE_AS_CSV),
    ("a Git LFS pointer", r"\Aversion https://git-lfs", "fetch the file itself with `git lfs pull`"),
)
# A name, the offset and the bytes that mark it, and what to do.
_BINARY_FORMATS = (
    ("Parquet", 0, b"PAR1\x15", _SAVE_AS_CSV),
    ("HDF5", 0, b"\x89HDF", _SAVE_AS_CSV),
    ("MATLAB data", 0, b"MATLAB 5.0 MAT", "load it with scipy.io.loadmat, and use Graph.from_sparse"),
    ("an Excel workbook", 0, b"\xd0\xcf\x11\xe0", _SAVE_AS_CSV),
    ("a tar archive", 257, b"ustar", "unpack it, and read the file of edges inside"),
)


def _unsupported(name: str, fix: str) -> GraphError:
    return GraphError(f"it is {name}, which edgefuse does not read; {fix}")


def check_bytes(start: bytes) -> None:
    for name, offset, mark, fix in _BINARY_FORMATS:
        if start.startswith(mark, offset):
            raise _unsupported(name, fix)


def check_text(start: str) -> None:
    for name, pattern, fix in _TEXT_FORMATS:
        if re.search(pattern, start, re.IGNORECASE | re.MULTILINE):
            raise _unsupported(name, fix)


def check_zip(members: list[str]) -> None:
    """Other programs' files are zip archives, as an .npz is."""
    if not members or any(name.endswith(".npy") for name in members):
        return
    if "xl/workbook.xml" in members:
        raise _unsupported("an Excel workbook", _SAVE_AS_CSV)
    if any(name.endswith("data.pkl") for name in members):
        raise _unsupported("a pickle from torch.save", "load it yourself, and pass its edge_index to Graph")
    raise _unsupported(
        "a zip archive", f"unpack it, and read the file of edges among {', '.join(members[:5])}"
    )
