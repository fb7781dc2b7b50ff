"""Gathers along any index, in any function. `boundary.py` and the patch's hooks on real tensors call it.

Each returns None where torch should run the call, as it must for a bad index, to raise its own error.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import decisions, internals
from edgefuse.frontend.lazy import barriers, batch_features, deferral, ends, pieces
from edgefuse.frontend.lazy.edge_sets import RowSet, user_line
from edgefuse.frontend.lazy.index_forms import end_to_end, is_index, is_within, over_batch, unrepeated
from edgefuse.frontend.lazy.rows import is_few, note_partial_read
from edgefuse.frontend.lazy.tensor import Lazy, is_deferred, is_permuted, spans_cell
from edgefuse.graph import subsets
from edgefuse.graph.indices import plain_index
from edgefuse.graph.row_index import row_index
from edgefuse.runtime import stages
from edgefuse.runtime.torch_state import active_transform, holds_plain_values

# Functions and methods of torch's, each with a rule here.
GATHERS = ("index_select", "gather", "take_along_dim", "repeat_interleave")
_MIN_READS_A_ROW = 2  # for a gather from a real tensor with no gradient, since that tensor must be copied
_MAX_ROWS_AN_ID = 32  # of an embedding whose distinct ids must be found, which takes a pass over its rows


def _is_large(x: Tensor, dim: int, count: int) -> bool:
    return _are_many(x, dim, math.prod(x.shape[:dim]) * count)


def _are_many(x: Tensor, dim: int, rows: int) -> bool:
    """For so many rows in all, each with the features after `dim`."""
    width = math.prod(x.shape[dim + 1 :])
    repays_copy = is_deferred(x) or deferral.is_large_from_table(rows, width)
    return repays_copy and deferral.is_large(rows, width, is_gathered=True)


def _spares_rows(x: Tensor, dim: int, count: int) -> bool:
    """Whether to pick so many rows out of a large lazy tensor before it is computed."""
    if not (
        isinstance(x, Lazy)
        and dim == 0
        and spans_cell(x)
        and is_few(count, len(x))
        and _is_large(x, 0, len(x))
    ):
        return False
    note_partial_read(x.cell.expr)
    return not x.cell.is_stored()


def _gains(x: Tensor, dim: int, count: int) -> bool:
    if not _is_large(x, dim, count):
        return _spares_rows(x, dim, count)
    has_backward = x.requires_grad and torch.is_grad_enabled()
    return has_backward or is_deferred(x) or count >= _MIN_READS_A_ROW * x.shape[dim]


def _repays_packing(x: Tensor, dim: int, count: int) -> bool:
    """For a view, such as the keys in `qkv.chunk(3, -1)`. Torch hands its other dimensions' order on to the result."""
    return count >= x.shape[dim] and _is_large(x, dim, count) and not is_permuted(x.detach().select(dim, 0))


