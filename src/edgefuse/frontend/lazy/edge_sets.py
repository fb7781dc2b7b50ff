"""The rows that lazy tensors have, such as a graph's edges, and how an index is recognised as one end of those."""

import os
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.core import decisions, internals
from edgefuse.core.call_sites import call_site
from edgefuse.core.decisions import Caller
from edgefuse.graph.cache import graphs
from edgefuse.graph.content import location
from edgefuse.graph.indices import as_indices, plain_index
from edgefuse.graph.row_index import RowIndex
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain, Expr, FeatureSum
from edgefuse.ir.primitives import MatMul
from edgefuse.runtime import topologies
from edgefuse.runtime.torch_state import holds_plain_values, saved_tensor_hooks

_ENDS = (Domain.SOURCE, Domain.TARGET)
_OURS = str(Path(__file__).parents[2])
_NOT_THE_USERS = (_OURS + os.sep, os.path.dirname(torch.__file__) + os.sep)
_MIN_SHARE_OF_ROWS = 0.9  # that an end's highest index reaches, for it to be taken as having all those rows


def _hooks_id() -> Hashable:
    """Stands for the saved-tensor hooks in effect, without keeping them alive."""
    return tuple(map(id, saved_tensor_hooks() or ()))


def _autograd_node_id() -> int | None:
    node = internals.current_autograd_node()
    return None if node is None else node._sequence_nr()


@dataclass(eq=False, kw_only=True)
class RowSet:
    """The rows of some lazy tensors. Those of sets that may be staged can be combined whenever their counts agree."""

    count: int
    device: torch.device
    caller: Caller | None = field(default_factory=decisions.current)
    may_stage: bool = False  # stages can compute its values
    is_staged: bool = False  # only they can. Until then, kernels that walk a graph's sorted edges are faster
    _hooks: Hashable = field(default_factory=_hooks_id)
    _autograd_node: int | None = field(default_factory=_autograd_node_id)

    @classmethod
    def staged(cls, count: int, caller: Caller | None = None) -> "RowSet":
        return RowSet(count=count, device=torch.device("cpu"), caller=caller, may_stage=True, is_staged=True)

    def with_count(self, count: int) -> "RowSet":
        """For the totals over these rows."""
        inherited = {"caller": self.caller, "_hooks": self._hooks, "_autograd_node": self._autograd_node}
        return RowSet(count=count, device=self.device, may_stage=True, is_staged=True, **inherited)  # type: ignore[arg-type]

    def stages(self, expr: Expr) -> bool:
        """Whether a stage computes `expr`. If one has to, stages compute all later values too, and so backward's."""
        self.is_staged = self.is_staged or (self.may_stage and _mixes_widths(expr))
        return self.is_staged

    def has_same_hooks(self) -> bool:
        """False inside a checkpoint that began after the gathers. That will be recomputed as stock computes it."""
        return self._hooks == _hooks_id()

    def is_in_forward(self) -> bool:
        """A checkpoint's second run counts as forward too, although it is part of an autograd node's backward."""
        node = _autograd_node_id()
        return node is None or (node == self._autograd_node and self.has_same_hooks())

    def end_of(self, index: object) -> Domain | None:
        """The end of a graph's edges that `index` lists, perhaps expanded over features."""
        return None

    def index_of(self, end: Domain | RowIndex) -> RowIndex:
        assert isinstance(end, RowIndex)
        return end

    def note_materialised(self, cause: str, width: int) -> None:
        if self.caller is not None:
            self.caller.note_materialised(f"{cause}, width {width}")


def _mixes_widths(root: Expr) -> bool:
    """Whether an edge kernel would have to store a part of it: a product, or a sum over rows of another width."""
    pending = [root]
    seen = {root}
    while pending:
        expr = pending.pop()
        if isinstance(expr, MatMul) and not expr.materialised:
            return True
        if (
            isinstance(expr, FeatureSum)
            and expr.operands
            and root.width not in (expr.operand.width, expr.heads)
        ):
            return True
        pending += [operand for operand in expr.operands if operand not in seen]
        seen.update(expr.operands)
    return False


class EdgeSet(RowSet):
    def __init__(
        self,
        topology: Topology,
        device: torch.device,
        needed: dict[Domain, int],
        contents: dict[Domain, Hashable] | None = None,
    ) -> None:
        super().__init__(count=topology.num_edges, device=device)
        self.topology = topology
        # The fewest rows that a tensor needs at each end. The topology may have more, which have no edges.
        self.needed = needed
        # The fingerprint of each end's index, by which a scatter along it is known.
        self.contents = contents or {}
        self.gathers = 0
        self._indices = {end: RowIndex.of_end(topology, side, needed[end]) for side, end in enumerate(_ENDS)}

    def nodes(self, end: object) -> int:
        return self.topology.num_sources if end is Domain.SOURCE else self.topology.num_targets

    def index(self, end: Domain) -> Tensor:
        return self.topology.ends(self.device)[_ENDS.index(end)]

    def end_of(self, index: object) -> Domain | None:
        content = _index_content(index) if self.contents else None
        return next((end for end, known in self.contents.items() if known == content), None)

    def index_of(self, end: Domain | RowIndex) -> RowIndex:
        return end if isinstance(end, RowIndex) else self._indices[end]


