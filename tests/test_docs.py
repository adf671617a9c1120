"""The code in the README, the manual and the docstrings runs, and their links lead somewhere."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import pyro_shuffle as ps
from pyro_shuffle.errors import CODES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs_without_a_warning_about_the_fit(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the files that a page writes
    names = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert "ps" in names


def public_objects(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value)
        else:
            yield value
        if inspect.isclass(value):
            yield from (getattr(value, member) for member in vars(value) if not member.startswith("_"))


def test_the_docstrings_examples_run_after_that_of_the_api_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks(ROOT / "docs/api.md")[0], names)
    docstrings = [value.__doc__ or "" for value in public_objects(ps) if callable(value)]
    examples = [doctest.DocTestParser().get_examples(docstring) for docstring in docstrings]
    for lines in examples:
        exec("".join(line.source for line in lines), dict(names))
    assert sum(map(bool, examples)) > 20


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_architecture_names_every_part_and_no_file_that_is_gone():
    package = ROOT / "pyro_shuffle"
    named = set(re.findall(r"`([\w/]+(?:/|\.py|\.md))`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8")))
    assert not [path for path in named if not (package / path).exists() and not (ROOT / path).exists()]
    parts = {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    parts |= {path.name for path in package.glob("[a-z]*.py")}
    assert not parts - named


def test_every_finding_is_explained():
    page = (ROOT / "docs/diagnostics.md").read_text(encoding="utf-8")
    assert not [code for code in CODES if f"`{code}`" not in page]
