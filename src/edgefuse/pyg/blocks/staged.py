"""What the staged paths share: the checks of a call, its edges, and the sum that GINConv and GINEConv begin with."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.cpu import recycling
from edgefuse.core.decisions import Cause
from edgefuse.core.errors import CompileError
from edgefuse.frontend.lazy.ownership import for_reading
from edgefuse.frontend.lazy.tensor import is_deferred
from edgefuse.graph.edge_ends import EdgeEnds, edge_ends
from edgefuse.pyg.blocks.networks import Form, Network, Step, is_float32, read_network, run_network
from edgefuse.pyg.preconditions import Unsupported, only_reduction
from edgefuse.pyg.registry import Outcome
from edgefuse.runtime.replay import plain_address


def check_rows(tensor: Any, name: str, rows: int) -> int:
    """Returns its width. It may be a lazy tensor."""
    shape = tensor.shape if isinstance(tensor, Tensor) else ()
    is_lazy = is_deferred(tensor) and tensor.dtype is torch.float32 and tensor.is_cpu
    if not (len(shape) == 2 and shape[0] == rows and shape[1] and (is_lazy or is_float32(tensor, *shape))):
        raise Unsupported(f"{name} is not a float32 matrix of {rows} rows on the CPU")
    return shape[1]


def ends_of(layer: Any, edge_index: Tensor, x: Tensor) -> EdgeEnds:
    """The edges as `propagate` reads them. Copying them takes less time than recognising them would."""
    if layer.decomposed_layers > 1 or layer.node_dim not in (0, -2):
        raise Unsupported("it works chunk by chunk, or along another dimension")
    if not plain_address(edge_index):
        raise Unsupported("edge_index is not a plain tensor")
    try:
        ends = edge_ends(edge_index, x.shape[0], is_reversed=layer.flow != "source_to_target")
    except CompileError as error:
        raise Unsupported(f"compiling failed: {error}", Cause.COMPILE_FAILURE) from None
    if ends is None:
        raise Unsupported("edge_index holds a node that x lacks")
    recycling.keep_while_alive(layer)
    return ends


def network_after_sum(layer: Any, width: int, size: Any) -> Network:
    only_reduction(layer, ("sum",))
    if size is not None or not is_float32(layer.eps, 1):
        raise Unsupported("it was given a size, or its eps is not one float32")
    return read_network(layer.nn, width)


def updated(layer: Any, network: Network, total: Tensor, x: Tensor) -> Outcome:
    """layer.nn(total + (1 + layer.eps) * x)"""
    own = Step(Form("own", x.shape[1]), [x, 1 + layer.eps])
    out = run_network(total, Network([own, *network.steps], network.rest))
    fused = "its network" if not network.rest else f"{len(network.steps)} of its network's modules"
    return Outcome(out, f"replays stages for its sum and {fused}")


def own_copy(tensor: Tensor) -> Tensor:
    """Real values that the program cannot change before backward."""
    if is_deferred(tensor):
        return for_reading(tensor)
    return tensor.clone() if torch.is_grad_enabled() else tensor
