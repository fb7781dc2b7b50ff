"""What the tests of `read_graph` share."""

from edgefuse import read_graph


def reader(folder):
    def read(content, name="graph.txt", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_graph(folder / name, **options)

    return read


def listed(graph):
    """The edges, by the file's own ids."""
    ids = graph.node_ids if isinstance(graph.node_ids, tuple) else (graph.node_ids,) * 2
    sources, targets = (side[end].tolist() for side, end in zip(ids, graph.edge_index.numpy(), strict=True))
    return list(zip(sources, targets, strict=True))
