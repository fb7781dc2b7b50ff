"""From typed edges as PyG's layers take them to prepared relations, which are remembered by their content."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError, GraphError
from edgefuse.graph.cache import graphs
from edgefuse.graph.indices import as_array
from edgefuse.graph.relations import Relations, TypedEdges
from edgefuse.pyg.preconditions import Unsupported
from edgefuse.runtime import topologies, typed_matmul
from edgefuse.runtime.torch_state import holds_plain_values
from edgefuse.runtime.typed_matmul import Formula

T = TypeVar("T")

NOT_FINITE = "its features or weights are not finite"


def check_operands(*tensors: Any) -> None:
    """For the features and parameters of a product by type. None stands for one that the layer lacks."""
    present = [each for each in tensors if each is not None]
    if not all(isinstance(each, Tensor) for each in present):
        raise Unsupported("its features are not tensors")
    if reason := typed_matmul.obstacle(*present):
        raise Unsupported(reason)


def check_without_autocast() -> None:
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast decides the types of its products")


def is_index(tensor: Any, dimensions: int) -> bool:
    is_plain = isinstance(tensor, Tensor) and holds_plain_values(tensor) and tensor.is_cpu
    return is_plain and tensor.dtype == torch.int64 and tensor.dim() == dimensions


@contextmanager
def refusing() -> Iterator[None]:
    """Leaves a bad index to the layer's own code, which raises stock's error or has a quirk for it."""
    try:
        yield
    except GraphError as error:
        raise Unsupported(str(error)) from None
    except CompileError as error:
        raise Unsupported(f"compiling failed: {error}") from None


def remembered(indices: tuple[Tensor, ...], detail: Hashable, build: Callable[[], T]) -> T:
    """What `build` makes of index vectors with this content."""
    with refusing():
        return graphs.recognise(indices, ("typed", detail), topologies.static_graphs).once("prepared", build)


def product(
    relations: Relations,
    x: Tensor,
    weight: Tensor,
    formula: Formula,
    offset: Tensor | None,
    snapshot: bool = True,
) -> Tensor:
    """As `typed_matmul.typed_product`."""
    with refusing():
        out = typed_matmul.typed_product(relations, x, weight, formula, offset, snapshot)
    if out is None:
        raise Unsupported(NOT_FINITE)
    return out


def row_product(relations: Relations, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `typed_matmul.row_product`."""
    with refusing():
        return typed_matmul.row_product(relations, x, weight, bias)


class Span(NamedTuple):
    """The rows of one node type, among those of several."""

    first: int
    size: int


def spans_of(sizes: Sequence[int]) -> list[Span]:
    return list(map(Span, np.cumsum([0, *sizes]).tolist(), sizes))


def joined(
    edge_indices: Sequence[Tensor],
    ends: tuple[tuple[Span, Span], ...],
    detail: Hashable,
    build: Callable[[TypedEdges], T],
) -> T:
    """As `remembered`, for an `edge_index` of each relation, whose sources and targets lie in those `ends`."""
    counts = tuple(each.shape[1] for each in edge_indices)
    whole = torch.cat(list(edge_indices), dim=1)  # one fingerprint costs less than many

    def offset_edges() -> T:
        edges = as_array(whole)
        types = np.repeat(np.arange(len(counts)), counts)
        firsts, sizes = np.repeat(np.array(ends).transpose(2, 1, 0), counts, axis=2)
        if ((edges < 0) | (edges >= sizes)).any():
            raise GraphError("an edge has a node that its type lacks")
        return build(TypedEdges(edges[0] + firsts[0], edges[1] + firsts[1], types))

    # The cache tells a mini-batch from a lasting graph by whether the first of these is still alive.
    indices = (edge_indices[counts.index(min(filter(None, counts)))][0], whole.reshape(-1))
    return remembered(indices, (counts, ends, detail), offset_edges)
