"""Compares the program of a seed with stock, and cuts one that differs down to the statements that matter."""

import dataclasses

import edgefuse
from edgefuse.core import settings
from tests.fuzz.whole.generator import generate
from tests.fuzz.whole.oracle import StockRaises, check

SCRIPT = '''\
# Program {seed}: {difference}
# Run this from the repository's root, with EDGEFUSE_BACKEND={backend}.
import torch
from tests.fuzz.whole.oracle import check

check("""
{source}""", {dtype})
'''


def _difference(program, patch):
    try:
        check(program.source(), program.dtype, patch)
    except AssertionError as error:
        return str(error)
    except StockRaises:
        pass
    return None


def shrink(program, patch):
    for steps in range(1, program.steps):
        if _difference(shorter := dataclasses.replace(program, steps=steps), patch):
            program = shorter
            break
    before = None
    while program != before:
        before = program
        for at in reversed(range(len(program.statements))):
            statements = program.statements[:at] + program.statements[at + 1 :]
            if _difference(shorter := dataclasses.replace(program, statements=statements), patch):
                program = shorter
    return program


def compare(seed, patch=edgefuse.patch):
    """Says how the program ran. On a difference it raises AssertionError, whose text is a script that shows it."""
    try:
        program = generate(seed)
    except (IndexError, RuntimeError):
        # A shape followed from a random draw, which came out otherwise in a replay.
        return "stock raises"
    try:
        return check(program.source(), program.dtype, patch)
    except StockRaises:
        return "stock raises"
    except AssertionError as error:
        program = shrink(program, patch)
        difference = (_difference(program, patch) or f"{error}, but not on every run").splitlines()[0]
        fields = {"source": program.source(), "dtype": program.dtype, "backend": settings.backend()}
        raise AssertionError(SCRIPT.format(seed=seed, difference=difference, **fields)) from error
