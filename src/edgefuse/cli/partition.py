"""`edgefuse partition`: writes a graph in pieces, so that each worker loads only its own."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from edgefuse.cli import options
from edgefuse.cli.options import fail
from edgefuse.core.units import printable


@options.reads_graph
def partition(
    graph: Annotated[
        str, typer.Argument(metavar="GRAPH", help="A graph file, or a PyG data set such as Cora.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder for the pieces.")],
    features: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .npy file, which becomes data.x.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .npy file, which becomes data.y.")
    ] = None,
    node_data: Annotated[
        list[str] | None,
        typer.Option("--node-data", metavar="NAME=FILE", help="Any other, such as train_mask=mask.npy."),
    ] = None,
    pieces: Annotated[
        int, typer.Option(min=1, max=4096, help="Several for each worker that will read it.")
    ] = 64,
    metis: Annotated[
        bool | None, typer.Option(help="Cut with METIS. By default, if pymetis is installed.")
    ] = None,
    root: Annotated[Path, typer.Option(metavar="DIR", help="Where PyG keeps the data set.")] = Path("data"),
    weights: Annotated[bool, typer.Option(help="Keep the file's weights, as data.edge_weight.")] = True,
    as_json: options.Json = False,
    **read_options: Any,
) -> None:
    """Write a graph, its features and its labels in pieces that any number of workers can read."""
    arrays = {name: path for name, path in (("x", features), ("y", labels)) if path}
    for name, _, path in (each.partition("=") for each in node_data or ()):
        if not (name.isidentifier() and path) or name.startswith(("_", "edge_", "num_")) or name in arrays:
            raise typer.BadParameter(
                f"write a new name for nodes and a file, not {name!r}", param_hint="--node-data"
            )
        arrays[name] = Path(path)
    from edgefuse import distributed

    read_options["weights"] = weights
    try:
        summary = distributed.partition(_data(graph, root, arrays, read_options), folder, pieces, metis=metis)
    except (OSError, ValueError, TypeError) as error:
        fail(printable(options.with_flags(str(error))))
    if as_json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
        return
    print(
        f"{summary.nodes:,} nodes and {summary.edges:,} edges in {summary.pieces} pieces, by {summary.method}; "
        f"the largest is {summary.largest_piece:.2f}x the mean."
    )
    if summary.cut:
        print(
            "Edges cut: "
            + ", ".join(f"{share:.1%} for {parts} parts" for parts, share in summary.cut.items())
        )
    print(f"Train with edgefuse.distributed.shard({summary.folder!r}, model, optimiser).")


def _data(graph: str, root: Path, arrays: dict[str, Path], read_options: dict[str, Any]) -> Any:
    import torch
    from torch_geometric.data import Data

    from edgefuse.cli.training import datasets
    from edgefuse.graph.files.reader import read_graph
    from edgefuse.graph.graph import topology_of

    found = None
    if not Path(graph).is_file() and graph.lower() in map(str.lower, datasets.NAMES):
        problem, masks = datasets.load(graph, root)
        names = dict(zip(("train_mask", "test_mask", "val_mask"), masks or (), strict=False))
        data = Data(problem.x, problem.edge_index, y=problem.y, num_nodes=len(problem.y), **names)
    else:
        found = read_graph(graph, **read_options)
        topology = topology_of(found)
        if isinstance(found.node_ids, tuple):
            raise ValueError(f"{graph} has two kinds of node; partition a HeteroData from Python instead")
        data = Data(edge_index=torch.from_numpy(topology.edges()), num_nodes=topology.num_targets)
        data.edge_weight = found.weight if found.weight is None else found.weight.float()
    tensors = {name: _load_array(path) for name, path in arrays.items()}
    if found is not None:
        _use_file_node_ids(data, found.node_ids, rows=max(map(len, tensors.values()), default=0))
    for name, tensor in tensors.items():
        if len(tensor) != data.num_nodes:
            raise ValueError(
                f"{arrays[name]} has {len(tensor):,} rows, but the graph has {data.num_nodes:,} nodes"
            )
        data[name] = tensor
    return data


def _use_file_node_ids(data: Any, ids: Any, rows: int) -> None:
    """An edge list leaves out isolated nodes. If its ids can index the arrays, they become the node numbers."""
    import numpy as np
    import torch

    ids = np.asarray(ids)
    is_numbered = ids.dtype.kind in "iu" and len(ids) > 0
    is_consecutive = is_numbered and (np.diff(ids) == 1).all()
    if not rows or (is_consecutive and (len(ids) >= rows or ids[0] != 0)):
        return
    if not (is_numbered and ids.min() == 0 and ids.max() < rows):
        raise ValueError(
            "the file's node ids are not the rows of the arrays; number the nodes from 0, or use Python"
        )
    data.edge_index = torch.from_numpy(ids.astype(np.int64))[data.edge_index]
    data.num_nodes = rows


def _load_array(path: Path) -> Any:
    import numpy as np
    import torch

    try:
        array = np.load(path, mmap_mode="c", allow_pickle=False)
    except (ValueError, EOFError):
        array = None
    if not (isinstance(array, np.ndarray) and array.ndim and array.dtype.kind in "biuf"):
        raise ValueError(f"{path} must be a whole .npy file of numbers, with a row for each node")
    floating = np.float32 if array.dtype.itemsize >= 4 else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else floating, copy=False))
