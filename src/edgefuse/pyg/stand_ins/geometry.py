"""Gives PyG the geometric ops, random walks and splines that it takes from compiled packages, where those are absent.

PyG 2.8 calls `torch.ops.pyg.*`, and earlier releases call torch_cluster. The flags that this turns on only decide
between these ops and an ImportError, so no program that ran before changes.
"""

import importlib
import importlib.machinery
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch_geometric.typing as flags
from torch_geometric.nn import Node2Vec

from edgefuse.core.overrides import override, wrap
from edgefuse.extensions import cluster, splines
from edgefuse.extensions.cluster import clusterings, pyg_lib_ops, sampling
from edgefuse.graph.indices import plain_index

# For each of pyg-lib's ops: PyG's flag for it, its name, and our implementation.
_PYG_LIB_OPS = (
    ("WITH_KNN", "knn", pyg_lib_ops.knn),
    ("WITH_RADIUS", "radius", pyg_lib_ops.radius),
    ("WITH_NEAREST", "nearest", pyg_lib_ops.nearest),
    ("WITH_FPS", "fps", pyg_lib_ops.fps),
    ("WITH_GRACLUS", "graclus_cluster", clusterings.csr_graclus),
    ("WITH_GRID_CLUSTER", "grid_cluster", clusterings.grid_cluster),
)
# What the modules of `torch_geometric.nn` import by value before 2.8.
_TORCH_CLUSTER_NAMES = (
    ("pool", "torch_cluster", cluster),
    ("pool.graclus", "graclus_cluster", cluster.graclus_cluster),
    ("pool.voxel_grid", "grid_cluster", cluster.grid_cluster),
    ("conv.edge_conv", "knn", cluster.knn),
    ("conv.gravnet_conv", "knn", cluster.knn),
    ("conv.x_conv", "knn_graph", cluster.knn_graph),
    ("models.node2vec", "WITH_TORCH_CLUSTER", True),
)


def install(undo: ExitStack) -> None:
    if hasattr(flags, "WITH_KNN"):
        _stand_in_for_pyg_lib(undo)
    elif not getattr(flags, "WITH_TORCH_CLUSTER", True):
        _stand_in_for_torch_cluster(undo)
    is_installed = importlib.machinery.PathFinder.find_spec("torch_cluster") is not None
    if not is_installed and not hasattr(torch.ops.torch_cluster, "random_walk"):
        # Programs with their own Node2Vec call it by this name.
        override(undo, torch.ops.torch_cluster, "random_walk", sampling.walk_with_edges)
    for flag in ("WITH_SPLINE", "WITH_TORCH_SPLINE_CONV"):
        if not getattr(flags, flag, True):
            override(undo, flags, flag, True)
            override(undo, _module("nn.conv.spline_conv"), "spline_basis", splines.spline_basis)
            override(undo, _module("nn.conv.spline_conv"), "spline_weighting", splines.spline_weighting)
    wrap(undo, Node2Vec, "__init__", _construct_node2vec)


def _stand_in_for_pyg_lib(undo: ExitStack) -> None:
    """Our ops are only given a second name there. Defining them in that namespace could not be undone safely."""
    if not flags.WITH_KNN:
        for module in ("pool", "conv.edge_conv", "conv.gravnet_conv", "conv.x_conv"):
            override(undo, _module(f"nn.{module}"), "index2ptr", pyg_lib_ops.batch_pointers)
    for flag, name, ours in _PYG_LIB_OPS:
        if not getattr(flags, flag, True):
            override(undo, flags, flag, True)
            override(undo, torch.ops.pyg, name, ours)
    if not hasattr(torch.ops.pyg, "random_walk"):
        override(undo, torch.ops.pyg, "random_walk", sampling.walk_as_pyg_lib)
        # Only these two modules are told of pyg-lib. Elsewhere its flag changes what working programs do.
        override(undo, _module("nn.models.node2vec"), "WITH_PYG_LIB", True)
        package = SimpleNamespace(typing=SimpleNamespace(**{**vars(flags), "WITH_PYG_LIB": True}))
        override(undo, _module("utils.dropout"), "torch_geometric", package)


def _stand_in_for_torch_cluster(undo: ExitStack) -> None:
    override(undo, flags, "WITH_TORCH_CLUSTER", True)
    override(undo, flags, "WITH_TORCH_CLUSTER_BATCH_SIZE", True)
    override(undo, torch.ops.torch_cluster, "random_walk", sampling.walk_with_edges)
    for module, name, ours in _TORCH_CLUSTER_NAMES:
        override(undo, _module(f"nn.{module}"), name, ours)


def _construct_node2vec(stock: Any, model: Node2Vec, /, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    if _needs_our_walks(model):
        model.random_walk_fn = sampling.node2vec_walk
        sampling.cached_graph(plain_index(model.rowptr), plain_index(model.col)).prepare(model.p, model.q)


def _needs_our_walks(model: Node2Vec) -> bool:
    """A real op stays, unless it is pyg-lib's and the walks are biased, which that refuses."""
    walk = model.random_walk_fn
    if walk is sampling.walk_as_pyg_lib or walk is sampling.walk_with_edges:
        return True
    return (model.p != 1 or model.q != 1) and walk is getattr(torch.ops.pyg, "random_walk", None)


def _module(name: str) -> Any:
    """By import, since a package may hold a function under its module's name."""
    return importlib.import_module(f"torch_geometric.{name}")
