"""What stands in for graphs and programs while `torch.compile` traces: a tensor and a string."""

import ast
import functools
from collections.abc import Callable
from typing import ParamSpec, cast

import torch

from edgefuse.ir.program import Program

P = ParamSpec("P")

_RECIPES: dict[str, Callable[..., Program]] = {}


def recipe(build: Callable[P, Program]) -> Callable[P, Program]:
    """For a function of literals that builds a program. It is cached; traced, it yields the text of its call."""
    name = build.__name__
    cached = _RECIPES[name] = functools.cache(build)

    def call(*args: P.args, **kwargs: P.kwargs) -> Program:
        return cast(Program, f"{name} {args!r}") if torch.compiler.is_compiling() else cached(*args)

    return call


@functools.cache
def program_of(text: str) -> Program:
    name, _, arguments = text.partition(" ")
    return _RECIPES[name](*ast.literal_eval(arguments))
