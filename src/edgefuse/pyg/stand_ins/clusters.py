"""Lets `ClusterData` partition a graph where neither pyg-lib nor torch-sparse brings METIS."""

import contextlib
from contextlib import ExitStack
from typing import Any

import torch_geometric.typing
from torch import Tensor
from torch_geometric.loader import ClusterData

from edgefuse.core import internals
from edgefuse.core.overrides import wrap
from edgefuse.graph.partitioning.parts import partition


def install(undo: ExitStack) -> None:
    if not internals.CLUSTER_DATA.obstacle:
        wrap(undo, ClusterData, "_metis", _metis)


def _metis(stock: Any, clusters: Any, /, edge_index: Tensor, num_nodes: int) -> Tensor:
    if torch_geometric.typing.WITH_METIS or torch_geometric.typing.WITH_TORCH_SPARSE:
        with contextlib.suppress(ImportError):  # torch-sparse is often built without METIS
            return stock(clusters, edge_index, num_nodes)
    return partition(edge_index[0], edge_index[1], num_nodes, clusters.num_parts, clusters.recursive)
