"""Gathers and scatters along any index, in any function. `boundary.py` and the patch's hooks on real tensors call it.

Each returns None where torch should run the call, as it must for a bad index, to raise its own error.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.core import decisions, internals
from edgefuse.frontend.lazy import barriers, batch_features, deferral, ends
from edgefuse.frontend.lazy.edge_sets import RowSet, user_line
from edgefuse.frontend.lazy.ownership import lazy_copy
from edgefuse.frontend.lazy.rows import is_few, note_partial_read
from edgefuse.frontend.lazy.tensor import Lazy, is_deferred, is_pending, spans_cell
from edgefuse.graph import subsets
from edgefuse.graph.indices import plain_index
from edgefuse.graph.row_index import RowIndex, row_index
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.gradients import Ties
from edgefuse.runtime.torch_state import active_transform, holds_plain_values, saved_tensor_hooks

_MIN_READS_A_ROW = 2  # for a gather from a real tensor with no gradient, since that tensor must be copied
_MAX_ROWS_AN_ID = 32  # of an embedding whose distinct ids must be found, which takes a pass over its rows
_SCATTER_PARAMETERS = ("input", "dim", "index", "src", "reduce")
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}  # a mean is divided afterwards


def _is_index(index: object, dtypes: Sequence[torch.dtype] = (torch.int64, torch.int32)) -> bool:
    return isinstance(index, Tensor) and holds_plain_values(index) and index.is_cpu and index.dtype in dtypes


def _over_batch(index: Tensor, batch: int, rows: int) -> RowIndex | None:
    """The index into the rows of all members of a batch, laid end to end."""
    found = row_index(index, rows)
    if found is None or batch == 1:
        return found
    starts = torch.arange(batch, device="cpu")[:, None] * rows
    return row_index((starts + index).view(-1), batch * rows)


def _is_large(x: Tensor, dim: int, count: int) -> bool:
    rows = math.prod(x.shape[:dim]) * count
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


def select(x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """The rows along `dim` that `index` lists, in its shape."""
    if not (x.dim() >= 2 and -x.dim() <= dim < x.dim() and (dim := dim % x.dim()) < x.dim() - 1):
        return None
    if dim == 0 and (features := batch_features.gather(x, index)) is not None:
        return features
    if not (
        _gains(x, dim, index.numel()) and x.numel() and _is_index(index := plain_index(index)) and index.dim()
    ):
        return None
    if not ((is_deferred(x) or holds_plain_values(x)) and x.is_contiguous() and deferral.can_stage(x)):
        return None
    if index.dim() > 1 and not index.is_contiguous():  # torch would hand its order in memory on to the result
        return None
    layer = decisions.current()
    caller = layer or decisions.named(f"gather at {user_line()}")
    if not deferral.can_hand_out(x):
        if layer is None and (reason := deferral.obstacle()):
            caller.fell_back(reason)
        return None
    batch = math.prod(x.shape[:dim])
    picks = _over_batch(index.reshape(-1), batch, x.shape[dim])
    if picks is None:
        return None
    row_set = RowSet.staged(picks.count, caller)
    rows = ends.gather(row_set, x.flatten(0, dim), picks)
    if not _is_large(x, dim, index.numel()):
        rows = barriers.to_plain(rows)
    if layer is None:
        caller.ran("fused with the ops that follow it")
    if dim == 0 and index.dim() == 1:
        return rows
    # To autograd it must be no view, as it forbids writing to one that a custom function returns.
    return internals.unsafe_view(rows, (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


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


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def subscript(x: Tensor, key: object) -> Tensor | None:
    """x[key], where the key has one index or mask. Whole slices may go before it, and any slices after it."""
    parts = _one_part_a_dim(key, x.dim()) or []
    others = [at for at, part in enumerate(parts) if type(part) is not slice]
    if len(others) != 1 or not isinstance(index := parts[dim := others[0]], Tensor):
        return None
    if dim == x.dim() - 1 or not all(map(_is_whole, parts[:dim])):
        return None
    if not all(map(_is_whole, parts[dim + 1 :])):
        if not (x.is_contiguous() and deferral.can_hand_out(x)):
            return None
        x = x[(slice(None),) * (dim + 1) + tuple(parts[dim + 1 :])]
        if not _is_large(x, dim, index.numel()) or index.numel() < x.shape[dim]:
            return None
        x = x.contiguous()
    if index.dtype == torch.bool:
        if not (index.shape == x.shape[dim : dim + 1] and _gains(x, dim, len(index))):
            return None
        return select(x, dim, index.nonzero().view(-1)) if _is_index(index, [torch.bool]) else None
    return select(x, dim, index)


def index_select(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    given = dict(zip(("dim", "index"), args, strict=False)) | kwargs
    if (
        len(args) + len(kwargs) != 2
        or type(given.get("dim")) is not int
        or not isinstance(given.get("index"), Tensor)
    ):
        return None
    return select(x, given["dim"], given["index"]) if given["index"].dim() == 1 else None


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
    if not (_gains(weight, 0, len(index)) and _is_index(index) and deferral.can_hand_out(weight)):
        return None
    if (ids := row_index(index, len(weight))) is None:
        return None
    # Torch looks each distinct id up once, and so its backward leaves the padding out, or makes a sparse tensor.
    distinct = subsets.union([ids])
    rows = torch.ops.aten.embedding(weight, distinct.tensor(), padding, False, sparse)
    return select(rows, 0, subsets.places_in(distinct, ids).tensor())


def _can_receive(into: object, messages: Tensor, dim: int) -> bool:
    if not (isinstance(into, Tensor) and (holds_plain_values(into) or is_deferred(into))):
        return False
    if (into.dim(), into.dtype, into.device) != (messages.dim(), messages.dtype, messages.device):
        return False
    return into.dtype != torch.bool and all(
        into.shape[at] == messages.shape[at] for at in range(into.dim()) if at != dim
    )


def _end_for(row_set: RowSet, index: Tensor, shape: torch.Size, dim: int) -> Domain | RowIndex | None:
    """For a scatter into a tensor of this shape. The index may be expanded over the other dimensions."""
    end = row_set.end_of(index) if dim == 0 and row_set.has_same_hooks() else None
    if end is not None:
        return end if shape[0] >= row_set.index_of(end).needed else None
    if not (row_set.may_stage and saved_tensor_hooks() is None and _is_index(index := plain_index(index))):
        return None
    if index.dim() > 1:
        if any(at != dim and index.shape[at] > 1 and index.stride(at) for at in range(index.dim())):
            return None
        index = index[tuple(slice(None) if at == dim else 0 for at in range(index.dim()))]
    return _over_batch(index, math.prod(shape[:dim]), shape[dim])


def scatter(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`scatter_add`, `index_add` or `scatter_reduce` of lazy messages. Stock's backward would store a gather."""
    given = dict(zip(_SCATTER_PARAMETERS, args, strict=False)) | kwargs
    into, dim, index = (given.pop(key, None) for key in ("input", "dim", "index"))
    messages = given.pop("source" if "source" in given else "src", None)
    if not (is_pending(messages) and type(dim) is int and -messages.dim() <= dim < messages.dim()):
        return None
    dim %= messages.dim()
    row_set = messages.cell.row_set
    if not _can_receive(into, messages, dim) or math.prod(messages.shape[: dim + 1]) != row_set.count:
        return None
    index_shape = messages.shape[dim : dim + 1] if name.startswith("index") else messages.shape
    if not (isinstance(index, Tensor) and index.shape == index_shape and index.device == row_set.device):
        return None
    if given in ({}, {"reduce": "sum"}) and ("reduce" in given) == ("reduce" in name):
        how = "sum"
    elif given in [{"reduce": each, "include_self": False} for each in _REDUCTIONS]:
        if into.requires_grad or not into.numel() or any(into.aminmax()):  # quicker than `into.any()`
            return None
        how = _REDUCTIONS[given["reduce"]]
    else:
        return None
    is_refused = index.dtype != torch.int64 and row_set.end_of(index) is None  # as some releases of torch do
    if is_refused or not messages.numel() or (end := _end_for(row_set, index, into.shape, dim)) is None:
        return None
    rows = math.prod(into.shape[: dim + 1])
    reduced = ends.reduce(row_set, messages.flatten(0, dim), end, rows, how, Ties.SHARE_WITH_ZERO)
    if given.get("reduce") == "mean":
        counts = torch.bincount(ends.index_tensor(row_set, end), minlength=rows).clamp_(min=1)
        reduced = reduced / counts.view(-1, *[1] * (reduced.dim() - 1))
    reduced = reduced.view(into.shape) if dim else reduced
    return into.add_(reduced) if name.endswith("_") else into + reduced


