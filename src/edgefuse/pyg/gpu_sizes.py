"""Whether a layer's call on a GPU is large enough to gain, where the CPU's rule on shapes does not settle it.

Products are torch's there, so only the width of stock's messages counts. And preparing a graph takes about as
long as a call on a known one, so a graph of middling size runs stock until it has shown that it recurs.
"""

from collections import Counter
from typing import Any

from torch import Tensor, strided
from torch.utils.weak import WeakIdKeyDictionary

from edgefuse.ir.break_even import ANY_MESSAGE
from edgefuse.pyg import break_even, checkpoints
from edgefuse.pyg.registry import FAST_PATHS, FastPath

NEW = "the graph is new, and at this size stock is faster than preparing it"

_CALLS_ON_A_BATCH = 3  # that one layer may make, as in rounds with shared weights
_calls: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by edge_index, and then by layer


def reason_for_stock(layer: Any, graph: Tensor, inputs: int) -> str:
    """Why this call should run stock, or "". `inputs` is the width of its features."""
    if graph.layout is not strided or not break_even.may_choose(graph):
        return ""
    path = FAST_PATHS.get(type(layer))
    limit = ANY_MESSAGE if path is None else path.break_even
    width = _width_of_messages(layer, path, inputs)
    if break_even.is_small_on_gpu(limit, graph.shape[1], width, is_new=False):
        return break_even.TINY
    if not break_even.is_small_on_gpu(limit, graph.shape[1], width, is_new=True):
        return ""
    calls = _calls.setdefault(graph, Counter())
    calls[id(layer)] += 1
    return checkpoints.pinned((id(layer), NEW), NEW if calls[id(layer)] <= _CALLS_ON_A_BATCH else "")


def _width_of_messages(layer: Any, path: FastPath | None, inputs: int) -> int:
    if path is None or path.edge_width:
        return break_even.width_of(layer, inputs)
    return break_even.outputs_of(layer) if path.projects_first else inputs
