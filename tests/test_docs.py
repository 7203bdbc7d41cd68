import doctest
import importlib
import re

import pytest

from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>>" in path.read_text()]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_docstrings_are_true(path):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted > failed == 0


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_manuals_examples_run(code):
    names = {"__name__": "example"}
    exec(code, names)
    assert "gymbal" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
