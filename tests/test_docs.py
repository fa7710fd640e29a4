"""Runs each page's `python` samples from top to bottom, as a reader would, and follows its links.

A sample under the line `<!-- needs libtpu -->` runs only where libtpu is installed.
"""

import re
import sys
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^(?P<libtpu><!-- needs libtpu -->\n+)?```python\n(?P<code>.*?)^```", re.S | re.M)


def text_of(page):
    return page.read_text(encoding="utf-8")


def runs():
    for page in PAGES:
        needs_libtpu = {bool(sample["libtpu"]) for sample in SAMPLE.finditer(text_of(page))}
        if False in needs_libtpu:
            yield pytest.param(page, False, id=page.name)
        if True in needs_libtpu:
            yield pytest.param(page, True, id=f"{page.name}-libtpu", marks=pytest.mark.libtpu)


@pytest.mark.parametrize(("page", "with_libtpu"), list(runs()))
def test_samples_run(page, with_libtpu, tmp_path, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("the samples are written for eight CPU devices")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    module, text = types.ModuleType("sample"), text_of(page)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for sample in SAMPLE.finditer(text):
        if with_libtpu or not sample["libtpu"]:
            at_its_own_line = "\n" * text.count("\n", 0, sample.start("code")) + sample["code"]
            exec(compile(at_its_own_line, page, "exec"), vars(module))


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.S)


def anchors(page):
    """GitHub's: each heading in lower case, with hyphens for spaces and no other punctuation."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    prose = re.sub(r"`[^`\n]*`", "", without_code_blocks(page))
    assert list(filter(is_broken, re.findall(r"\]\((?!https?:)([^)]+)\)", prose))) == []
