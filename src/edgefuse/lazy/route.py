"""The graph that a family of lazy tensors lives on."""

import os
import sys
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from edgefuse.core.decisions import Caller
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Place

_NOT_THE_USERS = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))


@dataclass(eq=False)
class Route:
    topology: Topology
    caller: Caller | None
    device: torch.device
    # The fewest rows that a tensor needs at each end. The topology may have more, which have no edges.
    needed: dict[Place, int]
    # Storages that need no snapshot: data handed to the layer, which programs rarely write to.
    borrowable: frozenset[int] = frozenset()
    # While the layer runs: the index tensor of each end and its version, to know them in a scatter.
    indices: dict[Place, tuple[Tensor, int]] = field(default_factory=dict)
    is_open: bool = True
    reductions: int = 0

    def close(self) -> None:
        self.is_open = False
        self.indices.clear()

    def rows(self, end: Place) -> int:
        return self.topology.num_sources if end is Place.SOURCE else self.topology.num_targets

    def index(self, end: Place) -> Tensor:
        return self.topology.ends(self.device)[int(end is Place.TARGET)]

    def end_of(self, index: object) -> Place | None:
        """The end that `index` lists, perhaps expanded over features."""
        if not isinstance(index, Tensor):
            return None
        index = index.as_tensor() if hasattr(index, "as_tensor") else index  # PyG's Index
        if type(index) is not Tensor or not index.dim() or index.device != self.device:
            return None
        if any(size > 1 and step for size, step in zip(index.shape[1:], index.stride()[1:], strict=True)):
            return None
        unchanged = {
            end: known for end, (known, seen_at) in self.indices.items() if version(known) == seen_at
        }
        for is_same in (_is_same_memory, _is_equal):  # a sparse matrix's rows are expanded anew for each step
            for end, known in unchanged.items():
                if is_same(index, known):
                    return end
        return None

    def note_real(self, cause: str, width: int) -> None:
        if self.caller is not None:
            self.caller.made_real(f"{cause}, width {width}")


def _is_same_memory(index: Tensor, known: Tensor) -> bool:
    places = [(each.data_ptr(), len(each), each.stride(0), each.dtype) for each in (index, known)]
    return places[0] == places[1]


def _is_equal(index: Tensor, known: Tensor) -> bool:
    comparable = index.dtype == known.dtype and index.numel() > 0
    return comparable and torch.equal(index.as_strided(index.shape[:1], index.stride()[:1]), known)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def blame(op: object) -> str:
    """The op, and the line of the layer's code that called it."""
    if (node := torch._C._current_autograd_node()) is not None:
        return f"{op} in {node.name()}"
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return str(op) if frame is None else f"{op} at {frame.f_code.co_filename}:{frame.f_lineno}"
