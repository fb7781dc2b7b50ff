"""The docs' examples run, their links resolve, and the API reference is current."""

import re
import runpy
from pathlib import Path

import pytest

import edgefuse
from edgefuse.core import settings
from tests import machines
from tests.support import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_on_our_kernels(page):
    """A page's examples share one namespace."""
    machines.install()
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert "plan" in namespace or any(layer.accelerated for layer in edgefuse.report().layers)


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
    manual = "".join(page.read_text() for page in PAGES[1:])
    names = [f"edgefuse.{name}" for name in edgefuse.__all__] + list(settings.VARIABLES)
    assert [name for name in names if name not in manual] == []


@pytest.mark.parametrize(
    ("name", "arguments", "printed"),
    [
        ("sliding_window", ("--tokens", 300, "--window", 20), "gradients agree"),
        ("embedding", (), "100% of the nodes"),
    ],
)
def test_the_example_scripts(name, arguments, printed):
    run = python(ROOT / "examples" / f"{name}.py", *arguments)
    assert printed in run.stdout, run.stdout + run.stderr
