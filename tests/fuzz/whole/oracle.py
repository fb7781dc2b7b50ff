"""Runs the text of a program on stock and under the patch, and compares all that it passes to `see`."""

import contextlib
import itertools
import math
import traceback
from unittest import mock

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

import edgefuse
from edgefuse.frontend.lazy.demand import Demand
from edgefuse.pyg import dense_modules
from tests.fuzz.programs import NUDGES, TOLERANCES
from tests.fuzz.whole.prelude import Run, Seen, saving_copies
from tests.support import stages_at_any_size

AUTOCAST_TOLERANCE = 2e-2
MARGIN = 4  # how much further than stock's other answers ours may be from its first
_FILE = "<program>"
_FALSE_GRADIENT = "stock's gradient is false"
_NOTHING = Seen("nothing")


class StockRaises(Exception):
    pass


def _observe(code, run, context=contextlib.nullcontext, **replacements):
    with context():
        exec(code, run.names() | replacements)
    return {(line, at): each for line, seen in run.seen.items() for at, each in enumerate(seen)}


def _distance(one, other):
    if one.kind != other.kind:
        return math.inf
    if one.values is None:
        return 0.0
    same = (one.values == other.values) | (np.isnan(one.values) & np.isnan(other.values))
    gaps = np.subtract(one.values, other.values, where=~same, out=np.zeros(same.shape))
    return math.inf if np.isnan(gaps).any() else float(np.abs(gaps).max(initial=0))


def _scale(seen):
    """The size that a tolerance is a share of. Integers have to be exact."""
    if seen.values is None or (seen.dtype and not seen.dtype.is_floating_point):
        return 0.0
    return float(np.abs(seen.values[np.isfinite(seen.values)]).max(initial=1))


def _without_recomputing(function, *arguments, use_reentrant):
    """The reentrant checkpoint stays, since it also changes which tensors get a gradient."""
    return checkpoint(function, *arguments, use_reentrant=True) if use_reentrant else function(*arguments)


def _other_answers(code, dtype, spread):
    """Stock's answers where it has more than one, each with the reason.

    Torch misses a write through NumPy or `.data` to a tensor that backward needs, and its gradient is then false.
    Ours may be the true one, which stock gives if it saves copies, or be false in fewer places.
    """
    direct = {
        "checkpoint": _without_recomputing,
        "in_threads": lambda function, count=1: [function() for _ in range(count)],
    }
    attempts = [
        ("within stock's rounding", Run(torch.float64), contextlib.nullcontext, {}),
        (_FALSE_GRADIENT, Run(dtype), saving_copies, direct),
    ]
    for nudge in range(1, NUDGES + 1):
        attempts.append(("stock is unstable", Run(dtype, nudge, spread), contextlib.nullcontext, {}))
    for reason, run, context, replacements in attempts:
        try:
            answer = _observe(code, run, context, **replacements)
        except Exception:
            continue  # as when a nudge changes the rows that a mask selects
        yield reason, answer


def _words(ours, stock):
    if (ours.kind, ours.dtype) != (stock.kind, stock.dtype):
        return f"sees {ours.kind} ({ours.dtype}), where stock sees {stock.kind} ({stock.dtype})"
    return f"is off by {_distance(ours, stock):.3g} in {_scale(stock):.3g}"


def check(source, dtype, patch=edgefuse.patch):
    """Raises AssertionError on a difference. Otherwise says how the program ran."""
    code = compile(source, _FILE, "exec")
    lines = ["", *(line.strip() for line in source.splitlines())]
    try:
        stock = _observe(code, Run(dtype))
    except Exception as error:
        raise StockRaises from error
    edgefuse.report(reset=True)
    try:
        # Every other program defers its layers at once, since few have the steps that it takes to begin.
        deferring = mock.patch.object(Demand, "begin_call", lambda _: True)
        replaying = mock.patch.object(dense_modules, "replaying_pays", lambda *_: True)
        with stages_at_any_size(), replaying, deferring if len(source) % 2 else contextlib.nullcontext():
            ours = _observe(code, Run(dtype), patch)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _FILE]
        place = lines[frames[0].lineno] if frames else "patch()"
        raise AssertionError(f"`{place}` raises {error!r}") from error
    outcome = "fused" if any(layer.accelerated for layer in edgefuse.report().layers) else "not fused"

    is_narrow = "autocast" in source and dtype == torch.float32
    tolerance = AUTOCAST_TOLERANCE if is_narrow else TOLERANCES[dtype]
    excess = {}
    for key in dict.fromkeys(itertools.chain(stock, ours)):
        mine = ours.get(key, _NOTHING)
        theirs = stock.get(key, _NOTHING)
        assert mine.kind != theirs.kind or mine.dtype == theirs.dtype, (
            f"`{lines[key[0]]}` {_words(mine, theirs)}"
        )
        if (gap := _distance(mine, theirs) - tolerance * _scale(theirs)) > 0:
            excess[key] = gap
    if not excess:
        return outcome

    spread = torch.finfo(torch.bfloat16).eps if is_narrow else 8 * torch.finfo(dtype).eps
    for reason, answer in _other_answers(code, dtype, spread):
        doubts = {key: _distance(answer.get(key, _NOTHING), theirs) for key, theirs in stock.items()}
        # One line shows all gradients of a module. If stock's are false, ours may be false for others of them.
        false_lines = {key[0] for key, doubt in doubts.items() if doubt > tolerance * _scale(stock[key])}
        for key, gap in list(excess.items()):
            is_false = reason == _FALSE_GRADIENT and key[0] in false_lines
            if is_false or gap <= MARGIN * doubts.get(key, _distance(answer.get(key, _NOTHING), _NOTHING)):
                del excess[key]
        if not excess:
            return reason
    key = next(iter(excess))
    raise AssertionError(f"`{lines[key[0]]}` {_words(ours.get(key, _NOTHING), stock.get(key, _NOTHING))}")
