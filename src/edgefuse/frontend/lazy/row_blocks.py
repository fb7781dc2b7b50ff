"""A value whose rows are those of several others, one block after another, as `cat` and `stack` join them.

It is stored only if it is read whole. A scatter or a view takes each block's own value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from edgefuse.backends.cpu import memory
from edgefuse.frontend.lazy.cells import Cell
from edgefuse.frontend.lazy.edge_sets import RowSet
from edgefuse.graph import subsets
from edgefuse.graph.row_index import RowIndex
from edgefuse.ir.expressions import Expr
from edgefuse.ir.primitives import KernelResult
from edgefuse.runtime.torch_state import unwatched


@dataclass(frozen=True)
class Block:
    start: int
    row_set: RowSet
    value: Expr

    @property
    def place(self) -> RowIndex:
        return subsets.run(self.start, self.row_set.count)

    def cell(self) -> Cell:
        """A new one, so that a write to it does not reach the block."""
        return Cell(self.row_set, self.value, self.value.width, torch.float32)


@dataclass(frozen=True)
class Blocks:
    """What a `KernelResult` computes its rows from."""

    blocks: tuple[Block, ...]

    def values(self) -> list[Expr]:
        return [block.value for block in self.blocks]

    def rows(self, subset: RowIndex | None) -> Tensor:
        with unwatched():
            parts = [block.cell().store() for block in self.blocks]
            shape = (sum(map(len, parts)), parts[0].shape[1])
            whole = torch.cat(parts, out=memory.empty(shape, torch.float32))
            return whole if subset is None else subsets.taken(whole, subset)


def blocks_of(expr: object) -> tuple[Block, ...]:
    """They are empty for any other value, and once it is stored."""
    return expr.call.blocks if type(expr) is KernelResult and type(expr.call) is Blocks else ()