def extreme_of_real(name: str, *args: Any, **kwargs: Any) -> Tensor | None:
    """`scatter_reduce` to a max or min of a real tensor. Stock's backward makes several tensors of that one's size."""
    given = dict(zip(_SCATTER_PARAMETERS, args, strict=False)) | kwargs
    is_extreme = given.get("reduce") in ("amax", "amin") and given.get("include_self") is False
    if not is_extreme or len(given) != len(args) + len(kwargs):
        return None
    src = given.get("src")
    if not (type(src) is Tensor and src.requires_grad and torch.is_grad_enabled()):
        return None
    if not (holds_plain_values(src) and src.dim() >= 2 and src.is_contiguous()):
        return None
    is_large = deferral.is_large(len(src), src.shape[1:].numel(), is_gathered=True)
    if not (is_large and given.get("dim") in (0, -src.dim()) and deferral.can_hand_out(src)):
        return None
    with internals.without_subclass_functions():
        return scatter(name, (), given | {"src": lazy_copy(src)})


def accumulate(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`index_put` that adds lazy messages along one index, which is `index_add`."""
    given = dict(zip(("input", "indices", "values", "accumulate"), args, strict=False)) | kwargs
    indices = given.get("indices")
    if len(given) != 4 or given.get("accumulate") is not True or not isinstance(indices, tuple | list):
        return None
    along = (given.get("input"), 0, indices[0], given.get("values")) if len(indices) == 1 else None
    return along and scatter(name.replace("put", "add"), along, {})
