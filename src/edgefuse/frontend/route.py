"""The graph that a family of lazy tensors lives on."""

import os
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from edgefuse.core import internals
from edgefuse.core.decisions import Caller
from edgefuse.graph.cache import graphs
from edgefuse.graph.topology import Topology
from edgefuse.ir.expressions import Domain
from edgefuse.runtime.torch_state import holds_plain_values, saved_tensor_hooks

_NOT_THE_USERS = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))


class NotLazy(Exception):
    """This op needs real tensors."""


@dataclass(eq=False)
class Route:
    topology: Topology
    caller: Caller | None
    device: torch.device
    # The fewest rows that a tensor needs at each end. The topology may have more, which have no edges.
    needed: dict[Domain, int]
    # While the layer runs: the fingerprint of each end's index, to know it in a scatter.
    contents: dict[Domain, Hashable] = field(default_factory=dict)
    is_static: bool = False  # the user's promise that indices do not change in place
    hooks: object = field(default_factory=saved_tensor_hooks)  # as they were when the layer began
    is_open: bool = True
    reductions: int = 0

    def close(self) -> None:
        self.is_open = False
        self.hooks = None
        self.contents.clear()

    def rows(self, end: Domain) -> int:
        return self.topology.num_sources if end is Domain.SOURCE else self.topology.num_targets

    def index(self, end: Domain) -> Tensor:
        return self.topology.ends(self.device)[int(end is Domain.TARGET)]

    def end_of(self, index: object) -> Domain | None:
        """The end that `index` lists, perhaps expanded over features."""
        content = index_content(index, self.is_static) if self.contents else None
        return next((end for end, known in self.contents.items() if known == content), None)

    def note_real(self, cause: str, width: int) -> None:
        if self.caller is not None:
            self.caller.made_real(f"{cause}, width {width}")


def index_content(index: object, is_static: bool) -> Hashable:
    """The fingerprint of an index, which may be expanded over features; None for anything else.

    It is taken at every use. Neither address nor version tells of a buffer that NumPy has refilled.
    """
    if not isinstance(index, Tensor):
        return None
    index = index.as_tensor() if hasattr(index, "as_tensor") else index  # PyG's Index
    if not (holds_plain_values(index) and index.dtype in (torch.int32, torch.int64)):
        return None
    repeated = zip(index.shape[1:], index.stride()[1:], strict=True)
    if not (index.dim() and index.numel()) or any(size > 1 and step for size, step in repeated):
        return None
    while index.dim() > 1:
        index = index.select(1, 0)
    return graphs.contents([index], is_static)[0]


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def blame(op: object) -> str:
    """The op, and the line of the layer's code that called it."""
    if (node := internals.current_autograd_node()) is not None:
        return f"{op} in {node.name()}"
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return str(op) if frame is None else f"{op} at {frame.f_code.co_filename}:{frame.f_lineno}"
