"""Starts a lazy tensor where a layer's own code encodes its edge features, as in `self.lin(edge_attr)`.

The encoded features are far larger than the raw ones, and a stage computes them block by block beside the messages.
`dense_modules.py` calls it.
"""

from collections.abc import Sequence

from torch import Tensor

from edgefuse.core import decisions
from edgefuse.frontend.lazy import deferral
from edgefuse.frontend.lazy.ownership import lazy_edge_data
from edgefuse.ir.break_even import encoding_lazily_pays
from edgefuse.pyg import own_code


def lazy_input(x: Tensor, weights: Sequence[Tensor]) -> Tensor | None:
    """A lazy copy of `x`, for a module that only reads it and has these Linears, or None if that would not pay."""
    call = own_code.current()
    # A fast path that the layer calls is a caller of its own, and needs real tensors.
    if call is None or decisions.current() is not call.caller or not call.has_edges(len(x)):
        return None
    is_large = deferral.is_large_from_table(len(x), sum(map(len, weights)))
    pays = is_large and encoding_lazily_pays([(len(weight), weight.shape[1]) for weight in weights])
    return lazy_edge_data(x, call.caller) if pays and deferral.can_hand_out(x) else None
