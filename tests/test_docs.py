"""The docs' examples run, their links resolve, and the API reference is current."""

import math
import operator
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch_geometric.nn import MixHopConv

import edgefuse
from edgefuse.core import settings
from edgefuse.ir import elementwise
from edgefuse.ir.expressions import Domain, Input
from edgefuse.pyg.registry import FAST_PATHS
from tests import machines
from tests.support import assert_like_stock, only_entry, python, random_edges

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
PAGES = [*MANUAL, CONTRIBUTING]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, MANUAL)), ids=lambda page: page.name)
def test_examples_run_on_our_kernels(page):
    """A page's examples share one namespace."""
    machines.install()
    torch.compiler.reset()  # a program that has compiled gets no lazy tensors
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert "plan" in namespace or any(layer.accelerated for layer in edgefuse.report().layers)


def test_the_contributors_examples_work(monkeypatch):
    row, layer, rewrite = examples(CONTRIBUTING)
    op = eval(row, vars(elementwise))
    monkeypatch.setitem(elementwise.OPS, op.name, op)
    x, loops = torch.rand(9, 20, requires_grad=True), edgefuse.Graph(torch.arange(9).repeat(2, 1))
    out = edgefuse.propagate(loops, lambda source, *_: source.log2(), x)
    torch.testing.assert_close([out, *torch.autograd.grad(out.sum(), x)], [x.log2(), 1 / (x * math.log(2))])
    assert only_entry().made_real == {}

    monkeypatch.setitem(FAST_PATHS, MixHopConv, None)  # so that it is removed again
    exec(layer, {})
    assert (
        assert_like_stock(MixHopConv(20, 4), (x, random_edges(9, 9, 40)), [x]).method == "aggregates 2 times"
    )

    exec(rewrite, namespace := {})
    value = Input("x", Domain.SOURCE)
    assert namespace["cancel_negations"](operator.neg(-value) * 2) is value * 2


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_lead_to_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        assert anchor in anchors(page.parent / (path or page.name)), f"{path}#{anchor}"


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_api.py"))
    stale = "docs/api.md is out of date; rewrite it with `python scripts/write_api.py`"
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), stale


def test_every_public_name_and_variable_is_documented():
    manual = "".join(page.read_text() for page in MANUAL[1:])
    names = [f"edgefuse.{name}" for name in edgefuse.__all__] + list(settings.VARIABLES)
    assert [name for name in names if name not in manual] == []


@pytest.mark.parametrize(
    ("name", "arguments", "printed"),
    [
        ("sliding_window", ("--tokens", 300, "--window", 20), "gradients agree"),
        ("embedding", (), "100% of the nodes"),
    ],
)
@pytest.mark.slow
def test_the_example_scripts(name, arguments, printed):
    run = python(ROOT / "examples" / f"{name}.py", *arguments)
    assert printed in run.stdout, run.stdout + run.stderr
