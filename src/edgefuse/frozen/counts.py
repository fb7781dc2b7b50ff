"""What a step does for each row and each edge, in units whose cost the calibration measures."""

from edgefuse.backends.cpu.dense import Panels
from edgefuse.frozen.calls import pass_count, run_length, schedule_of, task_of
from edgefuse.frozen.recipe import Recipe, Step
from edgefuse.ir.expressions import Apply, Expr, FeatureSum, walk
from edgefuse.jit.target import host

# Rough cycles for each. They share out the rows, which must not wait for a calibration.
UNITS = {
    "multiply-add": 0.55,  # of a vector, as all of these are
    "narrow multiply-add": 0.8,
    "product result": 3.0,
    "scan": 1.6,
    "feature found": 5.0,
    "picked multiply-add": 1.0,
    "map row": 3.0,
    "map operation": 0.7,
    "sparse row": 20.0,
    "sparse result": 2.0,
    "edge": 1.5,
    "edge operation": 0.7,
    "softmax row": 50.0,
    "softmax edge": 4.0,
    "softmax operation": 0.7,
    "dot product": 3.0,
}
_INSTRUCTIONS = {
    "div": 4,
    "sqrt": 5,
    "exp": 18,
    "expm1": 20,
    "sigmoid": 23,
    "tanh": 28,
    "log": 26,
    "log1p": 32,
    "if_less": 2,
    "if_equal": 2,
}


def _operations(vectors: int, *roots: Expr | None) -> float:
    """With one for each load."""
    nodes = {node for root in roots if root is not None for node in walk(root)}
    return sum(
        (_INSTRUCTIONS.get(node.op, 1) if isinstance(node, Apply) else 1)
        * (vectors if node.wide or isinstance(node, FeatureSum) else 0.5)
        for node in nodes
    )


def _dots(*roots: Expr) -> int:
    return len({node for root in roots for node in walk(root) if isinstance(node, FeatureSum)})


def of_step(recipe: Recipe, step: Step) -> tuple[dict[str, float], dict[str, float]]:
    """For each row, and for each edge."""
    lanes, program = host().vector_bytes // 4, step.program
    vectors = -(-step.width // lanes)
    if step.kind == "product":
        depth, width = sum(each.width for each in step.inputs[:-1]), step.inputs[-1].width
        vectors, found = -(-width // lanes), depth * step.density
        if step.density == 1:
            return {
                "multiply-add" if vectors > 1 else "narrow multiply-add": depth * vectors,
                "product result": vectors * -(-depth // run_length(width)),
            }, {}
        panels = Panels.of(host(), width, True)
        passes = 1 + (width - panels.last) // (panels.whole or 1)
        return {
            "scan": depth / lanes,
            "feature found": found,
            "picked multiply-add": found * max(vectors, 4 * passes),
            "product result": vectors,
            "sparse row": passes,
        }, {}
    if program is None:
        parts = len(step.inputs) * step.heads
        return {
            "map row": parts,
            "map operation": sum(each.width / 4 + each.width % 8 for each in step.inputs)
            + 8 * step.heads * (step.kind == "peak"),
        }, {}
    if step.kind == "map":
        each_head = {
            "map row": 1,
            "map operation": _operations(vectors, program.message) + vectors,
            "dot product": 2 * _dots(program.message),
        }
        return {unit: count * step.heads for unit, count in each_head.items()}, {}

    assert step.graph is not None
    task, schedule = task_of(recipe, step), schedule_of(recipe, step)
    passes = pass_count(task, schedule)
    tiles = -(-recipe.graphs[step.graph].num_sources // schedule.tile) if schedule.tile else 1
    a_row: dict[str, float] = {"sparse row": passes * tiles, "sparse result": vectors * step.heads * tiles}
    a_row["map operation"] = _operations(vectors, program.epilogue) * step.heads
    an_edge: dict[str, float] = {"edge": passes, "dot product": _dots(*program.on_edges) * step.heads}
    operations = _operations(vectors * step.heads, *program.on_edges) + 2 * vectors * step.heads * (
        program.reduce != "sum"
    )
    if program.score is None:
        return a_row, an_edge | {"edge operation": operations}
    scores = passes + step.heads / 2
    return a_row | {"softmax row": passes + vectors * step.heads / 8}, an_edge | {
        "softmax edge": scores,
        "softmax operation": operations,
    }


def cycles(recipe: Recipe, step: Step) -> tuple[tuple[int, float], tuple[int, float]]:
    """Its rows with the cycles of each, and the same for its edges."""
    a_row, an_edge = (
        sum(UNITS[unit] * count for unit, count in each.items()) for each in of_step(recipe, step)
    )
    return (recipe.rows_of(step), a_row), (
        0 if step.graph is None else recipe.graphs[step.graph].num_edges,
        an_edge,
    )
