"""Tells an import that a program needs from one that it can do without, by reading its source.

A program with a fallback for a missing package must keep taking that fallback, or its results could change.
"""

import ast
import functools
import itertools
import linecache
import sys
from collections.abc import Iterator

from edgefuse.core.call_sites import CallSite, call_stack

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_CATCH_ALLS = {"Exception", "BaseException"}
_EXITS = {"exit", "quit", "_exit"}


def is_optional() -> bool:
    """Whether the program only asks if the package exists, or would carry on if the import failed.

    An import finder calls this. The search follows modules that import each other, and then the calls
    that led there. In those only a handler that names ImportError counts: a catch-all is some framework's main loop.
    """
    # Skip the finder, and any other finder that passed the question on to it.
    stack = list(itertools.dropwhile(lambda site: site.code.co_name != "_find_spec", call_stack()))
    if not stack:
        return True  # the program asked the finder directly
    is_import_chain = True
    is_importing = False
    for site in stack:
        if site.module.partition(".")[0] in ("importlib", "_frozen_importlib"):
            is_importing = is_importing or site.code.co_name == "_find_and_load"
        elif not is_importing:
            return True  # `importlib.util.find_spec` or the like
        else:
            for handler in _handlers(site, with_catch_alls=is_import_chain):
                if not _gives_up(handler):
                    return True
                if isinstance(handler[-1], ast.Raise) and handler[-1].exc is not None and not is_import_chain:
                    return False  # another error goes on from here
            is_import_chain = is_import_chain and site.code.co_name == "<module>"
    return False


@functools.cache
def only_requires(filename: str, flag: str) -> bool:
    """Whether that file reads the flag, and only to stop if it is off, as in `if not flag: quit()` or `assert flag`."""
    nodes = list(ast.walk(_parsed(filename)))
    required = []
    for node in nodes:
        if isinstance(node, ast.Assert):
            required += _operands(node.test, negated=False)
        elif isinstance(node, ast.If) and _gives_up(node.body):
            required += _operands(node.test, negated=True)
    uses = [node for node in nodes if flag in (getattr(node, "id", None), getattr(node, "attr", None))]
    return bool(uses) and all(use in required for use in uses)


def _operands(test: ast.expr, negated: bool) -> list[ast.expr]:
    """Those of `and`, `or` and `not` in `test` that stand under an odd number of `not`s, or under an even one."""
    if isinstance(test, ast.BoolOp):
        return [operand for value in test.values for operand in _operands(value, negated)]
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _operands(test.operand, not negated)
    return [] if negated else [test]


def _parsed(filename: str, module: str = "") -> ast.Module:
    """Empty if there is no source to read. The module's loader supplies a source that is in an archive."""
    module_globals = getattr(sys.modules.get(module), "__dict__", None)
    try:
        return ast.parse("".join(linecache.getlines(filename, module_globals)))
    except (SyntaxError, ValueError):
        return ast.parse("")


def _handlers(site: CallSite, with_catch_alls: bool) -> Iterator[list[ast.stmt]]:
    """The code that would handle an ImportError at that line, innermost first."""
    names_the_error = not _IMPORT_ERRORS.isdisjoint(site.code.co_names)
    if not site.code.co_exceptiontable or not (with_catch_alls or names_the_error):
        return
    errors = _IMPORT_ERRORS | _CATCH_ALLS if with_catch_alls else _IMPORT_ERRORS
    tree = _parsed(site.file, site.module)
    if not tree.body and names_the_error:
        yield []  # there is no source to read, as under `python -c`
    is_function = site.code.co_name != "<module>"
    blocks = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With)
        and node.body[0].lineno <= site.line <= (node.body[-1].end_lineno or 0)
        and (not is_function or node.lineno >= site.code.co_firstlineno)
    ]
    for block in reversed(blocks):
        if isinstance(block, ast.With):
            names = {name for item in block.items for name in _names(item.context_expr)}
            if "suppress" in names and names & errors:
                yield []
            continue
        for handler in block.handlers:
            if (_names(handler.type) if handler.type else _CATCH_ALLS) & errors:
                yield handler.body
                break


def _names(expression: ast.expr) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(expression)}


def _gives_up(handler: list[ast.stmt]) -> bool:
    """Whether it ends by raising or exiting, as one does that only says what to install."""
    last = handler[-1] if handler else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return bool(_names(last.value.func) & _EXITS)
    return isinstance(last, ast.Raise)
