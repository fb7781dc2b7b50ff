"""Writes a program one statement at a time. It runs each on stock, to learn shapes and to drop what stock refuses."""

import itertools
import random
import re
import textwrap
from dataclasses import dataclass

import torch

from tests.fuzz.whole.prelude import Run

SETUP, STEP, ENDING = "setup", "step", "ending"
WIDTHS = (1, 3, 4, 8, 8, 16, 16, 17, 32)
# A name's letter says what it is: an input, a value computed from inputs, an index, a module, or a NumPy alias.
NAME = re.compile(r"\b[xvima]\d+\b")
TABLES = {
    "contiguous": "tensor({seed}, {rows}, {width})",
    "column-major": "tensor({seed}, {width}, {rows}).t()",
    "some columns": "tensor({seed}, {rows}, {width} + 3)[:, 2:-1]",
    "every other row": "tensor({seed}, 2 * {rows}, {width})[::2]",
    "part of a buffer": "tensor({seed}, 3, {rows}, {width})[1]",
    "one row": "tensor({seed}, 1, {width}).expand({rows}, {width})",
    "NumPy's": "torch.from_numpy(tensor({seed}, {rows}, {width}).numpy().copy())",
}
INDICES = (
    *["index({seed}, {bound}, {count})"] * 5,
    "index({seed}, {bound}, {count}).sort().values",
    "index({seed}, {bound}, 2, {count})[1]",
    "index({seed}, {bound}, {count}, 2)[:, 0]",
    "index({seed}, min({bound}, 2), {count})",
    "index({seed}, {bound}, {count}).int()",
    "torch.arange({count}) % {bound}",
    "torch.randint({bound}, ({count},))",
)


class Refused(Exception):
    """Stock raises on the statement, or the program has nothing that it could apply to."""


@dataclass(frozen=True)
class Program:
    statements: tuple[tuple[str, str], ...]  # each with its section
    steps: int
    dtype: torch.dtype

    def section(self, name):
        return "".join(f"{text}\n" for section, text in self.statements if section == name)

    def source(self):
        body = textwrap.indent(self.section(STEP) or "pass\n", "    ")
        return f"{self.section(SETUP)}for step in range({self.steps}):\n{body}{self.section(ENDING)}"


@dataclass(frozen=True)
class Term:
    """An expression for a tensor of [rows, width] or [batch, rows, width]."""

    text: str
    shape: torch.Size

    def __str__(self):
        return self.text

    @property
    def rows(self):
        return self.shape[-2]

    @property
    def width(self):
        return self.shape[-1]

    @property
    def dim(self):
        """The dimension of the rows."""
        return len(self.shape) - 2


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choice = self.random.choice
        self.serial = itertools.count(1)
        self.dtype = self.choice([torch.float32] * 3 + [torch.float64])
        self.autocasts = self.dtype == torch.float32 and self.chance(0.15)
        self.nodes = self.choice([6, 16, 33])
        self.edges = self.choice([0, 1, self.nodes, self.nodes, *[40, 90, 90, 300] * 4])
        self.width = self.choice(WIDTHS)
        self.edges_vary = self.edges >= 40 and self.chance(0.3)
        self.reads_in_part = self.chance(0.35)  # whether it is mostly layers, of which few rows are read
        self.statements = []
        self.bounds = {}  # of each index
        self.modules = {}  # by their constructor's text
        self.replay()
        if self.edges_vary:
            self.emit(f"edges = {self.edges} + 7 * step")

    @property
    def has_checkpoint(self):
        """A checkpoint must compute the same function again, so from then on no module may change."""
        return any("checkpoint(" in text for _, text in self.statements)

    def chance(self, probability):
        return self.random.random() < probability

    def replay(self):
        self.names = Run(self.dtype).names() | {"step": 0}
        for _, text in self.statements:
            exec(text, self.names)

    def emit(self, text, section=STEP):
        try:
            exec(text, self.names)
        except Exception as error:
            self.replay()  # since the statement may have done a part of its work
            raise Refused from error
        self.statements.append((section, text))

    def term(self, text):
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=self.autocasts):
                shape = eval(text, self.names).shape
        except Exception as error:
            raise Refused from error
        if len(shape) not in (2, 3) or not 0 < shape[-1] <= 200 or shape.numel() > 100_000:
            raise Refused
        return Term(text, shape)

    def define(self, letter, text, section=STEP):
        name = f"{letter}{next(self.serial)}"
        self.emit(f"{name} = {text}", section)
        return name

    def all(self, letters):
        return [name for name in self.names if NAME.fullmatch(name) and name[0] in letters]

    def pick(self, letters, fits=lambda value: True):
        """A name that the last statements use, more often than not. Their results are the likeliest to be pending."""
        recent = NAME.findall(" ".join(text for _, text in self.statements[-self.choice([1, 2, 4]) :]))
        names = [name for name in self.all(letters) if fits(self.names[name])]
        recent = [name for name in recent if name in names]
        if not names:
            raise Refused
        return self.choice(recent if recent and self.chance(0.8) else names)

    def latest(self):
        """The result that was computed last, or now and then another tensor."""
        assigned = re.findall(r"\b(v\d+) = ", " ".join(text for _, text in self.statements))
        live = [name for name in assigned if name in self.names]
        return self.term(live[-1] if live and self.chance(0.8) else self.pick("xv"))

    def size(self, count):
        return "edges" if self.edges_vary and count == self.edges else str(count)

    def _made(self, letter, template, is_new_each_step, **fields):
        is_new_each_step = is_new_each_step or "edges" in fields.values()
        seed = next(self.serial)
        text = template.format(seed=f"{seed} + 100 * step" if is_new_each_step else seed, **fields)
        section = STEP if is_new_each_step else SETUP
        name = self.define(letter, text, section)
        if self.chance(0.25):  # a write through this alias calls nothing of torch's
            self.emit(f"a{name[1:]} = {name}.detach().numpy()", section)
        return name

    def table(self, rows, width, batch=None):
        template = TABLES[self.choice([*["contiguous"] * 6, *TABLES])]
        if batch:
            template = f"tensor({{seed}}, {batch}, {{rows}}, {{width}})"
        template += ".requires_grad_()" * self.chance(0.65)
        return self.term(self._made("x", template, self.chance(0.1), rows=self.size(rows), width=width))

    def like(self, shape, any_width=False):
        """Another tensor of this shape, which is new if the program has none."""
        end = -1 if any_width else None
        names = [name for name in self.all("xv") if self.names[name].shape[:end] == shape[:end]]
        if names and self.chance(0.85):
            return self.term(self.choice(names))
        return self.table(shape[-2], shape[-1], *shape[:-2])

    def index(self, bound, count):
        """The name of `count` indices below `bound`."""
        known = [name for name in self.all("i") if self.bounds.get(name) == (bound, count)]
        if known and self.chance(0.7):
            return self.choice(known)
        fields = {"bound": self.size(bound), "count": self.size(count)}
        name = self._made("i", self.choice(INDICES), self.chance(0.5), **fields)
        self.bounds[name] = (bound, count)
        return name

    def module(self, constructor):
        if constructor not in self.modules or self.chance(0.7):
            self.modules[constructor] = self.define("m", f"module({next(self.serial)}, {constructor})", SETUP)
        return self.modules[constructor]
