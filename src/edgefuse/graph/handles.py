"""Graphs as tensors, which is the only way into a compiled function that does not compile it again."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from edgefuse.graph.content import unwrapped
from edgefuse.graph.topology import Topology

_serial = itertools.count()
_topologies: weakref.WeakValueDictionary[int, Topology] = weakref.WeakValueDictionary()


@dataclass
class Traced:
    """What traced code has in place of a Topology."""

    handle: Tensor
    num_sources: int
    num_targets: int
    num_edges: int  # -1 if only the graph's content can tell
    caller: str  # its name in the report


def handle_for(topology: Topology) -> Tensor:
    """A number for the graph, which lives at least as long as this tensor's memory."""
    number = topology.memo.once("number", lambda: next(_serial))
    _topologies[number] = topology
    with torch.inference_mode(False):
        handle = unwrapped(np.array([number]))
    vars(handle.untyped_storage())["_edgefuse_graph"] = topology
    return handle


def topology_at(handle: Tensor) -> Topology:
    topology = _topologies.get(int(handle))
    if topology is None:
        raise RuntimeError("this graph has been freed; keep the Graph, and the patch, until backward has run")
    return topology