def select(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Tensor | None:
    """The rows along `dim` that `index` lists, in its shape. If it `wraps`, a negative entry counts from the end."""
    if not (x.dim() >= 2 and -x.dim() <= dim < x.dim() and (dim := dim % x.dim()) < x.dim() - 1):
        return None
    if dim == 0 and (features := batch_features.gather(x, index)) is not None:
        return features
    if not (
        _gains(x, dim, index.numel()) and x.numel() and is_index(index := plain_index(index)) and index.dim()
    ):
        return None
    if not ((is_deferred(x) or holds_plain_values(x)) and deferral.can_stage(x)):
        return None
    if not (x.is_contiguous() or _repays_packing(x, dim, index.numel())):
        return None
    if index.dim() > 1 and not index.is_contiguous():  # torch hands its order in memory on to the result
        return _select_by_columns(x, index) if dim == 0 else None
    layer = decisions.current()
    caller = layer or decisions.named(f"gather at {user_line()}")
    if not deferral.can_hand_out(x):
        if layer is None and (reason := deferral.obstacle()):
            caller.fell_back(reason)
        return None
    batch = math.prod(x.shape[:dim])
    picks = over_batch(index.reshape(-1), batch, x.shape[dim])
    if picks is None and wraps:
        from_start = torch.where(index < 0, index + x.shape[dim], index)
        picks = over_batch(from_start.reshape(-1), batch, x.shape[dim])
    if picks is None:
        return None
    row_set = RowSet.staged(picks.count, caller)
    rows = ends.gather(row_set, x.contiguous().flatten(0, dim), picks)
    if not _is_large(x, dim, index.numel()):
        rows = barriers.to_plain(rows)
    if layer is None:
        caller.ran("fused with the ops that follow it")
    if dim == 0 and index.dim() == 1:
        return rows
    # To autograd it must be no view, as it forbids writing to one that a custom function returns.
    return internals.unsafe_view(rows, (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


def _select_by_columns(x: Tensor, index: Tensor) -> Tensor | None:
    """x[edge_index.t()], which lies in memory as x[edge_index] does."""
    if not (index.dim() == 2 and index.shape[1] <= pieces.MAX_PIECES and index.t().is_contiguous()):
        return None
    rows = select(x, 0, index.t())
    return None if rows is None else internals.unsafe_view(rows.transpose(0, 1), (*index.shape, *x.shape[1:]))


def first_rows(x: Lazy, key: slice) -> Tensor | None:
    """x[:count], which is a view. As long as it is only read, the other rows are not computed."""
    if key.start is not None or key.step is not None or not spans_cell(x) or active_transform():
        return None
    view = x[key]
    if x.cell.first_rows is None and is_few(len(view), len(x)) and _is_large(x, 0, len(x)):
        x.cell.first_rows = subsets.prefix(len(view))
        barriers.make_gradient_lazy(view, x.cell.row_set.with_count(len(view)))
    return view


def narrow(x: Lazy, *args: Any, **kwargs: Any) -> Tensor | None:
    given = dict(zip(("dim", "start", "length"), args, strict=False)) | kwargs
    length = given.pop("length", None)
    are_numbers = len(args) + len(kwargs) == 3 and all(
        type(each) is int for each in (length, *given.values())
    )
    if not (are_numbers and given == {"dim": 0, "start": 0} and x.dim() and 0 <= length <= len(x)):
        return None
    return first_rows(x, slice(length))


def _one_part_a_dim(key: object, dims: int) -> list[Any] | None:
    """A key with its ellipsis and its missing end written as whole slices."""
    parts = list(key) if type(key) is tuple else [key]
    at = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    before = parts[:at]
    after = parts[at + 1 :]
    missing = dims - len(before) - len(after)
    return None if missing < 0 else [*before, *[slice(None)] * missing, *after]


def is_array_index(part: object) -> bool:
    """Whether it is a long NumPy vector that torch would take as an index or a mask, without a warning."""
    if type(part) is not np.ndarray or part.ndim != 1 or len(part) < stages.MIN_ROWS:
        return False
    is_regular = part.flags.writeable and part.strides[0] > 0 and part.strides[0] % part.itemsize == 0
    return is_regular and part.dtype in (np.int64, np.int32, np.bool_)


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def subscript(x: Tensor, key: object) -> Tensor | None:
    """x[key], where the key has one index or mask, with whole slices before it and any after it; or two indices."""
    parts = _one_part_a_dim(key, x.dim()) or []
    parts = [torch.from_numpy(part) if is_array_index(part) else part for part in parts]
    others = [at for at, part in enumerate(parts) if type(part) is not slice]
    if others == [0, 1] and all(map(_is_whole, parts[2:])):
        return _select_by_pairs(x, *parts[:2])
    if len(others) != 1 or not isinstance(index := parts[dim := others[0]], Tensor):
        return None
    if dim == x.dim() - 1 or not all(map(_is_whole, parts[:dim])):
        return None
    if not all(map(_is_whole, parts[dim + 1 :])):
        if not ((is_deferred(x) or holds_plain_values(x)) and deferral.can_hand_out(x)):
            return None
        x = x[(slice(None),) * (dim + 1) + tuple(parts[dim + 1 :])]
    if index.dtype == torch.bool:
        if not (index.shape == x.shape[dim : dim + 1] and _gains(x, dim, len(index))):
            return None
        return select(x, dim, index.nonzero().view(-1)) if is_index(index, [torch.bool]) else None
    return select(x, dim, index, wraps=True)


def _picks_neighbours(x: Tensor, dim: int, count: int) -> bool:
    """Whether to take so many rows from all those up to `dim`. A few, as a transformer keeps of tokens, run stock."""
    if not (x.numel() and deferral.can_stage(x)):
        return False
    if is_permuted(x) and not (holds_plain_values(x) and x.dim() == dim + 2 and deferral.can_hand_out(x)):
        return False  # with one dimension of features, torch's result is contiguous however they lie
    rows = math.prod(x.shape[: dim + 1])
    return _are_many(x, dim, count) and (is_deferred(x) or count >= _MIN_READS_A_ROW * rows)


def _select_by_pairs(x: Tensor, members: Any, ids: Any) -> Tensor | None:
    """x[members, ids], as point clouds pick the neighbours in each cloud of a batch."""
    if not (x.dim() > 2 and all(is_index(each) and not is_permuted(each) for each in (members, ids))):
        return None
    try:
        shape = np.broadcast_shapes(members.shape, ids.shape)
    except ValueError:
        return None
    if not (
        _picks_neighbours(x, 1, math.prod(shape))
        and is_within(members, len(x))
        and is_within(ids, x.shape[1])
    ):
        return None
    return select(x.flatten(0, 1), 0, (members.long() * x.shape[1] + ids).contiguous())


def gather(input: Tensor, dim: Any, index: Any, *, sparse_grad: Any = False) -> Tensor | None:
    """`torch.gather` of whole rows, which an index picks that is the same for all their features."""
    rank = input.dim()
    if not (type(dim) is int and -rank <= dim < rank and (dim := dim % rank) < rank - 1):
        return None
    if sparse_grad is not False or not is_index(index, [torch.int64]) or index.dim() != rank:
        return None
    if (index.shape[:dim], index.shape[dim + 1 :]) != (input.shape[:dim], input.shape[dim + 1 :]):
        return None
    if not _picks_neighbours(input, dim, index.shape[: dim + 1].numel()):
        return None
    ids = unrepeated(index, dim)
    if ids is None or not is_within(ids, input.shape[dim]):
        return None
    picks = end_to_end(ids, math.prod(input.shape[:dim]), input.shape[dim])
    return select(input.flatten(0, dim), 0, picks.view(ids.shape))


def take_along_dim(input: Tensor, indices: Any, dim: Any = None) -> Tensor | None:
    """As `gather`, with an index that is broadcast."""
    rank = input.dim()
    if not (type(dim) is int and -rank <= dim < rank and is_index(indices) and indices.dim() == rank):
        return None
    shape = [*input.shape]
    shape[dim] = indices.shape[dim]
    fits = all(size in (1, wanted) for size, wanted in zip(indices.shape, shape, strict=True))
    return gather(input, dim, indices.expand(shape)) if fits else None


def index_select(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
    if (
        len(args) + len(kwargs) != 2
        or type(given.get("dim")) is not int
        or not isinstance(given.get("index"), Tensor)
    ):
        return None
    return select(x, given["dim"], given["index"]) if given["index"].dim() == 1 else None


def repeat_interleave(
    input: Tensor, repeats: Any, dim: Any = None, *, output_size: Any = None
) -> Tensor | None:
    """Each row so many times, as code with row pointers brings a target's row to its edges."""
    if not (type(dim) is int and input.dim() >= 2 and -input.dim() <= dim < input.dim()):
        return None
    if type(repeats) is int and repeats > 0 and dim == 0:  # along features, torch's own views stay lazy
        repeats = torch.full((input.shape[dim],), repeats, device="cpu")
    if not (
        is_index(repeats) and repeats.shape == (input.shape[dim],) and input.numel() and repeats.min() >= 0
    ):
        return None
    count = int(repeats.sum())
    if output_size not in (None, count) or not _is_large(input, dim % input.dim(), count):
        return None
    return select(input, dim, torch.repeat_interleave(repeats))


def embedding(
    weight: Tensor, index: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor | None:
    """Only for a vector of ids. A batch of sequences belongs to another kind of model, which is left as it is."""
    are_options = (type(padding), type(by_frequency), type(sparse)) == (int, bool, bool)
    if not (are_options and isinstance(index, Tensor) and (weight.dim(), index.dim()) == (2, 1)):
        return None
    has_options = padding != -1 or by_frequency or sparse  # which change only the gradient
    if not (has_options and weight.requires_grad and torch.is_grad_enabled()):
        return select(weight, 0, index)
    if by_frequency or len(weight) > _MAX_ROWS_AN_ID * len(index):
        return None
    if not (_gains(weight, 0, len(index)) and is_index(index) and deferral.can_hand_out(weight)):
        return None
    if (ids := row_index(index, len(weight))) is None:
        return None
    # Torch looks each distinct id up once, and so its backward leaves the padding out, or makes a sparse tensor.
    distinct = subsets.union([ids])
    rows = torch.ops.aten.embedding(weight, distinct.tensor(), padding, False, sparse)
    return select(rows, 0, subsets.places_in(distinct, ids).tensor())
