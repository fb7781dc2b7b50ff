"""Reverse-mode derivatives. The gradient of a program is again a program, so any order can be taken."""

import functools
from collections.abc import Callable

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
    call,
    if_equal,
    if_less,
    walk,
)
from edgefuse.ir.program import PEAK, Program

# op -> (gradient of the result, *operands) -> gradient of each operand, None where there is none
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, a, b: (g, g),
    "sub": lambda g, a, b: (g, -g),
    "mul": lambda g, a, b: (g * b, g * a),
    # A reciprocal is one scalar division an edge, where g / b would divide every feature.
    "div": lambda g, a, b: (g * (ONE / b), -g * (a / b) / b),
    "neg": lambda g, a: (-g,),
    "abs": lambda g, a: (if_less(a, ZERO, -g, if_less(ZERO, a, g, ZERO)),),
    "sqrt": lambda g, a: (g * (Const(0.5) / call("sqrt", a)),),
    "exp": lambda g, a: (g * call("exp", a),),
    "expm1": lambda g, a: (g * call("exp", a),),
    "log": lambda g, a: (g / a,),
    "log1p": lambda g, a: (g / (ONE + a),),
    "tanh": lambda g, a: (g * (ONE - call("tanh", a) * call("tanh", a)),),
    "sigmoid": lambda g, a: (g * (call("sigmoid", a) * (ONE - call("sigmoid", a))),),
    "if_less": lambda g, a, b, *_: (None, None, if_less(a, b, g, ZERO), if_less(a, b, ZERO, g)),
    "if_equal": lambda g, a, b, *_: (None, None, if_equal(a, b, g, ZERO), if_equal(a, b, ZERO, g)),
}


def adjoints(root: Expr, seed: Expr) -> dict[Expr, Expr]:
    """The gradient of each subexpression of `root`, given that of `root` itself."""
    found = {root: seed}
    for node in reversed(list(walk(root))):
        if node not in found or not node.operands:
            continue
        shares = _RULES[node.op](found[node], *node.operands) if isinstance(node, Apply) else (found[node],)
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


def extra(program: Program, role: str) -> Input:
    """A further input shaped like the program's result, under a name that the program does not use."""
    while any(read.name == role for read in program.inputs):
        role += "_"
    return Input(role, program.domain, program.wide)


def _gradient(program: Program, seed: Expr, read: Input) -> Program | None:
    return _placed(program, adjoints(program.message, seed).get(read), read)


def _placed(program: Program, message: Expr | None, read: Input) -> Program | None:
    if message is None:
        return None
    domain = (
        Domain.TARGET if read.domain is Domain.SHARED else read.domain
    )  # the caller sums a shared one's rows
    name = f"{program.name}, gradient of {read.name.removeprefix('of ')}"
    return Program(name, _widened(message, read), domain)


@functools.cache
def epilogue_gradient(program: Program, leaf: Expr) -> Expr | None:
    """The gradient that reaches `leaf` through the finish, as an expression on one node."""
    gradient = adjoints(program.epilogue or Total(program.wide), extra(program, "gradient")).get(leaf)
    if gradient is not None and Total(program.wide) in walk(gradient):
        raise NotImplementedError(f"the gradient of {leaf} needs the total before {program.epilogue}")
    return gradient


@functools.cache
def sum_gradient(program: Program, read: Input) -> Program | None:
    """The gradient of an input of a summed or kept message. It reads `extra(program, "gradient")`."""
    seed = epilogue_gradient(program, Total(program.wide))
    return None if seed is None else _gradient(program, seed, read)


SHARE, COMMON = (Input(name, Domain.TARGET, wide=False) for name in ("share", "common gradient"))


@functools.cache
def softmax_gradient(program: Program, read: Input) -> Program | None:
    """The gradient of an input of a softmax-weighted sum, with each edge's weight computed again.

    `SHARE` is 1 / mass. `COMMON` is the gradient of log(mass), which all of a node's scores get by their weights.
    """
    assert program.score is not None
    weight, gradient = call("exp", program.score - PEAK) * SHARE, extra(program, "gradient")
    of_score = weight * (FeatureSum(gradient * program.message) + COMMON)
    routes = (adjoints(program.message, weight * gradient), adjoints(program.score, of_score))
    parts = [route[read] for route in routes if read in route]
    return _placed(program, functools.reduce(Expr.__add__, parts) if parts else None, read)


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
def together(first: Program, *others: Program) -> Program:
    """Gradients that are summed to the same end, as one program that computes once what they share."""
    names = [program.name.rpartition("gradient of ")[2] for program in others]
    also = tuple(program.message for program in others)
    return Program(" and ".join([first.name, *names]), first.message, first.domain, also=also)
