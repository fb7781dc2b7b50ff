"""`Graph`, the public class that the ops take. It wraps a `Topology`, with default weights and node ids."""

from __future__ import annotations

import copy
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.content import Owned
from edgefuse.graph.devices import is_gpu
from edgefuse.graph.handles import Traced, handle_for
from edgefuse.graph.indices import as_count, as_indices
from edgefuse.graph.matrices import as_matrix
from edgefuse.graph.topology import Topology


class Graph:
    """A fixed list of directed edges. Build it once, and pass it to every op.

    `edge_index` is [2, edges] with the sources in row 0, as in PyG. `num_nodes` is a count, or
    `(sources, targets)` for a bipartite graph; without it the largest id decides. The edges are checked
    and copied. Duplicates stay separate, and per-edge values follow the order given here.
    """

    _ids: Any = 0  # what `read_graph` found: an array, a pair of them, or the id of node 0

    def __init__(self, edge_index: Any, num_nodes: int | tuple[int, int] | None = None) -> None:
        edges = as_indices(edge_index, "edge_index")
        if edges.ndim != 2 or len(edges) != 2:
            hint = "; transpose it" if edges.ndim == 2 and edges.shape[1] == 2 else ""
            raise ValueError(f"edge_index must have shape [2, edges], but has {list(edges.shape)}{hint}")
        if num_nodes is None:
            num_nodes = max(int(edges.max()) + 1, 0) if edges.shape[1] else 0
        sizes = tuple(num_nodes) if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be a count or (sources, targets), but is {num_nodes!r}")
        self._topology = Topology(edges[0], edges[1], *(as_count(size, "num_nodes") for size in sizes))
        self._weight: Tensor | None = None
        self._handle = handle_for(self._topology)

    @classmethod
    def from_sparse(cls, matrix: Any) -> Graph:
        """The graph for which `spmm(graph, x)` is `matrix @ x`: entry (i, j) is an edge from j to i.

        Takes a torch COO, CSR or CSC tensor, a SciPy sparse matrix or a torch-sparse `SparseTensor`.
        A copy of its values becomes the default weights, and the edges keep its storage order.
        If a torch matrix requires a gradient, its values are not copied but read at each call.
        """
        entries = as_matrix(matrix)
        if entries.values is not None and entries.values.is_complex():
            raise TypeError("the matrix is complex, but edge weights must be real")
        graph = cls.__new__(cls)
        graph._topology = entries.topology()
        graph._weight = None
        graph._handle = handle_for(graph._topology)
        if isinstance(matrix, Tensor) and matrix.requires_grad:
            graph._weight = matrix  # its values are read at each call, as `matrix @ x` would
        elif entries.values is not None:
            with torch.inference_mode(False):
                graph._weight = entries.values.clone(memory_format=torch.contiguous_format)
        return graph

    @property
    def num_sources(self) -> int:
        return self._topology.num_sources

    @property
    def num_targets(self) -> int:
        return self._topology.num_targets

    @property
    def num_nodes(self) -> int | tuple[int, int]:
        """A count, or `(sources, targets)` where the two differ."""
        is_square = self.num_sources == self.num_targets
        return self.num_sources if is_square else (self.num_sources, self.num_targets)

    @property
    def num_edges(self) -> int:
        return self._topology.num_edges

    @property
    def edge_index(self) -> Tensor:
        """A copy of the edges on the CPU, in the order that per-edge values follow."""
        return torch.from_numpy(self._topology.edges())

    @property
    def weight(self) -> Tensor | None:
        """A copy of the default weights, if there are any."""
        weight = _values(self)
        return None if weight is None else weight.clone()

    @property
    def node_ids(self) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Each node's id in the file that it came from, or else its number. A pair if the two ends differ."""
        if not isinstance(self._ids, int):
            return copy.deepcopy(self._ids)
        sources, targets = (np.arange(count) + self._ids for count in (self.num_sources, self.num_targets))
        return sources if len(sources) == len(targets) else (sources, targets)

    def __reduce__(self) -> tuple[Any, ...]:
        # Layouts and tuning belong to this process, and loading must validate the edges again.
        weight = _values(self)
        state = {"_weight": None if weight is None else weight.detach(), "_ids": self._ids}
        return Graph, (self.edge_index, self.num_nodes), state

    def __repr__(self) -> str:
        weighted = "" if self._weight is None else ", weighted"
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}{weighted})"


def topology_of(graph: Graph) -> Topology:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"expected an edgefuse.Graph, but got {type(graph).__name__}; "
            "build one with Graph(edge_index, num_nodes) or Graph.from_sparse(matrix)"
        )
    topology = graph._topology
    if torch.compiler.is_compiling():
        sizes = (topology.num_sources, topology.num_targets, topology.num_edges)
        return cast(Topology, Traced(graph._handle, *sizes, "edgefuse ops under torch.compile"))
    return topology


def _values(graph: Graph) -> Tensor | None:
    weight = graph._weight
    return weight if weight is None or weight.layout == torch.strided else as_matrix(weight).values


def default_weight(graph: Graph, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    weight = _values(graph)
    if weight is None:
        return None
    is_kept = device.type == "cpu" or is_gpu(device)
    if weight.requires_grad or weight is not graph._weight or not is_kept or torch.compiler.is_compiling():
        return weight.to(device, dtype)
    memo = graph._topology.memo
    return memo.once(("weight", dtype, device), lambda: Owned.copy_of(weight.to(device, dtype))).tensor()
