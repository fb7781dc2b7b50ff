"""Reverse-mode derivatives. The gradient of a program is again a program, so any order can be taken."""

import functools

from edgefuse.ir.elementwise import OPS, exp
from edgefuse.ir.expressions import (
    ONE,
    ZERO,
    Apply,
    Const,
    Domain,
    Expr,
    FeatureSum,
    Input,
    Round,
    Total,
    if_equal,
    walk,
)
from edgefuse.ir.program import PEAK, Program


def operand_gradients(expr: Expr, gradient: Expr) -> tuple[Expr | None, ...]:
    if not isinstance(expr, Apply):
        return (gradient,)
    rule = OPS[expr.op].gradient
    assert rule is not None  # `elementwise.call` expands the ops that have none
    found = rule(gradient, *expr.operands)
    return found if isinstance(found, tuple) else (found,)


def adjoints(root: Expr, seed: Expr) -> dict[Expr, Expr]:
    """The gradient of each subexpression of `root`, given that of `root` itself."""
    found = {root: seed}
    for node in reversed(walk(root)):
        if node not in found or not node.operands:
            continue
        shares = operand_gradients(node, found[node])
        for operand, share in zip(node.operands, shares, strict=True):
            if share is None:
                continue
            if node.wide and not operand.wide:  # it was broadcast
                share = FeatureSum(_widened(share, node))
            found[operand] = found[operand] + share if operand in found else share
    return found


def _widened(expr: Expr, like: Expr) -> Expr:
    """`expr` once for each feature of `like`."""
    return expr if expr.wide or not like.wide else if_equal(like, like, expr, expr)


@functools.cache
def extra(program: Program, role: str) -> Input:
    """A further input shaped like the program's result, under a name that the program does not use."""
    while any(read.name == role for read in program.inputs):
        role += "_"
    return Input(role, program.domain, program.wide)


def _gradient(program: Program, seed: Expr, read: Input) -> Program | None:
    return _at_input(program, adjoints(program.message, seed).get(read), read)


def _at_input(program: Program, message: Expr | None, read: Input) -> Program | None:
    if message is None:
        return None
    domain = (
        Domain.TARGET if read.domain is Domain.SHARED else read.domain
    )  # the caller sums a shared one's rows
    name = f"{program.name}, gradient of {_short_name(read)}"
    return Program(name, _widened(message, read), domain)


@functools.cache
def epilogue_gradient(program: Program, leaf: Expr) -> Expr | None:
    """The gradient that reaches `leaf` through the epilogue, as an expression on one node."""
    return adjoints(program.epilogue or Total(program.wide), extra(program, "gradient")).get(leaf)


@functools.cache
def needs_total(program: Program, wanted: tuple[Input, ...]) -> bool:
    """Whether the gradient of one of these inputs reads the total before the epilogue, which no kernel stores."""
    total = Total(program.wide)
    gradients = (epilogue_gradient(program, leaf) for leaf in (total, *wanted))
    return bool(wanted) and total in walk(*filter(None, gradients))


@functools.cache
def sum_gradient(program: Program, read: Input) -> Program | None:
    """The gradient of an input of a summed or kept message. It reads `extra(program, "gradient")`."""
    seed = epilogue_gradient(program, Total(program.wide))
    return None if seed is None else _gradient(program, seed, read)


SHARE = Input("share", Domain.TARGET, wide=False)
COMMON = Input("common gradient", Domain.TARGET, wide=False)


@functools.cache
def softmax_gradient(program: Program, read: Input) -> Program | None:
    """The gradient of an input of a softmax-weighted sum, with each edge's weight computed again.

    `SHARE` is 1 / mass. `COMMON` is the gradient of log(mass), which all of a node's scores get by their weights.
    """
    assert program.score is not None
    weight = exp(program.score - PEAK) * SHARE
    gradient = extra(program, "gradient")
    of_score = weight * (FeatureSum(gradient * program.message) + COMMON)
    paths = (adjoints(program.message, weight * gradient), adjoints(program.score, of_score))
    parts = [path[read] for path in paths if read in path]
    return _at_input(program, functools.reduce(Expr.__add__, parts) if parts else None, read)


def _if_extreme(program: Program, dtype: str, then: Expr, otherwise: Expr) -> Expr:
    """Tells the edges that gave a max or min. They are compared as the result was stored."""
    message = program.message
    if dtype != "float64":
        message = Round(message, dtype)
    return if_equal(message, extra(program, "result"), then, otherwise)


@functools.cache
def winners(program: Program, dtype: str) -> Program:
    """Keeps a 1 on each edge that gave a max or min. It reads `extra(program, "result")`."""
    return Program(f"{program.name}, winners", _if_extreme(program, dtype, ONE, ZERO), Domain.EDGE)


@functools.cache
def tie_count(program: Program, dtype: str) -> Program:
    """How many edges share each max or min. It reads `extra(program, "result")`."""
    return Program(f"{program.name}, ties", _if_extreme(program, dtype, ONE, ZERO), program.domain)


@functools.cache
def shared_gradient(program: Program, dtype: str, read: Input) -> Program | None:
    """Gives every tied edge the gradient, which the caller has divided by `tie_count`."""
    # A product and not a choice, so that a NaN result has a NaN gradient, as in torch.
    return _gradient(program, _if_extreme(program, dtype, ONE, ZERO) * extra(program, "gradient"), read)


RANK = Input("rank", Domain.EDGE, wide=False)


@functools.cache
def first_rank(program: Program, dtype: str) -> Program:
    """The lowest `RANK` among the edges that share each max or min."""
    message = _if_extreme(program, dtype, RANK, Const(float("inf")))
    return Program(f"{program.name}, first tie", message, program.domain, "min")


@functools.cache
def first_gradient(program: Program, read: Input) -> Program | None:
    """Gives the gradient to one edge: `extra(program, "first")` holds the result of `first_rank`."""
    return _gradient(program, if_equal(RANK, extra(program, "first"), extra(program, "gradient"), ZERO), read)


@functools.cache
def together(first: Program, others: tuple[Program, ...], inputs: tuple[Input, ...]) -> Program:
    """The gradients of `inputs` that are summed to one end, as one program that computes once what they share."""
    name = " and ".join([first.name, *map(_short_name, inputs[1:])])
    return Program(name, first.message, first.domain, also=tuple(program.message for program in others))


def _short_name(read: Input) -> str:
    return read.name.removeprefix("of ")
