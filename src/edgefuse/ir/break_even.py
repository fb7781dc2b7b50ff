"""The part of the cost model that says from which size our kernels beat stock. Its rules read only shapes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class BreakEven:
    """Stock takes about `rows * (width + row_overhead)` steps. Below `min_steps`, that beats our fixed costs."""

    row_overhead: int
    min_steps: int
    gpu_factor: float = 1  # on a GPU it breaks even at so many times fewer steps than a plain sum

    def steps(self, rows: int, width: int) -> int:
        return rows * (width + self.row_overhead)

    def steps_on_gpu(self, rows: int, width: int) -> float:
        return rows * (width + _ROW_OVERHEAD_ON_GPU) * self.gpu_factor


@dataclass(frozen=True)
class SizeRange:
    """Where a layer's replayed stages beat stock, and also the kernels that walk a prepared graph."""

    least: BreakEven  # in edges
    max_nodes: float = math.inf
    max_edges_a_node: float = math.inf

    def share_of_least(self, nodes: int, edges: int, width: int) -> float:
        """Its steps over the least that pay, or 0 for a graph that is out of range at any width."""
        fits = 2 <= nodes <= self.max_nodes and MIN_STAGED_EDGES <= edges <= self.max_edges_a_node * nodes
        return self.least.steps(edges, width) / self.least.min_steps if fits else 0


MIN_STAGED_EDGES = 512  # with fewer, compiling is not repaid

# For a layer the rows are edges, and the fixed cost is that of a graph that is new at each step.
NORMALISED_SUM = BreakEven(160, 1_600_000, 1.4)
MANY_HOPS = BreakEven(96, 600_000, 4)  # of normalised sums, which share that cost
PLAIN_SUM = BreakEven(8, 2_000_000)
ATTENTION = BreakEven(160, 1_350_000, 1.8)
ANY_MESSAGE = BreakEven(32, 2_500_000, 0.45)
EDGE_MATRICES = BreakEven(16, 4_000_000)  # whose elements are the width
PROJECTED_MESSAGE = BreakEven(32, 750_000, 0.45)  # of a layer that only its wide input took past that limit
# For replayed stages it is the Python around each.
STAGED_SUM = SizeRange(BreakEven(16, 1_000_000), max_nodes=1 << 16, max_edges_a_node=8)
STAGED_FILTERS = SizeRange(BreakEven(16, 400_000))
STAGED_TOWERS = SizeRange(BreakEven(16, 100_000))
# Where our products outrun torch's, so many multiply-adds pay for it too. They are counted from this share of a limit.
MIN_STAGED_MULTIPLY_ADDS = 48_000_000
MIN_SHARE_FOR_PRODUCTS = 0.15
MAX_STAGED_WEIGHT_ELEMENTS = 1 << 18  # a larger weight does not stay in cache beside a block of rows
_MIN_ROWS_TO_REPAY_PACKING = 8192  # of a module's weights, where torch's products are as fast as ours
# For a stage it is the Python behind each lazy op.
STAGE = BreakEven(0, 1 << 19)
STAGE_AFTER_GATHER = BreakEven(16, 1 << 19)  # from a lazy tensor, or along a layer's edges
STAGE_FROM_TABLE = BreakEven(16, 1 << 21)  # a real one, which must be copied and the index checked
# A layer's result is stored already, and while it stays in cache torch's ops on it are the faster.
STAGE_AFTER_LAYER = BreakEven(0, 1 << 21)
# So many edges count as one more row, since only a lazy result can spare the rows that nothing reads.
EDGES_A_ROW_OF_RESULT = 256

# On a GPU too the fixed cost is that of a new graph, and most of it is Python. These were measured on an H200.
MIN_STEPS_ON_GPU = 220_000_000
_ROW_OVERHEAD_ON_GPU = 64

MULTIPLY_ADDS_AN_EDGE_FEATURE = 8  # that take about as long
_FEATURES_A_CUT_EDGE = 128  # that take as long to sum as cutting out and transposing the edge
MAX_SHARE_OF_ROWS = 0.6  # up to which it pays to pick rows out, and to compute only those


def replaying_pays(rows: int, weights: list[tuple[int, int]], outruns_torch: bool) -> bool:
    """For a module whose products have these outputs and inputs. It spares their results, or has faster products."""
    sizes = [outputs * inputs for outputs, inputs in weights]
    if max(sizes) > MAX_STAGED_WEIGHT_ELEMENTS:
        return False
    results = STAGE_AFTER_LAYER.steps(rows, sum(outputs for outputs, _ in weights))
    spares_memory = rows >= _MIN_ROWS_TO_REPAY_PACKING and results >= STAGE_AFTER_LAYER.min_steps
    return spares_memory or (outruns_torch and rows * sum(sizes) >= MIN_STAGED_MULTIPLY_ADDS)


def encoding_lazily_pays(weights: list[tuple[int, int]]) -> bool:
    """For a module on edge features. Backward repeats its products, so their results must be wider than its input."""
    stay_in_cache = all(outputs * inputs <= MAX_STAGED_WEIGHT_ELEMENTS for outputs, inputs in weights)
    return stay_in_cache and sum(outputs for outputs, _ in weights) >= 2 * weights[0][1]


def skipping_zeros_pays(density: float, widths: list[int], multiplier_bytes: int) -> bool:
    """For the products of one input with weights of these widths, by measured cycles for each of its elements."""
    waited = sum(max(width, 32) for width in widths)  # fewer than 32 sums wait for their own additions
    skipping = 1 + waited / 53 + density * (3 + waited / 13)
    dense = 0.4 + 0.7 * sum(widths) * 4 / max(multiplier_bytes, 32)  # narrower vectors slow both alike
    return bool(skipping < dense)


def moving_mixture_pays(edges: int, targets: int, matrices: int, outputs: int) -> bool:
    """Whether a sum for each of so many matrices on each node takes no more time and memory than each edge's own."""
    return targets <= edges and targets * matrices <= 2 * edges * outputs


def layer_steps(edges: int, targets: int, width: int, edges_cut: int = 0) -> int:
    """The multiply-adds that would take as long as a layer's sum and product, and as cutting edges out of a graph."""
    on_edges = edges * width + edges_cut * _FEATURES_A_CUT_EDGE
    return on_edges * MULTIPLY_ADDS_AN_EDGE_FEATURE + targets * width * width
