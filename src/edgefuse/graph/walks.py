"""Random walks on a CSR graph, for Node2Vec and the stand-ins' `random_walk`.

All randomness comes from torch's default generator, and no result depends on the number of threads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgefuse.core.errors import CompileError, GraphError
from edgefuse.graph import walk_kernels
from edgefuse.graph.indices import as_array, as_count, as_vector, checked_rows, padded
from edgefuse.graph.sampling.random_bits import UNITS_PER_BLOCK, WORDS_PER_BLOCK, draw_blocks
from edgefuse.jit.calls import run, threads_if

_MIN_PARALLEL_STEPS = 4096
_PYG_LIB_MAX_SERIAL_STEPS = 32768


class Walks(NamedTuple):
    nodes: Tensor  # (walks, length + 1), starting with the start
    edges: Tensor | None  # (walks, length): positions in `columns`, and -1 where a walk could not move


class WalkGraph:
    """A validated copy of a square CSR graph. Make it once: the cost of `walk` depends only on the steps."""

    def __init__(self, pointers: Any, columns: Any) -> None:
        self._pointers, self._columns = checked_rows(pointers, columns)
        self.num_nodes = len(self._pointers) - 1

    def walk(
        self,
        starts: Tensor,
        length: int,
        p: float = 1.0,
        q: float = 1.0,
        *,
        with_edges: bool = False,
        draws: Literal["torch_cluster", "pyg_lib"] = "torch_cluster",
    ) -> Walks:
        """A walk of `length` steps from each start, as int64 on the starts' device.

        A walk stays on a node that has no edges. After its first step, an edge weighs 1/p if it leads back to the
        node before, 1 if it leads to a node with an edge to that one, and 1/q otherwise.

        With p = q = 1 a seed gives the walks of torch-cluster and torch-sparse. `draws="pyg_lib"` gives those of
        pyg-lib instead, up to the 32,768 steps after which its own depend on its threads. Beyond that it gives
        those of pyg-lib on one thread, if no edge leads to a dead end and every degree is under 65,536.
        """
        length = as_count(length, "walk_length")
        if not (0 < p < math.inf and 0 < q < math.inf):
            raise ValueError(f"p and q must be positive and finite, but are {p} and {q}")
        first_nodes = self._checked_starts(starts)
        nodes = np.empty((len(first_nodes), length + 1), np.int64)
        nodes[:, 0] = first_nodes
        edges = np.empty((len(nodes), length), np.int64) if with_edges else None
        if p != 1 or q != 1:
            self._biased(nodes, edges, p, q)
        elif draws == "pyg_lib" and self._every_step_takes_16_bits:
            self._uniform_by_remainders(nodes, edges)
        elif draws == "pyg_lib" and len(nodes) * length <= _PYG_LIB_MAX_SERIAL_STEPS and edges is None:
            self._uniform_in_order(nodes)
        else:
            self._uniform_by_fractions(nodes, edges)
        return Walks(
            torch.from_numpy(nodes).to(starts.device),
            None if edges is None else torch.from_numpy(edges).to(starts.device),
        )

    def prepare(self, p: float, q: float) -> None:
        """Does now what the first walk would do for the whole graph, so that forked workers inherit it."""
        _ = self._every_step_takes_16_bits if p == q == 1 else self._ordered_columns

    def _checked_starts(self, starts: Tensor) -> np.ndarray:
        copy = as_vector(starts, "start").astype(np.int64)
        outside = (copy < 0) | (copy >= self.num_nodes)
        if outside.any():
            walk = int(outside.argmax())
            raise GraphError(
                f"walk {walk} starts at node {copy[walk]}, but there are {self.num_nodes} nodes, "
                "numbered from 0; check the starts and num_nodes"
            )
        return copy

    @functools.cached_property
    def _every_step_takes_16_bits(self) -> bool:
        """pyg-lib's walks share one stream of bits. Only then is each walk's place in it known beforehand."""
        degrees = np.diff(self._pointers)
        is_dead_end = degrees == 0
        return degrees.max(initial=0) < 2**16 and not (is_dead_end.any() and is_dead_end[self._columns].any())

    @functools.cached_property
    def _ordered_columns(self) -> np.ndarray:
        """The columns, sorted within each row."""
        may_fall = np.zeros(len(self._columns) + 1, bool)
        may_fall[self._pointers] = True
        if (may_fall[1:-1] | (self._columns[1:] >= self._columns[:-1])).all():
            return self._columns
        rows = np.repeat(np.arange(self.num_nodes), np.diff(self._pointers))
        ordered = padded(len(self._columns), self._columns.dtype)
        ordered[:] = self._columns[np.lexsort((self._columns, rows))]
        return ordered

    def _uniform_by_fractions(self, nodes: np.ndarray, edges: np.ndarray | None) -> None:
        draws = as_array(torch.rand(len(nodes), nodes.shape[1] - 1, dtype=torch.float32, device="cpu"))
        try:
            self._run(walk_kernels.by_fractions, nodes, edges=edges, draws=draws)
        except CompileError:
            self._in_numpy(nodes, edges, lambda step, degrees: draws[:, step] * degrees.astype(np.float32))

    def _uniform_by_remainders(self, nodes: np.ndarray, edges: np.ndarray | None) -> None:
        moves = self._pointers[nodes[:, 0] + 1] > self._pointers[nodes[:, 0]]
        needed = moves.astype(np.int64) * (nodes.shape[1] - 1)
        offsets = np.cumsum(needed) - needed
        blocks = max(-(-int(needed.sum()) // UNITS_PER_BLOCK), min(len(nodes), 1))
        draws = _pyg_lib_draws(blocks)
        try:
            self._run(walk_kernels.by_remainders, nodes, edges=edges, draws=draws, offsets=offsets)
        except CompileError:
            self._in_numpy(nodes, edges, lambda step, count: draws.take(offsets + step, mode="clip") % count)

    def _uniform_in_order(self, nodes: np.ndarray) -> None:
        done = 0
        try:
            while done < nodes[:, 1:].size:
                draws = _pyg_lib_draws(1)
                done = run(walk_kernels.by_one_block, draws=draws, done=done, **self._arguments(nodes))[0]
        except CompileError:
            self._uniform_by_fractions(nodes, None)

    def _biased(self, nodes: np.ndarray, edges: np.ndarray | None, p: float, q: float) -> None:
        weights = min(p, 1.0, q) / np.array([p, 1.0, q], np.float64)
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        ordered = self._ordered_columns
        try:
            self._run(
                walk_kernels.by_rejection, nodes, edges=edges, seed=seed, weights=weights, ordered=ordered
            )
        except CompileError as error:
            raise CompileError(f"walks with p or q other than 1 need a compiled kernel: {error}") from error

    def _run(self, generator: Callable[..., None], nodes: np.ndarray, **more: Any) -> None:
        run(
            generator, threads=threads_if(nodes.size >= _MIN_PARALLEL_STEPS), **self._arguments(nodes), **more
        )

    def _arguments(self, nodes: np.ndarray) -> dict[str, Any]:
        graph = {"pointers": self._pointers, "columns": self._columns}
        return graph | {"nodes": nodes, "count": len(nodes), "length": nodes.shape[1] - 1}

    def _in_numpy(
        self, nodes: np.ndarray, edges: np.ndarray | None, choose: Callable[[int, np.ndarray], np.ndarray]
    ) -> None:
        for step in range(nodes.shape[1] - 1):
            first_edges = self._pointers[nodes[:, step]]
            degrees = self._pointers[nodes[:, step] + 1] - first_edges
            moves = degrees > 0
            chosen = first_edges + np.minimum(choose(step, degrees.clip(1)).astype(np.int64), degrees - 1)
            nodes[:, step + 1] = nodes[:, step]
            nodes[moves, step + 1] = self._columns[chosen[moves]]
            if edges is not None:
                edges[:, step] = np.where(moves, chosen, -1)


def _pyg_lib_draws(blocks: int) -> np.ndarray:
    """In the order of their use: each block's words from the last to the first, and low bits first."""
    words = draw_blocks(blocks).view(blocks, WORDS_PER_BLOCK)
    return as_array(words.flip(1)).reshape(-1).view(np.uint16)
