"""Measures how each typical layer runs, for `test_catalogue.py`.

`python -m tests.pyg.layers_page` rewrites the tables in docs/layers.md, and the counts there and in the README.
"""

import copy
import enum
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import edgefuse
from edgefuse.core.report import Report
from edgefuse.core.trees import map_tensors
from edgefuse.frontend.lazy import deferral
from tests.pyg.catalogue import path_taken
from tests.pyg.typical_layers import EDGES, RELATIONS, SETUPS, Model
from tests.support import LargestTensor, stages_at_any_size

README = Path(__file__).parents[2] / "README.md"
PAGE = README.parent / "docs/layers.md"

MIN_EDGE_ROWS = EDGES // RELATIONS  # a layer may work on one relation at a time
MIN_FEATURES = 16  # a narrower tensor holds a value for each head, or a position


class Section(enum.Enum):
    WHOLLY = "Fused wholly"
    IN_PART = "Fused in part"
    NOT = "Not fused"


def storages(tree):
    """By storage and not by schema, since below autograd an op such as `to` may give either a view or a copy."""
    tensors = (each for each in tree_leaves(tree) if type(each) in (torch.Tensor, torch.nn.Parameter))
    return {
        each: each.untyped_storage() for each in tensors if each.layout is torch.strided and not each.is_meta
    }


class EdgeTensors(LargestTensor):
    """Records the edges-by-features tensors that torch allocates."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.total_elements = 0
        self.max_width = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = super().__torch_dispatch__(op, types, args, kwargs)
        given = list(storages((args, kwargs)).values())
        for tensor, storage in storages(out).items():
            if not any(storage is other for other in given):
                self._record(tensor)
        return out

    def _record(self, tensor):
        rows = min(max(tensor.shape, default=0), EDGES)
        if rows >= MIN_EDGE_ROWS and tensor.numel() >= rows * MIN_FEATURES:
            self.total_elements += tensor.numel()
            self.max_width = max(self.max_width, tensor.numel() // rows)


@dataclass(frozen=True)
class Run:
    tensors: list[torch.Tensor]  # the output, the gradients and the next random draw
    edge_tensors: EdgeTensors
    report: Report


def run(model):
    tensors = []
    edge_tensors = EdgeTensors(pytest.MonkeyPatch())
    model = copy.deepcopy(model)
    edgefuse.report(reset=True)

    def forward_and_backward():
        torch.manual_seed(1)
        out = model()
        seed = (
            torch.arange(out.numel()).sin().view(out.shape)
        )  # the sine of a large `out` would amplify rounding
        gradients = torch.autograd.grad(out, list(model.parameters()), seed, allow_unused=True)
        tensors.extend([out, *gradients, torch.rand(1)])

    edge_tensors.during(forward_and_backward)
    return Run(tensors, edge_tensors, edgefuse.report())


def run_both(setup, dtype=torch.float32):
    """Stock's run and ours, in training mode. Stages take the small graph as they would a large one."""
    torch.manual_seed(0)
    model = Model(setup).to(dtype)
    model.data = map_tensors(lambda each: each.to(dtype) if each.is_floating_point() else each, model.data)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        unwatched = mock.patch.object(
            deferral, "obstacle", str
        )  # or the mode that counts would keep tensors real
        with edgefuse.patch(), stages_at_any_size(), unwatched:
            ours = run(model)
        return run(model), ours
    finally:
        torch.set_default_dtype(default)


def causes(report):
    """The ops that materialised a lazy tensor, without their lines and widths."""
    texts = (text for layer in report.layers for text in layer.made_real)
    ops = {re.split(r" at | in \w+Backward|, width", text)[0] for text in texts}
    return ", ".join(sorted(re.sub(r"aten\._?(\w+)\.\w+", r"`\1`", op) for op in ops))


def share_in_words(share):
    for limit, words in ((0.25, "under a quarter"), (0.5, "under half"), (1, "over half")):
        if share < limit:
            return words
    return "as much or more"


def describe(setup, stock, ours):
    """The layer's section of the page, and its row there."""
    path = path_taken(ours.report)
    if path == "stock":
        section = Section.NOT
        fallbacks = [reason for layer in ours.report.layers for reason in layer.fallbacks]
        cells = [causes(ours.report) or ", ".join(fallbacks) or "it passes no messages"]
    elif ours.edge_tensors.total_elements:
        section = Section.IN_PART
        share = ours.edge_tensors.total_elements / stock.edge_tensors.total_elements
        cells = [path, str(ours.edge_tensors.max_width), share_in_words(share), causes(ours.report)]
    else:
        section = Section.WHOLLY
        cells = [path]
    return section, "| " + " | ".join([f"`{setup.layer}`", *cells]) + " |"


def table_pattern(section):
    """Matches a section up to the head of its table, and then the rows."""
    return re.compile(rf"(^## {section.value}\n(?s:.*?)^\|---.*\n)((?:\|.*\n)*)", re.MULTILINE)


def rows_on_page():
    text = PAGE.read_text(encoding="utf-8")
    return {section: table_pattern(section).search(text)[2].splitlines() for section in Section}


def summary(rows):
    wholly, in_part, unfused = (len(rows[section]) for section in Section)
    return f"{wholly} are fused wholly, {in_part} in part and {unfused} not at all"


def rewrite():
    rows = {section: [] for section in Section}
    for setup in SETUPS:
        section, row = describe(setup, *run_both(setup))
        rows[section].append(row + "\n")
    for page in (PAGE, README):
        text = page.read_text(encoding="utf-8")
        text = re.sub(r"\d+ are fused wholly, \d+ in part and \d+ not at all", summary(rows), text)
        for section in Section:
            if match := table_pattern(section).search(text):
                text = text[: match.start(2)] + "".join(rows[section]) + text[match.end(2) :]
        page.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    os.environ["EDGEFUSE_BACKEND"] = "cpu"  # as in the tests, so that the small graph does not run stock
    warnings.simplefilter("ignore")
    with edgefuse.configure(tune=False):
        rewrite()
