"""Our partitioner: multilevel recursive bisection, and then label propagation between all the parts.

Each round bisects all blocks together, so 15,000 parts take 14 rounds and no loop over blocks in Python.
"""

import math

import numpy as np

from edgefuse.graph.partitioning.coarsening import Blocks, coarsened, regrouped
from edgefuse.graph.partitioning.label_propagation import Matrix, propagated
from edgefuse.graph.partitioning.refinement import Bisection, refined

IMBALANCE = 0.03  # as METIS allows
_INITIAL_TRIES = 6  # of the coarsest level's bisection
_FINAL_ROUNDS = 4  # of label propagation


def by_bisection(adjacency: Matrix, node_weights: np.ndarray, parts: int) -> np.ndarray:
    """Each node's part. Raises CompileError."""
    share = node_weights.sum() / parts
    random = np.random.default_rng(0)
    lightest = min(math.ceil(share * (1 - IMBALANCE)), math.floor(share))
    heaviest = max(math.floor(share * (1 + IMBALANCE)), math.ceil(share))
    slack = IMBALANCE / math.ceil(math.log2(parts))
    # A block becomes `wanted` parts, numbered on from the label of its nodes.
    labels = np.zeros(len(node_weights), np.int64)
    nodes = np.arange(len(node_weights))
    wanted = np.array([parts])
    graph = Blocks(adjacency, node_weights, np.zeros(len(node_weights), np.int64), 1)
    while len(nodes):
        left = wanted // 2
        right = wanted - wanted // 2
        total = np.bincount(graph.block, graph.node_weights, graph.count)
        # Each side must be able to fill its parts. Uneven weights may rule that out, and then the target stands.
        target = total * left / wanted
        low = np.maximum.reduce([target * (1 - slack), left * lightest, total - right * heaviest])
        high = np.minimum.reduce([target * (1 + slack), left * heaviest, total - right * lightest])
        sides = _bisected(graph, np.floor(np.minimum(low, target)), np.ceil(np.maximum(high, target)), random)
        labels[nodes] += sides * left[graph.block]

        halves = 2 * graph.block + sides
        wanted = np.stack([left, right], 1).ravel()
        is_open = wanted > 1
        staying = np.flatnonzero(is_open[halves])
        staying = staying[np.argsort(halves[staying], kind="stable")]
        renamed = np.full(len(nodes), -1)
        renamed[staying] = np.arange(len(staying))
        nodes = nodes[staying]
        wanted = wanted[is_open]
        if len(nodes):
            graph = regrouped(graph, renamed, (np.cumsum(is_open) - 1)[halves[staying]], len(wanted))
    return propagated(adjacency, node_weights, labels, parts, heaviest, _FINAL_ROUNDS, lightest)


def _bisected(graph: Blocks, low: np.ndarray, high: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each node's side. Side 0 of each block weighs from `low` to `high`."""
    levels, merges = coarsened(graph)
    total = np.bincount(graph.block, graph.node_weights, graph.count)

    def refine(level: Blocks, sides: np.ndarray) -> Bisection:
        margin = 0 if level is graph else total // np.maximum(np.diff(level.starts), 1)  # one coarse node
        return refined(level, sides, low - margin, high + margin)

    coarsest = levels.pop()
    tries = [refine(coarsest, _one_node_per_block(coarsest, random)) for _ in range(_INITIAL_TRIES)]
    best = np.lexsort(([each.cuts for each in tries], [each.imbalances for each in tries]), axis=0)[0]
    sides = np.choose(best[coarsest.block], [each.sides for each in tries])
    while levels:
        sides = refine(levels.pop(), sides[merges.pop()]).sides
    return sides


def _one_node_per_block(graph: Blocks, random: np.random.Generator) -> np.ndarray:
    starts = graph.starts
    sides = np.ones(len(graph.node_weights), np.int32)
    is_filled = starts[:-1] < starts[1:]
    sides[random.integers(starts[:-1][is_filled], starts[1:][is_filled])] = 0
    return sides