class End(NamedTuple):
    edges: EdgeSet
    side: Domain


class EdgeSets:
    """The edge sets that some code has gathered along, so that equal indices lead to one and their tensors combine."""

    def __init__(self) -> None:
        self.by_contents: dict[Hashable, EdgeSet] = {}
        self._by_location: dict[Hashable, EdgeSet] = {}  # where both ends were last seen
        self._by_index: dict[Hashable, End] = {}  # by the content of one end

    def known(self, index: object) -> End | None:
        return self._by_index.get(_index_content(index)) if self._by_index else None

    def find(self, index: Tensor, ends: tuple[Tensor, ...] | None, rows: int) -> End | None:
        """`ends` are the sources and targets that `index` should be one of, and it will pick from so many `rows`.

        Where tensors lie only suggests an edge set. The content of `index` decides.
        """
        if ends is None:
            return self.known(index)
        where = tuple(map(location, ends))
        edges = self._by_location.get(where)
        if edges is not None and (side := edges.end_of(index)):
            return End(edges, side)
        if (edges := self._prepare(ends, rows)) is None:
            return None
        self._by_location[where] = edges
        side = dict(zip(where, _ENDS, strict=True)).get(location(plain_index(index))) or edges.end_of(index)
        return End(edges, side) if side else self.known(index)

    def _prepare(self, ends: tuple[Tensor, ...], rows: int) -> EdgeSet | None:
        """None for indices out of range, so that stock raises its own error."""
        contents = tuple(graphs.contents(ends, topologies.static_graphs))
        if contents not in self.by_contents:
            memo = graphs.memo_of(contents, "lazy", location(ends[0]))
            arrays = [as_indices(end, "edge_index") for end in ends]
            lowest, *needed = memo.once("range", lambda: _range(*arrays))
            if lowest < 0 or min(needed) > rows:
                return None
            # Nobody has said how many nodes the other end has. If it could be as many, that saves padding.
            nodes = tuple(rows if _MIN_SHARE_OF_ROWS * rows < count <= rows else count for count in needed)
            self.by_contents[contents] = EdgeSet(
                memo.once(nodes, lambda: Topology(arrays[0], arrays[1], *nodes)),
                ends[0].device,
                dict(zip(_ENDS, needed, strict=True)),
                dict(zip(_ENDS, contents, strict=True)),
            )
        edges = self.by_contents[contents]
        self._by_index |= {content: End(edges, side) for side, content in edges.contents.items()}
        return edges


def _range(sources: Any, targets: Any) -> list[int]:
    """The lowest node, then the fewest rows that each end needs."""
    bounds = [sources.min(), targets.min(), sources.max(), targets.max()]
    first, second, *highest = (
        torch.stack(bounds) if isinstance(sources, Tensor) else np.stack(bounds)
    ).tolist()
    return [min(first, second), *(node + 1 for node in highest)]


def _index_content(index: object) -> Hashable:
    """The fingerprint of an index, which may be expanded over features; None for anything else.

    It is taken at every use. Neither address nor version tells of a buffer that NumPy has refilled.
    """
    if not isinstance(index, Tensor):
        return None
    index = plain_index(index)
    if not (holds_plain_values(index) and index.dtype in (torch.int32, torch.int64)):
        return None
    repeated = zip(index.shape[1:], index.stride()[1:], strict=True)
    if not (index.dim() and index.numel()) or any(size > 1 and step for size, step in repeated):
        return None
    while index.dim() > 1:
        index = index.select(1, 0)
    return graphs.contents([index], topologies.static_graphs)[0]


def blame(op: object) -> str:
    """For the report: the op, and the line of the user's code that called it."""
    if (node := internals.current_autograd_node()) is not None:
        return f"{op} in {node.name()}"
    return f"{op} at {line}" if (line := user_line()) else str(op)


def user_line() -> str:
    wrappers = sys.modules.get("torch_geometric.hash_tensor")  # which has replaced `torch.index_select`
    site = call_site((*_NOT_THE_USERS, str(wrappers.__file__)) if wrappers else _NOT_THE_USERS)
    return "" if site is None else f"{site.file}:{site.line}"
